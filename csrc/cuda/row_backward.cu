// The gradients of norms over rows.
//
// Persistent teams take one row of a sample after another. Each row is read once and held in
// registers, while the gradients that rows share are summed in shared memory. A row of several
// tiles is shared between blocks, so its two means take a launch of their own.
#include "cuda/column_sums.cuh"
#include "cuda/cuda_kernels.h"
#include "cuda/launch.cuh"
#include "cuda/row_access.cuh"
#include "cuda/row_plan.h"
#include "cuda/team.cuh"

namespace warpnorm::cuda {
namespace {

template <typename Acc>
WARPNORM_DEVICE Statistics<Acc> saved_stats(const RowArguments& args, int64_t row, bool centered) {
  const Acc* saved = static_cast<const Acc*>(args.stats) + row * row_stats_size(centered);
  if (!centered) return {load(saved)};
  return {load(saved), load(saved + 1), load(saved + 2)};
}

// One pack's xhat, and its gradient g.
template <typename F>
struct Terms {
  using Acc = typename F::Acc;
  typename F::Values xhat, g;

  template <typename Step, typename At>
  static WARPNORM_DEVICE Terms of(const At& here, const Statistics<Acc>& stats) {
    const auto xhat = normalise_pack<F, At::kCentered>(Step::source(here), stats);
    return {xhat, Step::finish_backward(here, xhat, here.read(GradOutput{}))};
  }

  WARPNORM_DEVICE void add_to(Totals<Acc>& sums) const {
    unrolled<F::kSize>([&](int i) { sums.template add<Math<Acc>>(g[i], xhat[i]); });
  }

  template <bool Centered>
  WARPNORM_DEVICE typename F::Values source_gradient(const Totals<Acc>& means, Acc rstd) const {
    return pack_of<F::kSize>(
        [&](int i) { return project<Math<Acc>, Centered>(g[i], xhat[i], means) * rstd; });
  }
};

template <typename Acc>
WARPNORM_DEVICE Totals<Acc> team_totals(Team<Acc> team, const Totals<Acc>& own, bool centered) {
  if (!centered) return {0, detail::sum(team, own.products)};
  Acc sums[] = {own.terms, own.products};
  team.sum(sums);
  return {sums[0], sums[1]};
}

template <typename Acc>
WARPNORM_DEVICE Totals<Acc> means_from(const RowArguments& args, Totals<Acc> totals, Acc rstd) {
  totals.products = unless_floored<Acc>(totals.products, rstd, args);
  return totals * args.inverse_width.as<Acc>();
}

// What `at.gradient` does for one pack: it is summed, or written, if it is wanted at all.
template <bool InputWanted, typename F, int Packs>
WARPNORM_DEVICE auto reporter(const RowArguments& args, ColumnSums<F>& sums, int64_t row,
                              const Tile<F, Packs>& tile, int pack) {
  return [&, row, pack]<typename Operand>(Operand, const auto& term, const auto&... factor) {
    const Array& gradient = args.writes[Operand::slot];
    if (args.sums_gradient(Operand::extent)) {
      sums.add(Operand::slot, pack, term, factor...);
    } else if ((InputWanted && Operand::slot == kInput) || gradient.data) {
      tile.write(row_of<F>(gradient, row, args.width), pack, (term * ... * factor));
    }
  };
}

// ---- Rows of one tile, for a specialised step ----

// Converts the weight once, for all the block's teams and rows. Every thread must call it.
template <typename F>
WARPNORM_DEVICE SharedColumns<F> cache_weight(const RowArguments& args, const TilePlan& plan,
                                              const Tile<F, kTilePacks>& tile) {
  using P = typename F::Parameters;
  const Array& weight = args.reads[Weight::slot];
  SharedColumns<F> shared(plan, threadIdx.x);
  if (threadIdx.y == 0) {
    typename P::Raw raws[kTilePacks] = {};
    tile.template read_or<P>(Weight::absent, weight, raws);
    unrolled<kTilePacks>([&](int pack) {
      shared.set(pack, Weight::adjust<typename F::Math>(P::widen(raws[pack], weight.dtype), args));
    });
  }
  __syncthreads();
  return shared;
}

// A team reads its next row before it reduces this one. It works on all its packs: those past the
// row's end were read as zeros and so add nothing, and code with no branches needs fewer registers.
template <typename F, typename Step, bool Centered, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(kBackwardThreads, 1)
    held_row_backward_kernel(int64_t first_block, RowArguments args, TilePlan plan, Acc* partials) {
  using RowTile = Tile<F, kTilePacks>;
  const int64_t block = first_block + blockIdx.x;
  const RowTile columns = RowTile::only(args.width);
  RowPacks<F, kTilePacks> packs;
  Statistics<Acc> stats;
  const auto fetch = [&](const Row<F>& row) {
    const RowTile tile = columns.when(row.index < args.rows);
    packs = {};
    stats = {};
    if (tile.has(0)) stats = saved_stats<Acc>(args, row.index, Centered);
    packs.fetch(args, row, tile, Input{});
    packs.fetch(args, row, tile, GradOutput{});
  };

  int64_t index = block * blockDim.y + threadIdx.y;
  fetch(Row<F>(args, index, Input{}, GradOutput{}));
  ColumnSums<F> sums(plan, typename Step::Operands{});
  const auto weight = cache_weight(args, plan, columns);
  int half = 0;  // Of the scratch.

  // The whole block makes the same number of turns, because the reductions have barriers.
  for (const int64_t step = plan.row_blocks * blockDim.y; index - threadIdx.y < args.rows;
       index += step) {
    const RowTile tile = columns.when(index < args.rows);
    const Row<F> next(args, index + step, Input{}, GradOutput{});
    Terms<F> terms[kTilePacks];
    Totals<Acc> own;
    unrolled<kTilePacks>([&](int pack) {
      const auto read = [&]<typename Operand>(Operand operand) {
        if constexpr (Operand::slot == Weight::slot) {
          return weight.get(pack);
        } else {
          return packs.read(args, next, tile, pack, operand);
        }
      };
      const auto report = reporter<true>(args, sums, index, tile, pack);
      terms[pack] =
          Terms<F>::template of<Step>(at<Centered>(args, index, tile, pack, read, report), stats);
      terms[pack].add_to(own);
    });
    const Acc rstd = stats.rstd;
    fetch(next);
    if (!args.writes[kInput].data) continue;

    const auto means = means_from(args, team_totals(Team<Acc>(half ^= 1), own, Centered), rstd);
    typename F::Values gradient[kTilePacks];
    unrolled<kTilePacks>([&](int pack) {
      gradient[pack] = terms[pack].template source_gradient<Centered>(means, rstd);
    });
    const auto write = [&] {
      const Row<F> row(args, index, GradSummed{});
      RowPacks<F, kTilePacks> late;  // Read only now, into the registers that xhat has left.
      late.fetch(args, row, tile, GradSummed{});
      tile.for_each([&](int pack) {
        const auto read = [&](auto operand) { return late.read(args, row, tile, pack, operand); };
        const auto report = reporter<true>(args, sums, index, tile, pack);
        Step::source_backward(at<Centered>(args, index, tile, pack, read, report), gradient[pack]);
      });
    };
    // NOLINTNEXTLINE(bugprone-branch-clone): each copy is compiled knowing the answer.
    is_given(args, GradSummed{}) ? write() : write();
  }
  sums.write(typename Step::Operands{}, columns, partials, block, args.width);
}

// ---- Any other row ----

// It keeps a row as it was read, and computes the terms again after the reduction. Where a row has
// several tiles, Phase::Reduce leaves tile_totals[row][tile], and Phase::Apply adds them up.
template <typename F, typename Step, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(kBackwardThreads, 1)
    row_backward_kernel(int64_t first_block, RowArguments args, TilePlan plan, Phase phase,
                        Totals<Acc>* tile_totals, Acc* partials) {
  constexpr int kPacks = row_backward_packs(Step::kSpecialised, Step::kScales, F::kSize);
  constexpr bool kCentered = Step::kMayCenter;
  const bool centered = kCentered && args.centered;
  const TileBlock block(plan, first_block + blockIdx.x);
  const int64_t sample = block.row_block / plan.sample_blocks;
  const Tile<F, kPacks> columns(plan, block.tile, args.width);
  ColumnSums<F> sums(plan, typename Step::Operands{});
  int half = 0;  // Of the scratch.

  // The whole block makes the same number of turns, because the reductions have barriers.
  for (int64_t first = (block.row_block - sample * plan.sample_blocks) * blockDim.y;
       first < plan.sample_rows; first += plan.sample_blocks * blockDim.y) {
    const bool exists = first + threadIdx.y < plan.sample_rows;
    const auto tile = columns.when(exists);
    const Row<F> row(args, args.row_of_sample(sample, first + threadIdx.y),
                     typename Step::Operands{}, Branch{}, GradOutput{}, GradSummed{});
    const auto stats = exists ? saved_stats<Acc>(args, row.index, centered) : Statistics<Acc>{};
    RowPacks<F, kPacks> packs;
    packs.fetch(args, row, tile, Input{});
    packs.fetch(args, row, tile, GradOutput{});
    packs.template fetch_others<Step>(args, row, tile);

    Totals<Acc> totals;
    if (phase == Phase::Apply) {
#pragma unroll 1
      for (int64_t each = threadIdx.x; exists && each < plan.tiles; each += blockDim.x) {
        totals += load(tile_totals + row.index * plan.tiles + each);
      }
    } else {
      tile.for_each([&](int pack) {
        const auto here = at<kCentered>(args, row.index, tile, pack, [&](auto operand) {
          return packs.template read<true>(args, row, tile, pack, operand);
        });
        Terms<F>::template of<Step>(here, stats).add_to(totals);
      });
    }
    totals = team_totals(Team<Acc>(half ^= 1), totals, centered);
    if (phase == Phase::Reduce) {
      if (exists && threadIdx.x == 0)
        store(tile_totals + row.index * plan.tiles + block.tile, totals);
      continue;
    }

    const auto means = means_from(args, totals, stats.rstd);
    if constexpr (Step::kSums && kPacks <= kTilePacks) packs.fetch(args, row, tile, GradSummed{});
    if constexpr (Step::kScales) packs.fetch(args, row, tile, Branch{});
    tile.for_each([&](int pack) {
      const auto read = [&]<typename Operand>(Operand operand) {
        if constexpr (Operand::slot == kGradSummed && kPacks > kTilePacks) {  // No room to fetch.
          const Array& from = row.reads[kGradSummed];
          return F::widen(F::read(from, tile.column(pack)), from.dtype);
        } else {
          return packs.read(args, row, tile, pack, operand);
        }
      };
      const auto report = reporter<false>(args, sums, row.index, tile, pack);
      const auto here = at<kCentered>(args, row.index, tile, pack, read, report);
      const auto terms = Terms<F>::template of<Step>(here, stats);
      Step::source_backward(here, terms.template source_gradient<kCentered>(means, stats.rstd));
    });
  }
  if (phase == Phase::Reduce) return;
  // Found afresh, so that it holds no registers during the loop.
  const int64_t row_block = TileBlock(plan, first_block + afresh(blockIdx.x)).row_block;
  sums.write(typename Step::Operands{}, columns, partials, row_block, args.width);
}

template <typename F, typename Step, typename Acc = typename F::Acc>
void launch_rows(const RowArguments& args, const TilePlan& plan, Acc* partials, Runtime& runtime) {
  if constexpr (Step::kSpecialised && F::kAligned && F::kSize > 1) {
    if (plan.held) {
      return args.centered ? launch<held_row_backward_kernel<F, Step, true>>(plan.launch, runtime,
                                                                             args, plan, partials)
                           : launch<held_row_backward_kernel<F, Step, false>>(plan.launch, runtime,
                                                                              args, plan, partials);
    }
  }
  const bool split = plan.tiles > 1 && args.writes[kInput].data;
  auto* totals = scratch<Totals<Acc>>(runtime, split ? args.rows * plan.tiles : 0);
  const auto run = [&](Phase phase) {
    launch<row_backward_kernel<F, Step>>(plan.launch, runtime, args, plan, phase, totals, partials);
  };
  if (split) run(Phase::Reduce);
  run(split ? Phase::Apply : Phase::Both);
}

}  // namespace

void row_backward(const RowArguments& args, Runtime& runtime) {
  visit_step<Family::Rows>(args.step, [&]<typename Step>(Step) {
    if constexpr (!Step::kQuantizes) {
      const TilePlan plan =
          plan_row_backward(args, Step::kSpecialised, Step::kScales, device_of(runtime));
      visit_row_format(plan.packing, [&]<typename F>(F) {
        auto* partials =
            scratch<typename F::Acc>(runtime, plan.sets.count * plan.row_blocks * args.width);
        launch_rows<F, Step>(args, plan, partials, runtime);
        finish_column_sums(args, plan.sets, partials, plan.row_blocks, args.width, runtime,
                           args.samples);
      });
    }
  });
}

}  // namespace warpnorm::cuda
