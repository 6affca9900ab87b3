#include <ATen/ops/linear.h>
#include <ATen/ops/where.h>

#include "ops/loss/loss.h"

namespace warpnorm::ops::loss {

Tensor plain(const Loss& loss, const Tensor& logits) {
  const Tensor counted = loss.target != loss.ignore_index;
  // Whatever an ignored row holds, its gradient is zero.
  Tensor z = at::where(counted.unsqueeze(1), logits.to(accumulator_type(logits.scalar_type())), 0);
  z = loss.softcap ? (z * (loss.scale / *loss.softcap)).tanh() * *loss.softcap : z * loss.scale;
  const Tensor log_p = z.log_softmax(1);
  Tensor losses = -log_p.gather(1, at::where(counted, loss.target, 0).unsqueeze(1)).squeeze(1);
  if (loss.label_smoothing != 0) {
    losses = losses * (1 - loss.label_smoothing) - log_p.mean(1) * loss.label_smoothing;
  }
  losses = at::where(counted, losses, 0);
  if (loss.summed) losses = losses.sum();
  return loss.factor.defined() ? losses * loss.factor : losses;
}

Tensor plain(const Loss& loss, const Head& head) {
  const c10::impl::ExcludeDispatchKeyGuard as_cast(c10::autocast_dispatch_keyset);
  const Tensor bias = head.bias.defined() ? head.bias.to(head.dtype) : Tensor();
  return plain(loss,
               at::linear(head.input.to(head.dtype), head.weight.to(head.dtype), optional(bias)));
}

}  // namespace warpnorm::ops::loss
