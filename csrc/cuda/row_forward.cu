// output = xhat * (weight + weight_offset) + bias, where xhat normalises input + residual.
//
// A team takes one row: a few lanes of a warp, a warp, or a block, by the width. An aligned row of
// one tile is held in registers. Any other is streamed, in the same order of arithmetic.
#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/rows.cuh"
#include "cuda/team.cuh"

namespace warpnorm::cuda {
namespace {

template <typename F>
using RowTile = Tile<F, kTilePacks>;
template <typename F>
using Raws = typename F::Raw[kTilePacks];

// Stands in for an absent bias. Adding it changes no value, not even the sign of a zero.
constexpr float kNoBias = -0.0f;

// ---- The steps that both kernels share ----

// Where 64 registers will do, this holds the compiler to them, so that more blocks are resident.
constexpr int launch_bound(bool centered, bool wide_parameters) {
  return wide_parameters || kNeedsMoreRegisters ? row_forward_threads(centered, wide_parameters)
                                                : kForwardThreads;
}

WARPNORM_DEVICE int64_t team_row(int64_t first_block) {
  return (first_block + afresh(blockIdx.x)) * blockDim.y + threadIdx.y;
}

// Where a row comes from.
template <typename F>
struct Source {
  Array input, residual;
  Array normalised;  // The row of `summed`, or else of the input.

  WARPNORM_DEVICE Source(const RowForward& args, int64_t row)
      : input(row_of<F>(args.input, row)), normalised(input) {
    if (!args.residual.data) return;
    residual = row_of<F>(args.residual, row);
    normalised = row_of<F>(args.summed, row, args.width);
  }

  // Turns packs of the input into packs of `summed`, and writes them.
  WARPNORM_DEVICE void add_residual(const RowTile<F>& tile, Raws<F>& raws) const {
    Raws<F> residuals{};
    tile.read(residual, residuals);
    tile.for_each([&](int pack) {
      auto sum = F::widen(raws[pack], input.dtype);
      const auto addend = F::widen(residuals[pack], residual.dtype);
      unrolled<F::kSize>([&](int i) { sum[i] += addend[i]; });
      raws[pack] = F::narrow(sum, normalised.dtype);
      F::write(normalised, tile.column(pack), raws[pack]);
    });
  }

  WARPNORM_DEVICE void settle(Raws<F>& raws) const {
    unrolled<kTilePacks>([&](int pack) { raws[pack] = F::settle(raws[pack], normalised.dtype); });
  }
};

// A thread's sums of x - pivot over its settled packs.
template <typename F, typename Acc>
WARPNORM_DEVICE Sums<Acc> tile_sums(const RowTile<F>& tile, const Raws<F>& raws, Acc pivot) {
  Sums<Acc> sums;
  tile.for_each([&](int pack) {
    const auto x = F::widen(afresh(raws[pack]), DType::Float32);
    unrolled<F::kSize>([&](int i) { sums.add(x[i] - pivot); });
  });
  return sums;
}

// The row's statistics. Every thread of the block must call it.
template <typename Acc, bool Centered, typename SumsAbout>
WARPNORM_DEVICE RowStats<Acc> measure(const RowConstants<Acc>& constants, SumsAbout sums_about) {
  RowStats<Acc> stats;
  if constexpr (Centered) {
    const auto moments = detail::mean_variance<Acc>(Team<Acc>(), constants.share, sums_about);
    stats = {detail::inverse_root(moments.variance, constants.eps), moments.pivot,
             moments.correction};
  } else {
    stats.rstd = detail::inverse_rms(Team<Acc>(), sums_about(Acc{0}).squares, constants.share,
                                     constants.eps);
  }
  return stats;
}

// Saves the statistics of this team's row, and returns its output. The row is found afresh, which
// spares two registers during the reduction.
template <typename F, bool Centered>
WARPNORM_DEVICE Array start_writing(const RowForward& args, int64_t first_block,
                                    const RowStats<typename F::Acc>& stats) {
  const int64_t row = team_row(first_block);
  if (args.stats && threadIdx.x == 0 && row < args.rows) stats.write(args, row, Centered);
  return row_of<F>(args.output, row, args.width);
}

// One pack of the output, from a settled pack of the row.
template <typename F, bool Centered, typename Values = typename F::Values>
WARPNORM_DEVICE Values normalise(const RowForward& args, const RowStats<typename F::Acc>& stats,
                                 const typename F::Raw& raw, const Values& scale,
                                 const Values& bias) {
  auto y = F::widen(raw, DType::Float32);
  unrolled<F::kSize>([&](int i) { y[i] = stats.xhat(y[i]); });
  if (!Centered && args.round_before_scale) {
    y = F::widen(F::narrow(y, args.types.narrowest), args.types.narrowest);
  }
  unrolled<F::kSize>(
      [&](int i) { y[i] = Centered ? fma(y[i], scale[i], bias[i]) : y[i] * scale[i]; });
  return y;
}

// ---- Rows held in registers ----

// The parameters wait in registers too, in format P, so that no load follows the reduction.
template <typename F, typename P, bool Centered, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(launch_bound(Centered, !std::is_same_v<F, P>), 1)
    held_row_kernel(int64_t first_block, RowForward args, RowConstants<Acc> constants) {
  const int64_t row = team_row(first_block);
  const RowTile<F> tile = RowTile<F>::only(args.width).when(row < args.rows);
  const Source<F> source(args, row);

  Raws<F> raws{};
  Raws<P> weights{}, biases{};
  tile.read(source.input, raws);
  if constexpr (!Centered) tile.template read_or<P>(1, args.weight, weights);
  if (args.residual.data) source.add_residual(tile, raws);
  if constexpr (Centered) {  // Two parameters fit only in the registers that the residual has left.
    tile.template read_or<P>(1, args.weight, weights);
    tile.template read_or<P>(kNoBias, args.bias, biases);
  }
  source.settle(raws);

  const auto stats =
      measure<Acc, Centered>(constants, [&](Acc pivot) { return tile_sums(tile, raws, pivot); });

  const Array output = start_writing<F, Centered>(args, first_block, stats);
  tile.for_each([&](int pack) {
    const auto scale = constants.scale(P::widen(weights[pack], args.weight.dtype));
    const auto bias = P::widen(biases[pack], args.bias.dtype);
    tile.write(output, pack, normalise<F, Centered>(args, stats, raws[pack], scale, bias));
  });
}

// ---- Streamed rows ----

// The row that is normalised, tile by tile, as often as asked. It waits between passes in shared
// memory, as far as it fits.
template <typename F>
class StreamedRow {
 public:
  // Writes the sum with the residual, if there is one.
  WARPNORM_DEVICE StreamedRow(const RowForward& args, const TilePlan& plan, int64_t row)
      : plan_(plan), width_(row < args.rows ? args.width : 0), source_(args, row) {
    const int64_t tiles = args.residual.data ? plan.tiles : plan.cached_tiles;
#pragma unroll 1
    for (int64_t index = 0; index < tiles; ++index) {
      const RowTile<F> tile(plan, index, width_);
      Raws<F> raws{};
      tile.read(source_.input, raws);
      if (args.residual.data) source_.add_residual(tile, raws);
      source_.settle(raws);
      if (index < plan.cached_tiles) {
        tile.for_each([&](int pack) { cache(index, pack) = raws[pack]; });
      }
    }
  }

  // Calls visit(tile, raws) for each tile. The packs are settled.
  template <typename Visit>
  WARPNORM_DEVICE void for_each(Visit&& visit) const {
#pragma unroll 1
    for (int64_t index = 0; index < plan_.tiles; ++index) {
      const RowTile<F> tile(plan_, index, width_);
      Raws<F> raws{};
      if (index < plan_.cached_tiles) {
        tile.for_each([&](int pack) { raws[pack] = cache(index, pack); });
      } else {
        tile.read(source_.normalised, raws);
        source_.settle(raws);
      }
      visit(tile, raws);
    }
  }

 private:
  // A thread reads back only what it wrote, here and in `summed`, so no barrier is needed.
  WARPNORM_DEVICE typename F::Raw& cache(int tile, int pack) const {
    const int slot = (tile * plan_.packs + pack) * blockDim.x + threadIdx.x;
    return shared_memory<typename F::Raw>(kScratchBytes)[slot];
  }

  const TilePlan& plan_;
  int64_t width_;
  Source<F> source_;
};

template <typename F, bool Centered, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(launch_bound(Centered, false), 1)
    streamed_row_kernel(int64_t first_block, RowForward args, RowConstants<Acc> constants,
                        TilePlan plan) {
  const int64_t row = team_row(first_block);
  const StreamedRow<F> stream(args, plan, row);

  const auto stats = measure<Acc, Centered>(constants, [&](Acc pivot) {
    Sums<double> total;  // So that accuracy does not fall with the width.
    stream.for_each([&](const auto& tile, const auto& raws) {
      const Sums<Acc> sums = tile_sums(tile, raws, pivot);
      total.values += sums.values;
      total.squares += sums.squares;
    });
    return Sums<Acc>{static_cast<Acc>(total.values), static_cast<Acc>(total.squares)};
  });

  const Array output = start_writing<F, Centered>(args, first_block, stats);
  stream.for_each([&](const auto& tile, const auto& raws) {
    tile.for_each([&](int pack) {
      const int64_t column = tile.column(pack);
      const auto scale = constants.scale(parameter_or<F>(1, args.weight, column));
      const auto bias = parameter_or<F>(kNoBias, Centered ? args.bias : Array{}, column);
      tile.write(output, pack, normalise<F, Centered>(args, stats, raws[pack], scale, bias));
    });
  });
}

template <typename F, bool Centered>
void launch_row_forward(const RowForward& args, const TilePlan& plan, const Runtime& runtime) {
  const RowConstants<typename F::Acc> constants(args, args.eps);
  if constexpr (F::kVectorised) {
    if (plan.tiles == 1) {
      using Wide = typename F::Parameters;
      return has_wide_parameters(args, plan.packing)
                 ? launch<held_row_kernel<F, Wide, Centered>>(plan.launch, runtime, args, constants)
                 : launch<held_row_kernel<F, F, Centered>>(plan.launch, runtime, args, constants);
    }
  }
  launch<streamed_row_kernel<F, Centered>>(plan.launch, runtime, args, constants, plan);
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
