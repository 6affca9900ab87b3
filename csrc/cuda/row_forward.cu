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

// The row that is normalised, tile by tile, as often as asked.
template <typename F, bool Held>
class RowSource {
 public:
  using RowTile = Tile<F, kTilePacks>;
  using Raws = typename RowTile::Raws;

  // Writes the sum with the residual, if there is one, and keeps on chip as much as fits.
  WARPNORM_DEVICE RowSource(const RowForward& args, const TilePlan& plan, int64_t row)
      : plan_(plan), width_(row < args.rows ? args.width : 0) {
    const Array input = row_of(args.input, row), residual = row_of(args.residual, row);
    const bool adds = args.residual.data;
    source_ = adds ? row_of(args.summed, row, args.width) : input;

    const int64_t tiles = Held ? 1 : adds ? plan.tiles : plan.cached_tiles;
#pragma unroll 1
    for (int64_t index = 0; index < tiles; ++index) {
      const RowTile tile(plan, index, width_);
      Raws raws{};
      tile.read(input, raws);
      if (adds) add_residual(tile, input.dtype, residual, raws);
      settle(raws);
      if constexpr (Held) {
        unrolled<kTilePacks>([&](int pack) { held_[pack] = raws[pack]; });
      } else if (index < plan.cached_tiles) {
        tile.for_each([&](int pack) { cache(index, pack) = raws[pack]; });
      }
    }
  }

  // Calls visit(tile, raws) for each tile. The packs are settled.
  template <typename Visit>
  WARPNORM_DEVICE void for_each(Visit&& visit) const {
    if constexpr (Held) {
      visit(RowTile(plan_, 0, width_), held_);
    } else {
#pragma unroll 1
      for (int64_t index = 0; index < plan_.tiles; ++index) {
        const RowTile tile(plan_, index, width_);
        Raws raws{};
        if (index < plan_.cached_tiles) {
          tile.for_each([&](int pack) { raws[pack] = cache(index, pack); });
        } else {
          tile.read(source_, raws);
          settle(raws);
        }
        visit(tile, raws);
      }
    }
  }

 private:
  WARPNORM_DEVICE void add_residual(const RowTile& tile, DType input_dtype, Array residual,
                                    Raws& raws) const {
    Raws residuals{};
    tile.read(residual, residuals);
    tile.for_each([&](int pack) {
      auto sum = F::widen(raws[pack], input_dtype);
      const auto addend = F::widen(residuals[pack], residual.dtype);
      unrolled<F::kSize>([&](int i) { sum[i] += addend[i]; });
      raws[pack] = F::narrow(sum, source_.dtype);
      F::write(source_, tile.column(pack), raws[pack]);
    });
  }

  WARPNORM_DEVICE void settle(Raws& raws) const {
    unrolled<kTilePacks>([&](int pack) { raws[pack] = F::settle(raws[pack], source_.dtype); });
  }

  // A thread reads back only what it wrote, here and in `summed`, so no barrier is needed.
  WARPNORM_DEVICE typename F::Raw& cache(int tile, int pack) const {
    const int slot = (tile * plan_.packs + pack) * blockDim.x + threadIdx.x;
    return shared_memory<typename F::Raw>(kScratchBytes)[slot];
  }

  const TilePlan& plan_;
  int64_t width_;
  Array source_;  // The row of `summed`, or else of the input.
  Raws held_{};
};

template <typename F, bool Centered, bool Held>
__global__ void __launch_bounds__(kForwardThreads, 1)
    row_forward_kernel(int64_t first_block, RowForward args, TilePlan plan) {
  using Acc = typename F::Acc;
  const int64_t row = (first_block + blockIdx.x) * blockDim.y + threadIdx.y;
  const RowSource<F, Held> source(args, plan, row);

  const auto sums_about = [&](Acc pivot) {
    // Tiles add up in double, so that accuracy does not fall with the width.
    Sums<std::conditional_t<Held, Acc, double>> total;
    source.for_each([&](const auto& tile, const auto& raws) {
      Sums<Acc> sums;
      tile.for_each([&](int pack) {
        const auto x = F::widen(raws[pack], DType::Float32);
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
      auto y = F::widen(raws[pack], DType::Float32);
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
