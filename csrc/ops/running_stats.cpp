#include "ops/running_stats.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/TensorOperators.h>

#include "ops/checks.h"
#include "ops/dispatch.h"
#include "ops/layouts.h"
#include "ops/plain.h"
#include "ops/runtime.h"

namespace warpnorm::ops {
namespace {

Types checked_types(const RunningStats& running, const Tensor& stats) {
  TORCH_CHECK(running.variance.defined() && stats.dim() == 3 && running.count > 1,
              "warpnorm: cannot update running statistics from stats of shape ", stats.sym_sizes(),
              " over ", running.count, " values");
  return OperandCheck("running_mean", running.mean)
      .operand("running_mean", Extent::Column, running.mean, stats.sym_size(1))
      .operand("running_var", Extent::Column, running.variance, stats.sym_size(1))
      .statistics(stats, {stats.sym_size(0), stats.sym_size(1), int64_t{kStatsFields}})
      .types();
}

void update_from_stats(const Tensor& mean, const Tensor& variance, const Tensor& stats,
                       double momentum, c10::SymInt count) {
  const RunningStats running{mean, variance, momentum, std::move(count)};
  if (stats.is_meta() || stats.numel() == 0) {
    checked_types(running, stats);
    return;
  }
  Layouts layouts;
  const Tensor resolved = stats.resolve_neg();
  const RunningUpdate args = running.describe(layouts, resolved);
  TensorRuntime runtime(stats);
  runtime.kernels(args.types).running_update(args, runtime);
  layouts.write_back();
}

}  // namespace

bool RunningStats::can_join(const Call& call) const {
  const auto has_a_type_of_the_call = [&](const Tensor& running) {
    return running.scalar_type() == at::kFloat || running.scalar_type() == call.dtype;
  };
  if (call.form != Form::Batch || !has_a_type_of_the_call(mean) ||
      !has_a_type_of_the_call(variance))
    return false;
  // The kernel goes on reading its operands after the update.
  const auto is_written = [&](const Tensor& operand) {
    return operand.defined() && (operand.is_alias_of(mean) || operand.is_alias_of(variance));
  };
  return is_unseen(call.operands) && is_unseen({mean, variance}) &&
         std::ranges::none_of(call.operands, is_written);
}

RunningUpdate RunningStats::describe(Layouts& layouts, const Tensor& stats) const {
  const Types types = checked_types(*this, stats);
  at::assert_no_internal_overlap(mean);
  at::assert_no_internal_overlap(variance);
  const auto n = static_cast<double>(count.expect_int());
  return {types,
          stats.size(0),
          stats.size(1),
          layouts.array(stats).data,
          layouts.writable_array(mean),
          layouts.writable_array(variance),
          momentum,
          n / (n - 1)};
}

void RunningStats::update(const Tensor& stats) const {
  handle<update_from_stats>("warpnorm::_update_running_stats")
      .call(mean, variance, stats, momentum, count);
}

void RunningStats::update(const PlainChannelNorm& norm) const {
  const auto blend = [&](const Tensor& running, const Tensor& statistic) {
    const Tensor old = running.detach(), average = statistic.detach().mean(at::IntArrayRef{0, 2});
    old.copy_(plain::widen(old) * (1 - momentum) + average * momentum);
  };
  const auto n = static_cast<double>(count.guard_int(__FILE__, __LINE__));
  blend(mean, norm.mean);
  blend(variance, norm.variance * (n / (n - 1)));
}

TORCH_LIBRARY_FRAGMENT(warpnorm, library) {
  define_private(library,
                 "_update_running_stats(Tensor(a!) running_mean, Tensor(b!) running_var, "
                 "Tensor stats, float momentum, SymInt count) -> ()",
                 kernel_of<update_from_stats>, torch::CppFunction::makeFallthrough);
  pass_lazy_views(library, "_update_running_stats");
}

}  // namespace warpnorm::ops
