// With g = grad_output * scale:
//   grad_input = rstd * ((g - mean(g)) - xhat * mean(g * xhat)) + grad_summed
//   grad_weight = sum over rows of grad_output * xhat, and grad_bias of grad_output.
//
// Persistent teams take one row after another. Each row is read once and held in registers, while
// the parameter gradients build up in shared memory. A row of several tiles is shared between
// blocks, so its two means come from a pass of their own.
#include "cuda/column_sums.cuh"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "warpnorm/reduce.cuh"

namespace warpnorm::cuda {
namespace {

template <typename F>
using BackwardTile = Tile<F, row_backward_packs(F::kSize)>;

// The sums or the means of g and of g * xhat.
template <typename Acc>
using RowMeans = Pack<Acc, 2>;

// Reads one tile of a row and adds its share to `sums`. Calls visit(pack, xhat, grad_output, g).
// Returns the row's rstd.
template <typename F, typename Acc, typename Visit>
WARPNORM_DEVICE Acc read_tile(const RowBackward& args, int64_t row, const BackwardTile<F>& tile,
                              RowMeans<Acc>& sums, Visit&& visit) {
  const Array input = row_of(args.input, row), grad_output = row_of(args.grad_output, row);
  typename BackwardTile<F>::Raws inputs{}, grads{};
  tile.read(input, inputs);
  tile.read(grad_output, grads);

  const Acc* stats = static_cast<const Acc*>(args.stats) + row * row_stats_size(args.centered);
  const Acc rstd = load(stats);
  MeanVariance<Acc> moments;
  if (args.centered) moments = {load(stats + 1), load(stats + 2)};

  tile.for_each([&](int pack) {
    auto g = row_scale<F>(args, tile.column(pack));
    auto xhat = F::widen(inputs[pack], args.input.dtype);
    const auto grad = F::widen(grads[pack], args.grad_output.dtype);
    unrolled<F::kSize>([&](int i) {
      xhat[i] = moments.center(xhat[i]) * rstd;
      g[i] *= grad[i];
      sums[0] += g[i];
      sums[1] = fma(g[i], xhat[i], sums[1]);
    });
    visit(pack, xhat, grad, g);
  });
  return rstd;
}

template <typename Acc>
WARPNORM_DEVICE RowMeans<Acc> team_means(const RowBackward& args, RowMeans<Acc> sums) {
  block_sum(sums.elements, shared_memory<Acc>());
  const auto width = static_cast<Acc>(args.width);
  return {args.centered ? sums[0] * (1 / width) : 0, sums[1] * (1 / width)};
}

// A block to a row of several tiles.
template <typename F, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(kBackwardThreads, 1)
    row_means_kernel(int64_t first_block, RowBackward args, TilePlan plan, RowMeans<Acc>* means) {
  const int64_t row = first_block + blockIdx.x;
  RowMeans<double> total{};
  for (int64_t index = 0; index < plan.tiles; ++index) {
    RowMeans<Acc> sums{};
    read_tile<F>(args, row, BackwardTile<F>(plan, index, args.width), sums, [](auto&&...) {});
    unrolled<2>([&](int i) { total[i] += sums[i]; });
  }
  const auto result =
      team_means<Acc>(args, {static_cast<Acc>(total[0]), static_cast<Acc>(total[1])});
  if (threadIdx.x == 0) store(means + row, result);
}

template <typename F, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(kBackwardThreads, 1)
    row_backward_kernel(int64_t first_block, RowBackward args, TilePlan plan,
                        RowMeans<Acc>* known_means, Acc* partials) {
  constexpr int kPacks = row_backward_packs(F::kSize);
  const TileBlock block(plan, first_block + blockIdx.x);
  const bool wants_weight = args.grad_weight.data, wants_bias = args.grad_bias.data;
  ColumnSums<F, kPacks> weight_sums(plan, 0), bias_sums(plan, wants_weight);
  if (wants_weight) weight_sums.clear();
  if (wants_bias) bias_sums.clear();

  // The whole block makes the same number of turns, because the reductions have barriers.
  for (int64_t first_row = block.row_block * blockDim.y; first_row < args.rows;
       first_row += plan.row_blocks * blockDim.y) {
    const bool has_row = first_row + threadIdx.y < args.rows;
    const int64_t row = has_row ? first_row + threadIdx.y : first_row;
    const BackwardTile<F> tile(plan, block.tile, has_row ? args.width : 0);

    typename F::Values xhats[kPacks] = {}, gs[kPacks] = {};
    RowMeans<Acc> sums{};
    const Acc rstd = read_tile<F>(
        args, row, tile, sums, [&](int pack, const auto& xhat, const auto& grad, const auto& g) {
          xhats[pack] = xhat;
          gs[pack] = g;
          if (wants_weight) {
            weight_sums.accumulate(pack,
                                   [&](int i, Acc sum) { return fma(grad[i], xhat[i], sum); });
          }
          if (wants_bias) bias_sums.accumulate(pack, [&](int i, Acc sum) { return sum + grad[i]; });
        });
    if (!args.grad_input.data) continue;

    const auto means = known_means ? load(known_means + row) : team_means(args, sums);
    tile.for_each([&](int pack) {
      unrolled<F::kSize>([&](int i) {
        gs[pack][i] = rstd * fma(-xhats[pack][i], means[1], gs[pack][i] - means[0]);
      });
    });
    if (args.grad_summed.data) {  // Read only now, into the registers that xhat has left.
      typename BackwardTile<F>::Raws raws{};
      tile.read(row_of(args.grad_summed, row), raws);
      tile.for_each([&](int pack) {
        const auto grad = F::widen(raws[pack], args.grad_summed.dtype);
        unrolled<F::kSize>([&](int i) { gs[pack][i] += grad[i]; });
      });
    }
    const auto write = [&](const Array& array) {
      const Array target = row_of(array, row, args.width);
      tile.for_each([&](int pack) { write_values<F>(target, tile.column(pack), gs[pack]); });
    };
    write(args.grad_input);
    if (args.grad_cast.data) write(args.grad_cast);
  }

  const BackwardTile<F> tile(plan, block.tile, args.width);
  if (wants_weight) weight_sums.write(tile, partials + block.row_block * args.width);
  if (wants_bias) {
    const int64_t skipped = wants_weight ? plan.row_blocks : 0;
    bias_sums.write(tile, partials + (skipped + block.row_block) * args.width);
  }
}

}  // namespace

void row_backward(const RowBackward& args, Runtime& runtime) {
  const TilePlan plan = plan_row_backward(args, device_of(runtime));
  visit_row_format(plan.packing, [&]<typename F>(F) {
    using Acc = typename F::Acc;
    RowMeans<Acc>* means = nullptr;
    if (plan.tiles > 1 && args.grad_input.data) {
      means = scratch<RowMeans<Acc>>(runtime, args.rows);
      launch<row_means_kernel<F>>(plan_row_means(args, plan), runtime, args, plan, means);
    }
    const int sets = (args.grad_weight.data != nullptr) + (args.grad_bias.data != nullptr);
    Acc* partials = sets ? scratch<Acc>(runtime, sets * plan.row_blocks * args.width) : nullptr;
    launch<row_backward_kernel<F>>(plan.launch, runtime, args, plan, means, partials);
    if (partials) {
      finish_column_sums(partials, plan.row_blocks, args.width, args.grad_weight, args.grad_bias,
                         runtime);
    }
  });
}

}  // namespace warpnorm::cuda
