// Cross-entropy, by the formulas of core/loss.h.
//
// In forward a team takes a row, and reads it once: each thread keeps a running peak and its sum of
// weights under that peak, and the team then merges them. In backward a team takes a tile of a row.
// Rows may start anywhere, as those of 50,257 classes do, so each is cut into aligned packs and a
// few loose classes.
#include "core/loss.h"
#include "cuda/cuda_kernels.h"
#include "cuda/launch.cuh"
#include "cuda/stream.cuh"
#include "cuda/team.cuh"
#include "cuda/tile.cuh"

namespace warpnorm::cuda {
namespace {

// The loose classes are those before the first pack, those after the last, and those of the pack
// that holds the target. So the loop over packs never looks for it.
template <typename F>
class Cut {
  static constexpr int kSize = F::kSize;

 public:
  WARPNORM_DEVICE Cut(Array row, int64_t classes, int64_t target) {
    const uintptr_t first = reinterpret_cast<uintptr_t>(row.data) / F::bytes(row.dtype);
    head_ = static_cast<int>(min(static_cast<int64_t>(-first % kSize), classes));
    packs = (classes - head_) / kSize;
    ends_ = static_cast<int>(classes - packs * kSize);
    target_pack = target >= head_ && target < column(packs) ? (target - head_) / kSize : -1;
  }

  WARPNORM_DEVICE int64_t column(int64_t pack) const { return head_ + pack * kSize; }

  // Calls f(column) for this thread's share of the loose classes.
  template <typename Use>
  WARPNORM_DEVICE void for_each_loose(Use&& use) const {
#pragma unroll 1
    for (int k = threadIdx.x; k < ends_ + (target_pack < 0 ? 0 : kSize); k += blockDim.x) {
      use(k < head_ ? k : k < ends_ ? packs * kSize + k : column(target_pack) + (k - ends_));
    }
  }

  int64_t packs, target_pack;

 private:
  int head_, ends_;
};

// The compiler then drops the tests of type that a format for fp32 makes.
template <typename F>
WARPNORM_DEVICE Array typed(Array array) {
  return {array.data, F::kMixed ? DType::Float32 : array.dtype};
}

WARPNORM_DEVICE bool counts(const LossArguments& args, int64_t target) {
  return target != args.ignore_index && target >= 0 && target < args.classes;
}

template <typename F, bool Capped>
WARPNORM_DEVICE void forward_row(const LossArguments& args, int64_t row) {
  using Acc = typename F::Acc;
  const Scores<ExactAtOne<Acc>, Capped> scores(args);
  const int64_t target = row < args.rows ? load(args.targets + row) : args.ignore_index;
  const bool counted = counts(args, target);  // Other teams only join the reductions.
  LossSums<Acc> sums{0, lowest_peak<Acc>(), 0, 0};
  const auto raise_peak = [&](Acc peak) {
    sums.others *= scores.weight(sums.peak, peak);
    sums.peak = peak;
  };

  if (counted) {
    const Array logits = row_of<F>(typed<F>(args.logits), row, args.stride);
    const Cut<F> cut(logits, args.classes, target);
    const PendingScalar<Acc> own(logits, target);
    auto stream = stream_of(Indices{threadIdx.x, cut.packs, blockDim.x}, [&](const Indices& at) {
      return F::read(logits, cut.column(at.index));
    });
    sums.target = scores.level(own.value_or(0, logits));
    const Acc pivot = pivot_for(sums.target);
    stream.for_each([&](const Indices& at, const typename F::Raw& raw) {
      if (at.index == cut.target_pack) return;
      const auto values = F::widen(raw, logits.dtype);
      const auto levels = pack_of<F::kSize>([&](int i) { return scores.level(values[i]); });
      Acc peak = sums.peak, weights = 0, gaps = 0;
      unrolled<F::kSize>([&](int i) { peak = max(peak, levels[i]); });
      raise_peak(peak);
      unrolled<F::kSize>([&](int i) {
        weights += scores.weight(levels[i], peak);
        gaps += pivot - levels[i];
      });
      sums.others += weights;
      sums.gaps += gaps;
    });
    cut.for_each_loose([&](int64_t column) {
      const Acc level = scores.level(scalar_or<Acc>(0, logits, column));
      raise_peak(max(sums.peak, level));
      if (column != target) sums.others += scores.weight(level, sums.peak);
      sums.gaps += pivot - level;
    });
  }

  __syncwarp();
  raise_peak(team_max(sums.peak));
  Acc totals[] = {sums.others, sums.gaps};
  Team<Acc>().sum(totals);
  if (threadIdx.x != 0 || row >= args.rows) return;
  sums.others = totals[0];
  sums.gaps = totals[1];
  LossStats<Acc> stats{};
  const Acc absent = target == args.ignore_index ? 0 : NAN;
  store(static_cast<Acc*>(args.losses) + row, counted ? sums.finish(args, stats) : absent);
  store(static_cast<LossStats<Acc>*>(args.stats) + row, stats);
}

template <typename F>
__global__ void __launch_bounds__(kContiguousThreads,
                                  sizeof(float) == sizeof(typename F::Acc) ? 2 : 1)
    loss_forward_kernel(int64_t first_block, LossArguments args) {
  const int64_t row = (first_block + blockIdx.x) * blockDim.y + threadIdx.y;
  args.capped ? forward_row<F, true>(args, row) : forward_row<F, false>(args, row);
}

// The packs are aligned in the gradient, whose format is F. In the logits they are read as Read.
template <typename F, typename Read, bool Capped>
WARPNORM_DEVICE void backward_tile(const LossArguments& args, int64_t row, int64_t tile) {
  using Acc = typename F::Acc;
  const int64_t target = load(args.targets + row);
  const auto stats = load(static_cast<const LossStats<Acc>*>(args.stats) + row);
  const LossSlopes<Acc> slopes(args, stats, row);
  const Array logits = row_of<F>(typed<F>(args.logits), row, args.stride);
  const Array grads = row_of<F>(typed<F>(args.grad_logits), row, args.classes);
  const bool counted = counts(args, target);
  const Cut<F> cut(grads, args.classes, counted ? target : -1);
  const auto for_each_pack = [&](const auto& use) {
    unrolled<kTilePacks>([&](int k) {
      const int64_t pack = (tile * kTilePacks + k) * blockDim.x + threadIdx.x;
      if (pack < cut.packs && pack != cut.target_pack) use(k, cut.column(pack));
    });
  };

  if (!counted) {
    for_each_pack([&](int, int64_t column) { F::write(grads, column, {}); });
    if (tile == 0) cut.for_each_loose([&](int64_t column) { write_scalar<Acc>(grads, column, 0); });
    return;
  }

  const Scores<ExactAtOne<Acc>, Capped> scores(args);
  const auto gradient = [&](Acc logit, bool is_target) {
    const Acc level = scores.level(logit);
    const Acc other = fma(scores.weight(level, stats.peak), slopes.per_weight, slopes.uniform);
    return scores.backward(level, is_target ? slopes.at_target : other);
  };
  typename F::Raw raws[kTilePacks] = {};
  for_each_pack([&](int k, int64_t column) { raws[k] = Read::read(logits, column); });
  for_each_pack([&](int k, int64_t column) {
    const auto values = F::widen(raws[k], logits.dtype);
    write_values<F>(grads, column,
                    pack_of<F::kSize>([&](int i) { return gradient(values[i], false); }));
  });
  if (tile != 0) return;
  cut.for_each_loose([&](int64_t column) {
    write_scalar(grads, column, gradient(scalar_or<Acc>(0, logits, column), column == target));
  });
}

template <typename F>
struct AlignedFormat {
  using Type = F;
};
template <typename T>
struct AlignedFormat<Halves<T, false>> : AlignedFormat<Halves<T, true>> {};
template <int N>
struct AlignedFormat<Floats<N, false>> : AlignedFormat<Floats<N, true>> {};

template <typename Read>
__global__ void __launch_bounds__(kBlockThreads)
    loss_backward_kernel(int64_t first_block, LossArguments args, TilePlan plan) {
  using F = typename AlignedFormat<Read>::Type;
  const TileBlock block(plan, first_block + blockIdx.x);
  const int64_t row = block.row_block * blockDim.y + threadIdx.y;
  if (row >= args.rows) return;
  args.capped ? backward_tile<F, Read, true>(args, row, block.tile)
              : backward_tile<F, Read, false>(args, row, block.tile);
}

// Sixteen bytes, whatever the shape.
Packing packing_of(DType dtype) {
  return {dtype, dtype == DType::Float64 ? 1 : static_cast<int>(16 / size_of(dtype))};
}

// As visit_row_format, without the format of single floats, which no row needs here.
template <bool Aligned, typename Use>
void visit_packed(DType dtype, Use&& use) {
  visit_format<Aligned>(packing_of(dtype), [&]<typename F>(F format) {
    if constexpr (!std::is_same_v<F, Scalars<float>>) use(format);
  });
}

}  // namespace

void loss_forward(const LossArguments& args, Runtime& runtime) {
  const int64_t threads = ceil_div(args.classes, kTilePacks * packing_of(args.logits.dtype).size);
  const Launch shape = launch_teams(
      args.rows, team_of(std::min<int64_t>(threads, kContiguousThreads)), kBlockThreads);
  visit_packed<true>(args.logits.dtype,
                     [&]<typename F>(F) { launch<loss_forward_kernel<F>>(shape, runtime, args); });
}

void loss_backward(const LossArguments& args, Runtime& runtime) {
  const Packing packing = packing_of(args.logits.dtype);
  const TilePlan plan = plan_tiles(args.rows, std::max<int64_t>(args.classes, packing.size),
                                   packing, kTilePacks, kBlockThreads, kBlockThreads);
  const auto run = [&]<typename Read>(Read) {
    launch<loss_backward_kernel<Read>>(plan.launch, runtime, args, plan);
  };
  // Whether each row of the logits lies as far from alignment as its gradient does.
  const uintptr_t apart = reinterpret_cast<uintptr_t>(args.logits.data) -
                          reinterpret_cast<uintptr_t>(args.grad_logits.data);
  const bool in_step = apart % 16 == 0 && (args.stride - args.classes) % packing.size == 0;
  in_step ? visit_packed<true>(packing.dtype, run) : visit_packed<false>(packing.dtype, run);
}

}  // namespace warpnorm::cuda
