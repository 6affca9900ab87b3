// The path of a Call: run, then the dispatcher, record_forward, the dispatcher again, and forward.
#pragma once

#include "ops/call.h"

namespace warpnorm::ops {

// Results, as a schema spells them.
using Triple = std::tuple<Tensor, OptionalTensor, OptionalTensor>;

inline Triple as_triple(Results results) {
  return {std::move(results.output), optional(std::move(results.summed)),
          optional(std::move(results.stats))};
}

// For a public op. It takes the plain definition where no kernel can serve.
Results run(const Call& call);
// Records no gradient. It skips the dispatcher if nothing there would see the call.
Results run_below_autograd(const Call& call, bool keep_stats);

// A private op's arguments as a Call. `operands` are by slot.
Call parse_call(Name step, std::initializer_list<std::reference_wrapper<const Tensor>> operands,
                Name form, c10::SymInt size, Name activation, double eps,
                at::ArrayRef<double> options, ScalarType dtype);

// Through the dispatcher, to `_fused` and `_fused_gradients`.
Results dispatch_forward(const Call& call, bool keep_stats);
Gradients dispatch_backward(const Call& call, const Tensor& stats, Wanted wanted);

// `_fused`'s autograd kernel.
Results record_forward(const Call& call, bool keep_stats);

// The private ops' kernels on every device: they check, allocate, and launch unless the device is
// meta.
Results forward(const Call& call, bool keep_stats);
// A gradient that shares the input's is absent, unless its type differs.
Gradients backward(const Call& call, const Tensor& stats, Wanted wanted);

}  // namespace warpnorm::ops
