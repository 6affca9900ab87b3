// With g = grad_output * scale:
//   grad_input = rstd * ((g - mean(g)) - xhat * mean(g * xhat)) + grad_summed
//   grad_weight = sum over rows of grad_output * xhat, and grad_bias of grad_output.
//
// Persistent teams take one row after another. Each row is read once and held in registers, while
// the scale and the parameter gradients stay in shared memory. A row of several tiles is shared
// between blocks, so its two means come from a pass of their own.
#include "cuda/column_sums.cuh"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/rows.cuh"
#include "cuda/team.cuh"

namespace warpnorm::cuda {
namespace {

// The sums or the means of g and of g * xhat.
template <typename Acc>
using RowMeans = Pack<Acc, 2>;

// Where one row lies. It need not exist.
template <typename F>
struct Source {
  int64_t row;
  Array input, grad_output;

  WARPNORM_DEVICE Source(const RowBackward& args, int64_t row)
      : row(row),
        input(row_of<F>(args.input, row)),
        grad_output(row_of<F>(args.grad_output, row)) {}
};

// A thread's share of one row, as it was read.
template <typename F, int Packs>
struct Operands {
  using Acc = typename F::Acc;
  typename F::Raw inputs[Packs] = {}, grads[Packs] = {};
  RowStats<Acc> stats;

  Operands() = default;
  WARPNORM_DEVICE Operands(const RowBackward& args, const Source<F>& source,
                           const Tile<F, Packs>& tile, bool centered) {
    if (tile.has(0)) stats = RowStats<Acc>::read(args, source.row, centered);
    tile.read(source.input, inputs);
    tile.read(source.grad_output, grads);
  }
};

// One pack's terms of the formula.
template <typename F>
struct Terms {
  typename F::Values xhat, grad_output, g;

  template <int Packs>
  WARPNORM_DEVICE Terms(const RowBackward& args, const Operands<F, Packs>& raw, int pack,
                        const typename F::Values& scale)
      : xhat(F::widen(raw.inputs[pack], args.input.dtype)),
        grad_output(F::widen(raw.grads[pack], args.grad_output.dtype)) {
    unrolled<F::kSize>([&](int i) {
      xhat[i] = raw.stats.xhat(xhat[i]);
      g[i] = grad_output[i] * scale[i];
    });
  }

  WARPNORM_DEVICE void add_to(RowMeans<typename F::Acc>& sums) const {
    unrolled<F::kSize>([&](int i) {
      sums[0] += g[i];
      sums[1] = fma(g[i], xhat[i], sums[1]);
    });
  }
};

template <typename Acc>
WARPNORM_DEVICE RowMeans<Acc> team_means(Team<Acc> team, RowMeans<Acc> sums, Acc share,
                                         bool centered) {
  if (!centered) return {0, detail::sum(team, sums[1]) * share};
  team.sum(sums.elements);
  return {sums[0] * share, sums[1] * share};
}

// A block to a row of several tiles.
template <typename F, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(kBackwardThreads, 1)
    row_means_kernel(int64_t first_block, RowBackward args, RowConstants<Acc> constants,
                     TilePlan plan, RowMeans<Acc>* means) {
  constexpr int kPacks = row_backward_packs(F::kSize);
  const Source<F> source(args, first_block + blockIdx.x);
  RowMeans<double> total{};
#pragma unroll 1
  for (int64_t index = 0; index < plan.tiles; ++index) {
    const Tile<F, kPacks> tile(plan, index, args.width);
    const Operands<F, kPacks> raw(args, source, tile, args.centered);
    RowMeans<Acc> sums{};
    tile.for_each([&](int pack) {
      const auto scale = constants.scale(parameter_or<F>(1, args.weight, tile.column(pack)));
      Terms<F>(args, raw, pack, scale).add_to(sums);
    });
    unrolled<2>([&](int i) { total[i] += sums[i]; });
  }
  const auto result =
      team_means(Team<Acc>(), {static_cast<Acc>(total[0]), static_cast<Acc>(total[1])},
                 constants.share, args.centered);
  if (threadIdx.x == 0) store(means + source.row, result);
}

// Converts the weight once, for all the block's teams and rows. Every thread must call it.
template <typename F, int Packs>
WARPNORM_DEVICE SharedColumns<F> share_scale(const RowBackward& args,
                                             const RowConstants<typename F::Acc>& constants,
                                             const TilePlan& plan, const Tile<F, Packs>& tile) {
  using P = typename F::Parameters;
  SharedColumns<F> scale(plan, threadIdx.x);
  if (threadIdx.y == 0) {
    typename P::Raw weights[Packs] = {};
    tile.template read_or<P>(1, args.weight, weights);
    unrolled<Packs>([&](int pack) {
      const auto weight = P::widen(weights[pack], args.weight.dtype);
      if (pack < plan.packs) scale.set(pack, constants.scale(weight));
    });
  }
  __syncthreads();
  return scale;
}

// Adds grad_summed to a row's gradient, and writes it.
template <typename F, int Packs>
WARPNORM_DEVICE void write_gradient(const RowBackward& args, int64_t row,
                                    const Tile<F, Packs>& tile,
                                    typename F::Values (&gradient)[Packs]) {
  if (args.grad_summed.data) {  // Read only now, into the registers that xhat has left.
    typename F::Raw raws[Packs] = {};
    tile.read(row_of<F>(args.grad_summed, row), raws);
    tile.for_each([&](int pack) {
      const auto addend = F::widen(raws[pack], args.grad_summed.dtype);
      unrolled<F::kSize>([&](int i) { gradient[pack][i] += addend[i]; });
    });
  }
  const auto write = [&](const Array& array) {
    const Array target = row_of<F>(array, row, args.width);
    tile.for_each([&](int pack) { tile.write(target, pack, gradient[pack]); });
  };
  write(args.grad_input);
  if (args.grad_cast.data) write(args.grad_cast);
}

// With `All`, also for the packs past the row's end. They were read as zeros and so add nothing,
// and code with no branches needs fewer registers.
template <bool All, typename F, int Packs, typename Visit>
WARPNORM_DEVICE void for_each_pack(const Tile<F, Packs>& tile, Visit&& visit) {
  unrolled<Packs>([&](int pack) {
    if (All || tile.has(pack)) visit(pack);
  });
}

// With `Ahead`, rows have one tile of kTilePacks, and a team reads its next row before it reduces
// this one. Without `MayCenter`, the kernel serves only RMSNorm and leaves out the mean.
template <typename F, bool Ahead, bool MayCenter, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(kBackwardThreads, 1)
    row_backward_kernel(int64_t first_block, RowBackward args, RowConstants<Acc> constants,
                        TilePlan plan, RowMeans<Acc>* known_means, Acc* partials) {
  constexpr int kPacks = Ahead ? kTilePacks : row_backward_packs(F::kSize);
  const bool centered = MayCenter && (Ahead || args.centered);
  const bool wants_weight = args.grad_weight.data, wants_bias = MayCenter && args.grad_bias.data;
  using RowTile = Tile<F, kPacks>;
  const int64_t index = first_block + blockIdx.x;
  const TileBlock block = Ahead ? TileBlock(index) : TileBlock(plan, index);
  const RowTile columns = Ahead ? RowTile::only(args.width) : RowTile(plan, block.tile, args.width);
  Operands<F, kPacks> raw;
  const auto read = [&](const Source<F>& source) {
    raw = Operands<F, kPacks>(args, source, columns.when(source.row < args.rows), centered);
  };

  int64_t row = block.row_block * blockDim.y + threadIdx.y;
  if constexpr (Ahead) read(Source<F>(args, row));

  ColumnSums<F, kPacks> weight_sums(plan, 0), bias_sums(plan, wants_weight);
  if (wants_weight) weight_sums.clear();
  if (wants_bias) bias_sums.clear();
  const auto scale = share_scale(args, constants, plan, columns);
  int half = 0;  // Of the scratch.

  // The whole block makes the same number of turns, because the reductions have barriers.
  for (const int64_t step = plan.row_blocks * blockDim.y; row - threadIdx.y < args.rows;
       row += step) {
    const auto tile = columns.when(row < args.rows);
    const Source<F> source(args, Ahead ? row + step : row);
    if constexpr (!Ahead) read(source);

    typename F::Values xhats[kPacks] = {}, gs[kPacks] = {};
    RowMeans<Acc> sums{};
    for_each_pack<Ahead>(tile, [&](int pack) {
      const Terms<F> terms(args, raw, pack, scale.get(pack));
      terms.add_to(sums);
      xhats[pack] = terms.xhat;
      gs[pack] = terms.g;
      if (wants_weight) {
        weight_sums.accumulate(
            pack, [&](int i, Acc sum) { return fma(terms.grad_output[i], terms.xhat[i], sum); });
      }
      if (wants_bias) {
        bias_sums.accumulate(pack, [&](int i, Acc sum) { return sum + terms.grad_output[i]; });
      }
    });
    const Acc rstd = raw.stats.rstd;
    if constexpr (Ahead) read(source);
    if (!args.grad_input.data) continue;

    RowMeans<Acc> means{};
    if (Ahead || !known_means) {
      means = team_means(Team<Acc>(half ^= 1), sums, constants.share, centered);
    } else if (tile.has(0)) {
      means = load(known_means + row);
    }
    for_each_pack<Ahead>(tile, [&](int pack) {
      unrolled<F::kSize>([&](int i) {
        const Acc g = MayCenter ? gs[pack][i] - means[0] : gs[pack][i];
        gs[pack][i] = rstd * fma(-xhats[pack][i], means[1], g);
      });
    });
    write_gradient(args, row, tile, gs);
  }

  if (wants_weight) weight_sums.write(columns, partials + block.row_block * args.width);
  if (wants_bias) {
    const int64_t skipped = wants_weight ? plan.row_blocks : 0;
    bias_sums.write(columns, partials + (skipped + block.row_block) * args.width);
  }
}

// Reading ahead takes aligned packs. More than kTilePacks of them leave no registers for it.
template <typename F, typename... Params>
void launch_rows(const RowBackward& args, const RowConstants<typename F::Acc>& constants,
                 const TilePlan& plan, const Runtime& runtime, Params... params) {
  const auto run = [&]<bool Ahead, bool MayCenter>() {
    launch<row_backward_kernel<F, Ahead, MayCenter>>(plan.launch, runtime, args, constants, plan,
                                                     params...);
  };
  if constexpr (F::kVectorised) {
    if (plan.tiles == 1 && plan.packs == kTilePacks) {
      return args.centered ? run.template operator()<true, true>()
                           : run.template operator()<true, false>();
    }
  }
  run.template operator()<false, true>();
}

}  // namespace

void row_backward(const RowBackward& args, Runtime& runtime) {
  const TilePlan plan = plan_row_backward(args, device_of(runtime));
  visit_row_format(plan.packing, [&]<typename F>(F) {
    using Acc = typename F::Acc;
    const RowConstants<Acc> constants(args);
    RowMeans<Acc>* means = nullptr;
    if (plan.tiles > 1 && args.grad_input.data) {
      means = scratch<RowMeans<Acc>>(runtime, args.rows);
      launch<row_means_kernel<F>>(plan_row_means(args, plan), runtime, args, constants, plan,
                                  means);
    }
    const int sets = (args.grad_weight.data != nullptr) + (args.grad_bias.data != nullptr);
    Acc* partials = sets ? scratch<Acc>(runtime, sets * plan.row_blocks * args.width) : nullptr;
    launch_rows<F>(args, constants, plan, runtime, means, partials);
    if (partials) {
      finish_column_sums(partials, plan.row_blocks, args.width, args.grad_weight, args.grad_bias,
                         runtime);
    }
  });
}

}  // namespace warpnorm::cuda
