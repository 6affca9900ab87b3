// Cross-entropy, by the formulas of core/loss.h. A task is a row, which forward reads once.
#include "core/loss.h"

#include "cpu/kernels/cpu_kernels.h"
#include "cpu/kernels/sums.h"

namespace warpnorm::cpu::WARPNORM_ISA {
namespace {

// Forward keeps this many vectors of levels in the first cache: it finds their peak, and then sums.
constexpr int64_t kBlockVectors = kSumDepth * kChains;
// How many elements ahead to prefetch. The processor's own prefetcher stops at each 4 KB page.
constexpr int64_t kAhead = 512;

// Fills `levels` with those of `length` classes from `begin` on, and then with -inf up to whole
// chains. Returns the peak so far, and adds to `gaps`.
template <typename T, typename Formulas, typename Acc = AccOf<T>>
Acc read_block(const Formulas& scores, Span<T> logits, int64_t begin, int64_t length, Acc* levels,
               Acc peak, Acc pivot, double& gaps) {
  using M = Math<Acc>;
  constexpr int64_t kStep = kLanes<Acc>, kRound = kChains * kStep;
  Vec<Acc> peaks[kChains], sums[kChains] = {};
  for (auto& each : peaks) each = splat(peak);
  int64_t i = 0;
  for (; i + kRound <= length; i += kRound) {
#pragma GCC unroll 4
    for (int64_t k = 0; k < kChains; ++k) {
      const auto level = scores.level(logits.load(begin + i + k * kStep, Full{}));
      store_lanes(levels + i + k * kStep, level, Full{});
      peaks[k] = M::at_least(peaks[k], level);
      sums[k] += pivot - level;
    }
  }
  const auto highest =
      M::at_least(M::at_least(peaks[0], peaks[1]), M::at_least(peaks[2], peaks[3]));
  for (int lane = 0; lane < kStep; ++lane) peak = highest[lane] > peak ? highest[lane] : peak;
  gaps += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));

  sweep<Acc>(length - i, [&](int64_t j, auto lanes) {
    store_lanes(levels + i + j, scores.level(logits.load(begin + i + j, lanes)), Full{});
  });
  for (; i < length; ++i) {
    peak = levels[i] > peak ? levels[i] : peak;
    gaps += pivot - levels[i];
  }
  for (; i % kRound != 0; ++i) levels[i] = -INFINITY;
  return peak;
}

template <typename T, bool Capped>
WARPNORM_KERNEL void forward(const LossArguments& args, int64_t row) {
  using Acc = AccOf<T>;
  constexpr int64_t kStep = kLanes<Acc>, kBlock = kBlockVectors * kStep;
  Acc& loss = static_cast<Acc*>(args.losses)[row];
  auto& stats = static_cast<LossStats<Acc>*>(args.stats)[row];
  const int64_t target = args.targets[row];
  if (target == args.ignore_index || target < 0 || target >= args.classes) {
    loss = target == args.ignore_index ? 0 : NAN;
    stats = {};
    return;
  }

  const Scores<Math<Acc>, Capped> scores(args);
  const Span<T> logits(args.logits, row * args.stride);
  const Acc own = scores.level(logits.load(target, Part{1}))[0];
  LossSums<double> sums{own, lowest_peak<Acc>(), 0, 0};
  alignas(kVectorBytes) Acc levels[kBlock];
  for (int64_t begin = 0; begin < args.classes; begin += kBlock) {
    const int64_t length = std::min(kBlock, args.classes - begin);
    const Acc peak = read_block(scores, logits, begin, length, levels, Acc(sums.peak),
                                pivot_for(own), sums.gaps);
    if (peak != sums.peak) sums.others *= __builtin_exp2((sums.peak - peak) * args.rate_log2e.wide);
    sums.peak = peak;
    if (target >= begin && target < begin + length) levels[target - begin] = -INFINITY;

    Vec<Acc> weights[kChains] = {};
    for (int64_t i = 0; i < length; i += kChains * kStep) {
#pragma GCC unroll 4
      for (int64_t k = 0; k < kChains; ++k) {
        logits.prefetch(begin + kBlock + i + k * kStep);
        const auto level = load_lanes<Vec<Acc>>(levels + i + k * kStep, Full{});
        weights[k] += scores.weight(level, splat(peak));
      }
    }
    sums.others += sum_lanes((weights[0] + weights[1]) + (weights[2] + weights[3]));
  }
  loss = sums.finish(args, stats);
}

template <typename T, bool Capped>
WARPNORM_KERNEL void backward(const LossArguments& args, int64_t row) {
  using Acc = AccOf<T>;
  const int64_t target = args.targets[row];
  if (target == args.ignore_index || target < 0 || target >= args.classes) {
    std::memset(static_cast<char*>(args.grad_logits.data) + row * args.classes * sizeof(T), 0,
                args.classes * sizeof(T));
    return;
  }

  const Scores<Math<Acc>, Capped> scores(args);
  const Span<T> logits(args.logits, row * args.stride), grads(args.grad_logits, row * args.classes);
  const auto stats = static_cast<const LossStats<Acc>*>(args.stats)[row];
  const LossSlopes<Acc> slopes(args, stats, row);
  const auto own = scores.level(logits.load(target, Part{1}));  // Before it may be written over.
  transform<Acc>(
      0, args.classes,
      [&](int64_t i, auto lanes) {
        logits.prefetch(i + kAhead);
        const auto level = scores.level(logits.load(i, lanes));
        const auto weight = scores.weight(level, splat(stats.peak));
        return scores.backward(level, fma(weight, splat(slopes.per_weight), splat(slopes.uniform)));
      },
      [&](int64_t i, auto grad, auto lanes) {
        grads.prefetch(i + kAhead);
        grads.store(i, grad, lanes);
      });
  grads.store(target, scores.backward(own, splat(slopes.at_target)), Part{1});
}

// A call has one type, which spares even the portable build a test of it at each access.
template <typename T>
T unmixed(T);
template <typename Half>
Half unmixed(Mixed<Half>);

template <bool Backward>
void run(const LossArguments& args, Runtime& runtime) {
  void (*kernel)(const LossArguments&, int64_t) = nullptr;
  visit_storage(args.types, [&]<typename Storage>() {
    using T = decltype(unmixed(Storage{}));
    if constexpr (Backward) {
      kernel = args.capped ? backward<T, true> : backward<T, false>;
    } else {
      kernel = args.capped ? forward<T, true> : forward<T, false>;
    }
  });
  parallel_for(runtime, args.rows, args.classes, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) kernel(args, row);
  });
}

}  // namespace

void loss_forward(const LossArguments& args, Runtime& runtime) { run<false>(args, runtime); }
void loss_backward(const LossArguments& args, Runtime& runtime) { run<true>(args, runtime); }

}  // namespace warpnorm::cpu::WARPNORM_ISA
