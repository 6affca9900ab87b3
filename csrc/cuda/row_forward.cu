// Norms over rows. A team takes one row: a few lanes of a warp, a warp, or a block, by the width.
// For a specialised or quantized step, an aligned row of one tile is held in registers. Any other
// is streamed, in the same order of arithmetic.
#include "cuda/cuda_kernels.h"
#include "cuda/launch.cuh"
#include "cuda/quantize.cuh"
#include "cuda/row_access.cuh"
#include "cuda/row_plan.h"
#include "cuda/team.cuh"

namespace warpnorm::cuda {
namespace {

template <typename F>
using RowTile = Tile<F, kTilePacks>;
template <typename F>
using Packs = RowPacks<F, kTilePacks>;

template <typename Step>
constexpr bool kHolds = Step::kSpecialised || Step::kQuantizes;

// ---- The steps that both kernels share ----

// Where 64 registers will do, this holds the compiler to them, so that more blocks are resident.
constexpr int launch_bound(bool specialised, bool centered, bool wide_columns) {
  return !wide_columns && !kNeedsMoreRegisters
             ? kForwardThreads
             : row_forward_threads(specialised, centered, wide_columns);
}

WARPNORM_DEVICE int64_t team_row(int64_t first_block) {
  return (first_block + afresh(blockIdx.x)) * blockDim.y + threadIdx.y;
}

// Turns fetched packs of the input into packs of the step's sum, and writes them.
template <typename Step, typename F>
WARPNORM_DEVICE void write_sum(const RowArguments& args, const Row<F>& row, const Array& summed,
                               const RowTile<F>& tile, Packs<F>& packs) {
  packs.template fetch_others<Step>(args, row, tile);
  tile.for_each([&](int pack) {
    const auto read = [&](auto operand) { return packs.read(args, row, tile, pack, operand); };
    const auto sum =
        F::narrow(Step::sum(at<false>(args, row.index, tile, pack, read)), summed.dtype);
    if constexpr (F::kAligned) packs.raws[kInput][pack] = sum;
    F::write(summed, tile.column(pack), sum);
  });
}

// A thread's sums of source - pivot over one tile.
template <typename Step, typename F, typename Acc>
WARPNORM_DEVICE Sums<Acc> tile_sums(const RowArguments& args, const Row<F>& row,
                                    const RowTile<F>& tile, const Packs<F>& packs, Acc pivot) {
  Sums<Acc> sums;
  tile.for_each([&](int pack) {
    const auto x = Step::source(at<false>(args, row.index, tile, pack, [&](auto operand) {
      return packs.template read<true>(args, row, tile, pack, operand);
    }));
    unrolled<F::kSize>([&](int i) { sums.add(x[i] - pivot); });
  });
  return sums;
}

// The row's statistics. Every thread of the block must call it.
template <typename Step, typename Acc, bool Centered, typename SumsAbout>
WARPNORM_DEVICE Statistics<Acc> measure(const RowArguments& args, SumsAbout sums_about) {
  const Acc inverse_width = args.inverse_width.as<Acc>();
  if constexpr (Centered) {
    const auto moments = detail::mean_variance<Acc>(Team<Acc>(), inverse_width, sums_about);
    return {rsqrt(denominator<Acc>(moments.variance, args)), moments.pivot, moments.correction};
  } else {
    const Acc mean_square = detail::sum(Team<Acc>(), sums_about(Acc{0}).squares) * inverse_width;
    // A quantized row that is normalised already must not have its values moved off their ties.
    using M = std::conditional_t<Step::kQuantizes, ExactAtOne<Acc>, Math<Acc>>;
    return {M::inverse_sqrt(denominator<Acc>(nan_if_infinite(mean_square), args))};
  }
}

// Saves the statistics of this team's row, and returns its output. The row is found afresh, which
// spares two registers during the reduction.
template <typename F, bool Centered, typename Acc>
WARPNORM_DEVICE Array start_writing(const RowArguments& args, int64_t first_block,
                                    const Statistics<Acc>& stats) {
  const int64_t row = team_row(first_block);
  if (args.stats && threadIdx.x == 0 && row < args.rows) {
    Acc* saved = static_cast<Acc*>(args.stats) + row * row_stats_size(Centered);
    store(saved, stats.rstd);
    if constexpr (Centered) {
      store(saved + 1, stats.pivot);
      store(saved + 2, stats.correction);
    }
  }
  return row_of<F>(args.writes[kOutput], row, args.width);
}

template <typename Step, typename F, typename At>
WARPNORM_DEVICE typename F::Values output_at(const At& here,
                                             const Statistics<typename F::Acc>& stats) {
  return Step::finish(here, normalise_pack<F, At::kCentered>(Step::source(here), stats));
}

// ---- Rows held in registers ----

// The Column operands wait in registers too, in format P, so that no load follows the reduction.
template <typename F, typename P, typename Step, bool Centered, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(launch_bound(Step::kSpecialised, Centered, !std::is_same_v<F, P>),
                                  1) held_row_kernel(int64_t first_block, RowArguments args) {
  Row<F> row(args, team_row(first_block), typename Step::Operands{});
  const RowTile<F> tile = RowTile<F>::only(args.width).when(row.index < args.rows);

  Packs<F> packs;
  typename P::Raw columns[kOperands][kTilePacks] = {};
  const auto fetch_columns = [&] {
    Step::Operands::for_each([&]<typename Operand>(Operand) {
      if constexpr (Operand::extent == Extent::Column) {
        tile.template read_or<P>(Operand::absent, args.reads[Operand::slot],
                                 columns[Operand::slot]);
      }
    });
  };
  packs.fetch(args, row, tile, Input{});
  if constexpr (!Centered) fetch_columns();
  if (args.writes[kSummed].data) {
    const Array summed = row_of<F>(args.writes[kSummed], row.index, args.width);
    write_sum<Step>(args, row, summed, tile, packs);
    row.reads[kInput] = summed;
  }
  if constexpr (Centered) fetch_columns();  // Two fit only in the registers that the sum has left.
  for (auto& raw : packs.raws[kInput]) raw = F::with_fixed_type(raw, row.reads[kInput].dtype);
  row.reads[kInput].dtype = DType::Float32;

  const auto stats = measure<Step, Acc, Centered>(
      args, [&](Acc pivot) { return tile_sums<Step>(args, row, tile, packs, pivot); });

  const auto output_of = [&](int pack) {
    const auto read = [&]<typename Operand>(Operand operand) {
      if constexpr (Operand::extent == Extent::Column) {
        return Operand::template adjust<typename F::Math>(
            P::widen(columns[Operand::slot][pack], args.reads[Operand::slot].dtype), args);
      } else {
        return packs.read(args, row, tile, pack, operand);
      }
    };
    return output_at<Step, F>(at<Centered>(args, row.index, tile, pack, read), stats);
  };
  if constexpr (Step::kQuantizes) {
    typename F::Values outputs[kTilePacks];  // They take the registers of the input and weight.
    tile.for_each([&](int pack) { outputs[pack] = output_of(pack); });
    write_quantized<Step, F>(args, team_row(first_block), [&](auto visit) {
      tile.for_each([&](int pack) { visit(tile, pack, outputs[pack]); });
    });
  } else {
    const Array output = start_writing<F, Centered>(args, first_block, stats);
    tile.for_each([&](int pack) { tile.write(output, pack, output_of(pack)); });
  }
}

// ---- Streamed rows ----

// A row, tile by tile, as often as asked. Its input waits between passes in shared memory, as far
// as that goes.
template <typename F, typename Step>
class StreamedRow {
 public:
  // Writes the step's sum, if there is one.
  WARPNORM_DEVICE StreamedRow(const RowArguments& args, const TilePlan& plan, int64_t index)
      : row(args, index, typename Step::Operands{}),
        args_(args),
        plan_(plan),
        width_(index < args.rows ? args.width : 0) {
    const bool sums = Step::kSums && args.writes[kSummed].data;
    const Array summed = row_of<F>(args.writes[kSummed], index, args.width);
#pragma unroll 1
    for (int64_t each = 0; each < (sums ? plan.tiles : plan.cached_tiles); ++each) {
      const RowTile<F> tile(plan, each, width_);
      Packs<F> packs;
      packs.fetch(args, row, tile, Input{});
      if constexpr (Step::kSums) {
        if (sums) write_sum<Step>(args, row, summed, tile, packs);
      }
      if (F::kAligned && each < plan.cached_tiles) {
        tile.for_each([&](int pack) { cache(each, pack) = packs.raws[kInput][pack]; });
      }
    }
    if (sums) row.reads[kInput] = summed;
  }

  // Calls visit(tile, packs) for each tile.
  template <typename Visit>
  WARPNORM_DEVICE void for_each(Visit&& visit) const {
#pragma unroll 1
    for (int64_t each = 0; each < plan_.tiles; ++each) {
      const RowTile<F> tile(plan_, each, width_);
      Packs<F> packs;
      packs.template fetch_others<Step>(args_, row, tile);
      if (F::kAligned && each < plan_.cached_tiles) {
        tile.for_each([&](int pack) { packs.raws[kInput][pack] = cache(each, pack); });
      } else {
        packs.fetch(args_, row, tile, Input{});
      }
      visit(tile, packs);
    }
  }

  Row<F> row;

 private:
  // A thread reads back only what it wrote, here and in the sum, so no barrier is needed.
  WARPNORM_DEVICE typename F::Raw& cache(int tile, int pack) const {
    const int slot = ((tile * plan_.packs + pack) * blockDim.y + threadIdx.y) * blockDim.x;
    return shared_memory<typename F::Raw>(kScratchBytes)[slot + threadIdx.x];
  }

  const RowArguments& args_;
  const TilePlan& plan_;
  int64_t width_;
};

template <typename F, typename Step, bool Centered, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(row_forward_threads(Step::kSpecialised, Centered, false), 1)
    streamed_row_kernel(int64_t first_block, RowArguments args, TilePlan plan) {
  const StreamedRow<F, Step> stream(args, plan, team_row(first_block));
  const Row<F>& row = stream.row;

  const auto stats = measure<Step, Acc, Centered>(args, [&](Acc pivot) {
    Sums<double> total;  // So that accuracy does not fall with the width.
    stream.for_each([&](const auto& tile, const auto& packs) {
      const Sums<Acc> sums = tile_sums<Step>(args, row, tile, packs, pivot);
      total.values += sums.values;
      total.squares += sums.squares;
    });
    return Sums<Acc>{static_cast<Acc>(total.values), static_cast<Acc>(total.squares)};
  });

  const auto for_each_output = [&](auto visit) {
    stream.for_each([&](const auto& tile, const auto& packs) {
      tile.for_each([&](int pack) {
        const auto read = [&](auto operand) { return packs.read(args, row, tile, pack, operand); };
        visit(tile, pack,
              output_at<Step, F>(at<Centered>(args, row.index, tile, pack, read), stats));
      });
    });
  };
  if constexpr (Step::kQuantizes) {
    write_quantized<Step, F>(args, row.index, for_each_output);
  } else {
    const Array output = start_writing<F, Centered>(args, first_block, stats);
    for_each_output(
        [&](const auto& tile, int pack, const auto& y) { tile.write(output, pack, y); });
  }
}

template <typename F, typename Step, bool Centered>
void launch_rows(const RowArguments& args, const TilePlan& plan, const Runtime& runtime) {
  if constexpr (kHolds<Step> && F::kAligned && F::kSize > 1) {
    if (plan.held) {
      using Wide = typename F::Parameters;
      return has_wide_columns(args, plan.packing)
                 ? launch<held_row_kernel<F, Wide, Step, Centered>>(plan.launch, runtime, args)
                 : launch<held_row_kernel<F, F, Step, Centered>>(plan.launch, runtime, args);
    }
  }
  if constexpr (!Step::kQuantizes || !std::is_same_v<F, Doubles>) {
    launch<streamed_row_kernel<F, Step, Centered>>(plan.launch, runtime, args, plan);
  }
}

}  // namespace

void row_forward(const RowArguments& args, Runtime& runtime) {
  visit_step<Family::Rows>(args.step, [&]<typename Step>(Step) {
    const TilePlan plan =
        plan_row_forward(args, Step::kSpecialised, kHolds<Step>, device_of(runtime));
    visit_row_format(plan.packing, [&]<typename F>(F) {
      (args.centered ? launch_rows<F, Step, Step::kMayCenter>
                     : launch_rows<F, Step, false>)(args, plan, runtime);
    });
  });
}

}  // namespace warpnorm::cuda
