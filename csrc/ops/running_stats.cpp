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

void update_from_stats(const Tensor& mean, const Tensor& variance, const Tensor& stats,
                       // NOLINTNEXTLINE(performance-unnecessary-value-param): torch's convention
                       double momentum, c10::SymInt count) {
  TORCH_CHECK(variance.defined() && stats.dim() == 3 && count > 1,
              "warpnorm: cannot update running statistics from stats of shape ", stats.sym_sizes(),
              " over ", count, " values");
  const Types types =
      OperandCheck("running_mean", mean)
          .operand("running_mean", Extent::Column, mean, stats.sym_size(1))
          .operand("running_var", Extent::Column, variance, stats.sym_size(1))
          .statistics(stats, {stats.sym_size(0), stats.sym_size(1), int64_t{kStatsFields}})
          .types();
  if (stats.is_meta() || stats.numel() == 0) return;
  at::assert_no_internal_overlap(mean);
  at::assert_no_internal_overlap(variance);
  Layouts layouts;
  const Tensor resolved = stats.resolve_neg();
  const auto n = static_cast<double>(count.expect_int());
  const RunningUpdate args{types,
                           stats.size(0),
                           stats.size(1),
                           layouts.array(resolved).data,
                           layouts.writable_array(mean),
                           layouts.writable_array(variance),
                           momentum,
                           n / (n - 1)};
  TensorRuntime runtime(stats);
  runtime.kernels(types).running_update(args, runtime);
  layouts.write_back();
}

}  // namespace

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
