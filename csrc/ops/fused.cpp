#include "ops/fused.h"

#include <ATen/record_function.h>

#include "ops/allocation.h"
#include "ops/checks.h"
#include "ops/dispatch.h"
#include "ops/geometry.h"

namespace warpnorm::ops {

Results run(const Call& call) {
  if (needs_plain(call)) return geometry_of(call).plain(call, check_forward(call), false);
  // The dispatcher would refuse or copy these before the private op could check them.
  const auto unusual = [](const Tensor& tensor) { return !is_dense(tensor) || tensor.is_neg(); };
  if (std::ranges::any_of(call.operands, unusual)) check_forward(call);
  if (records_gradient(call.operands)) return dispatch_forward(call, false);
  return run_below_autograd(call, false);
}

Results run_below_autograd(const Call& call, bool keep_stats) {
  const at::AutoDispatchBelowADInplaceOrView below;
  const bool watched = !is_unseen(call.operands) || at::hasCallbacks();  // As a profiler has.
  return watched ? dispatch_forward(call, keep_stats) : forward(call, keep_stats);
}

Results forward(const Call& call, bool keep_stats) {
  const Types types = check_forward(call);
  const Geometry& geometry = geometry_of(call);
  const Declaration& step = call.declaration();
  const Tensor& input = call.input();
  Gradients writes{call.overwrites ? input : geometry.allocate_output(call)};
  if (call.sums()) writes[kSummed] = geometry.allocate_element(call, call.summed_dtype());
  Tensor stats;
  // A channel norm's kernels pass their statistics on through memory.
  if (step.has_stats() && (keep_stats || step.quantizes || step.family == Family::Channels)) {
    stats = allocate(input, geometry.stats_shape(call), accumulator_type(input.scalar_type()));
  }
  if (!input.is_meta() && input.numel() != 0) {
    geometry.launch(call, {false, types, writes, stats});
  } else if (!input.is_meta() && stats.defined()) {
    stats.fill_(step.quantizes ? 1 : 0);
  }
  return {std::move(writes[kOutput]), std::move(writes[kSummed]), std::move(stats)};
}

Gradients backward(const Call& call, const Tensor& stats, Wanted wanted) {
  const Types types = check_backward(call, stats);
  const Geometry& geometry = geometry_of(call);
  const Declaration& step = call.declaration();
  const Tensor& input = call.input();
  TORCH_CHECK(!call.scales() || !wanted[BranchScale::slot] || call.operands[kBranch].defined(),
              "warpnorm: the gradient of branch_scale needs the branch");
  Gradients gradients;
  for (int slot = kGradients - 1; slot >= kInput; --slot) {
    const Tensor& operand = call.operands[slot];
    const Declaration::Slot& declared = step.operands[slot];
    const bool element = declared.extent == Extent::Element;
    const bool added = step.is_lost_in_sum(slot);
    if (!declared.differentiable || !(operand.defined() || added)) continue;
    if (!wanted[slot] && !(element && step.family == Family::Pointwise)) continue;
    // Kernels take the input's gradient for the sign that any that follows from it is wanted.
    wanted[kInput] |= element || step.is_addend(slot);
    if (!element) {
      gradients[slot] = allocate(input, operand.sym_sizes(), operand.scalar_type());
      continue;
    }
    const ScalarType dtype = slot == kInput ? call.dtype : (added ? input : operand).scalar_type();
    if (added && call.shares_gradient() && dtype == call.dtype) continue;
    gradients[slot] = geometry.allocate_element(call, dtype);
  }
  if (input.is_meta()) return gradients;
  if (input.numel() != 0) {
    geometry.launch(call, {true, types, gradients, stats});
    return gradients;
  }
  for (const Tensor& sum : gradients) {
    if (sum.defined()) sum.zero_();
  }
  return gradients;
}

}  // namespace warpnorm::ops
