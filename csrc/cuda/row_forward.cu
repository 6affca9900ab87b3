// output = xhat * (weight + weight_offset) + bias, where xhat normalises input + residual.
//
// A team takes one row: a few lanes of a warp, a warp, or a block, by the width. A row of one tile
// is read once and held in registers. A wider row is streamed, and waits between passes in shared
// memory as far as it fits. Misaligned rows are streamed too, in the same order of arithmetic.
#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/tile.cuh"
#include "warpnorm/reduce.cuh"

namespace warpnorm::cuda {
namespace {

// Presents the row that is normalised, tile by tile, as often as asked.
template <typename F, bool Held>
class RowSource {
 public:
  using RowTile = Tile<F, kTilePacks>;
  using Raws = typename RowTile::Raws;

  WARPNORM_DEVICE RowSource(const RowForward& args, const TilePlan& plan, int64_t row)
      : args_(args), plan_(plan), row_(row), width_(row < args.rows ? args.width : 0) {
    if constexpr (Held) read_first(RowTile(plan, 0, width_), held_);
  }

  WARPNORM_DEVICE DType dtype() const {
    return args_.summed.data ? args_.summed.dtype : args_.input.dtype;
  }

  // Calls visit(tile, raws) for each tile.
  template <typename Visit>
  WARPNORM_DEVICE void for_each(Visit&& visit) {
    if constexpr (Held) {
      visit(RowTile(plan_, 0, width_), held_);
    } else {
      for (int64_t index = 0; index < plan_.tiles; ++index) {
        const RowTile tile(plan_, index, width_);
        const bool cached = index < plan_.cached_tiles;
        Raws raws{};
        if (!seen_) {
          read_first(tile, raws);
          if (cached) tile.for_each([&](int pack) { cache(index, pack) = raws[pack]; });
        } else if (cached) {
          tile.for_each([&](int pack) { raws[pack] = cache(index, pack); });
        } else {
          tile.read(args_.summed.data ? summed() : row_of(args_.input, row_), raws);
        }
        visit(tile, raws);
      }
      seen_ = true;
    }
  }

 private:
  // Reads the input and, if there is a residual, adds it and writes the sum.
  WARPNORM_DEVICE void read_first(const RowTile& tile, Raws& raws) const {
    tile.read(row_of(args_.input, row_), raws);
    if (!args_.residual.data) return;
    Raws residuals{};
    tile.read(row_of(args_.residual, row_), residuals);
    tile.for_each([&](int pack) {
      auto sum = F::widen(raws[pack], args_.input.dtype);
      const auto residual = F::widen(residuals[pack], args_.residual.dtype);
      unrolled<F::kSize>([&](int i) { sum[i] += residual[i]; });
      raws[pack] = F::narrow(sum, args_.summed.dtype);
      F::write(summed(), tile.column(pack), raws[pack]);
    });
  }

  WARPNORM_DEVICE Array summed() const { return row_of(args_.summed, row_, args_.width); }

  // A thread reads back only what it wrote, so the cache needs no barrier.
  WARPNORM_DEVICE typename F::Raw& cache(int tile, int pack) const {
    const int slot = (tile * plan_.packs + pack) * blockDim.x + threadIdx.x;
    return shared_memory<typename F::Raw>(kScratchBytes)[slot];
  }

  const RowForward& args_;
  const TilePlan& plan_;
  int64_t row_;
  int64_t width_;
  Raws held_{};
  bool seen_ = false;
};

template <typename F, bool Centered, bool Held>
__global__ void __launch_bounds__(kForwardThreads)
    row_forward_kernel(int64_t first_block, RowForward args, TilePlan plan) {
  using Acc = typename F::Acc;
  const int64_t row = (first_block + blockIdx.x) * blockDim.y + threadIdx.y;
  RowSource<F, Held> source(args, plan, row);

  const auto sums_about = [&](Acc pivot) {
    // Tiles add up in double, so that accuracy does not fall with the width.
    Sums<std::conditional_t<Held, Acc, double>> total;
    source.for_each([&](const auto& tile, const auto& raws) {
      Sums<Acc> sums;
      tile.for_each([&](int pack) {
        const auto x = F::widen(raws[pack], source.dtype());
        unrolled<F::kSize>([&](int i) { sums.add(x[i] - pivot); });
      });
      total.values += sums.values;
      total.squares += sums.squares;
    });
    return Sums<Acc>{static_cast<Acc>(total.values), static_cast<Acc>(total.squares)};
  };

  const auto eps = static_cast<Acc>(args.eps);
  MeanVariance<Acc> moments;
  Acc rstd;
  if constexpr (Centered) {
    moments = block_mean_variance(args.width, shared_memory<Acc>(), sums_about);
    rstd = rsqrt(moments.variance + eps);
  } else {
    rstd = block_inverse_rms(sums_about(0).squares, args.width, eps, shared_memory<Acc>());
  }
  if (row >= args.rows) return;

  if (args.stats && threadIdx.x == 0) {
    Acc* stats = static_cast<Acc*>(args.stats) + row * row_stats_size(Centered);
    store(stats, rstd);
    if constexpr (Centered) {
      store(stats + 1, moments.pivot);
      store(stats + 2, moments.correction);
    }
  }

  const Array output = row_of(args.output, row, args.width);
  source.for_each([&](const auto& tile, const auto& raws) {
    tile.for_each([&](int pack) {
      const int64_t column = tile.column(pack);
      auto y = F::widen(raws[pack], source.dtype());
      unrolled<F::kSize>([&](int i) { y[i] = moments.center(y[i]) * rstd; });
      if (!Centered && args.round_before_scale) {
        y = F::widen(F::narrow(y, args.types.narrowest), args.types.narrowest);
      }
      const auto scale = row_scale<F>(args, column);
      if (Centered && args.bias.data) {
        const auto bias = F::parameter(args.bias, column);
        unrolled<F::kSize>([&](int i) { y[i] = fma(y[i], scale[i], bias[i]); });
      } else {
        unrolled<F::kSize>([&](int i) { y[i] *= scale[i]; });
      }
      write_values<F>(output, column, y);
    });
  });
}

template <typename F, bool Centered>
void launch_row_forward(const RowForward& args, const TilePlan& plan, const Runtime& runtime) {
  if (F::kFast && plan.tiles == 1) {
    launch<row_forward_kernel<F, Centered, F::kFast>>(plan.launch, runtime, args, plan);
  } else {
    launch<row_forward_kernel<F, Centered, false>>(plan.launch, runtime, args, plan);
  }
}

}  // namespace

void row_forward(const RowForward& args, Runtime& runtime) {
  const TilePlan plan = plan_row_forward(args, device_of(runtime));
  visit_row_format(plan.packing, [&]<typename F>(F) {
    (args.centered ? launch_row_forward<F, true> : launch_row_forward<F, false>)(args, plan,
                                                                                 runtime);
  });
}

}  // namespace warpnorm::cuda
