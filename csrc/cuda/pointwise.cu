// output = f(input + bias), or f(input) * up, and their gradients.
//
// A team takes one tile of one row. For a bias's gradient the teams are persistent, and go on to
// further rows of the same tile.
#include "cuda/activations.cuh"
#include "cuda/column_sums.cuh"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace warpnorm::cuda {
namespace {

template <typename F>
using PointwiseTile = Tile<F, kTilePacks>;

// Calls visit(formula, pack) for each pack of a tile.
template <typename F, typename Visit>
WARPNORM_DEVICE void for_each_pack(const Pointwise& args, const PointwiseTile<F>& tile,
                                   Visit&& visit) {
  visit_formula(PointwiseActivations{}, args.activation,
                [&](auto formula) { tile.for_each([&](int pack) { visit(formula, pack); }); });
}

template <typename F>
WARPNORM_DEVICE typename F::Values biased(const Pointwise& args, const typename F::Raw& raw,
                                          int64_t column) {
  auto x = F::widen(raw, args.input.dtype);
  if (args.bias.data) {
    const auto bias = F::parameter(args.bias, column);
    unrolled<F::kSize>([&](int i) { x[i] += bias[i]; });
  }
  return x;
}

template <typename F, bool Gated>
__global__ void __launch_bounds__(kBlockThreads, kForwardThreads / kBlockThreads)
    pointwise_forward_kernel(int64_t first_block, PointwiseForward args, TilePlan plan) {
  const TileBlock block(plan, first_block + blockIdx.x);
  const int64_t row = block.row_block * blockDim.y + threadIdx.y;
  if (row >= args.rows) return;

  const PointwiseTile<F> tile(plan, block.tile, args.width);
  const Array input_row = row_of<F>(args.input, row), up_row = row_of<F>(args.up, row);
  typename PointwiseTile<F>::Raws inputs, ups;
  tile.read(input_row, inputs);
  if constexpr (Gated) tile.read(up_row, ups);

  const Array output = row_of<F>(args.output, row);
  for_each_pack(args, tile, [&](auto formula, int pack) {
    auto y = Gated ? F::widen(inputs[pack], args.input.dtype)
                   : biased<F>(args, inputs[pack], tile.column(pack));
    activate(formula, y);
    if constexpr (Gated) {
      const auto up = F::widen(ups[pack], args.up.dtype);
      unrolled<F::kSize>([&](int i) { y[i] *= up[i]; });
    }
    tile.write(output, pack, y);
  });
}

template <typename F, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(kBlockThreads, kBackwardThreads / kBlockThreads)
    plain_backward_kernel(int64_t first_block, PointwiseBackward args, TilePlan plan,
                          Acc* partials) {
  const TileBlock block(plan, first_block + blockIdx.x);
  const PointwiseTile<F> tile(plan, block.tile, args.width);
  ColumnSums<F, kTilePacks> bias_sums(plan, 0);
  if (partials) bias_sums.clear();

  for (int64_t row = block.row_block * blockDim.y + threadIdx.y; row < args.rows;
       row += plan.row_blocks * blockDim.y) {
    const Array input_row = row_of<F>(args.input, row), grad_row = row_of<F>(args.grad_output, row);
    typename PointwiseTile<F>::Raws inputs{}, grads{};
    tile.read(input_row, inputs);
    tile.read(grad_row, grads);

    const Array grad_input = row_of<F>(args.grad_input, row);
    for_each_pack(args, tile, [&](auto formula, int pack) {
      const auto x = biased<F>(args, inputs[pack], tile.column(pack));
      auto grad = F::widen(grads[pack], args.grad_output.dtype);
      differentiate(formula, x, grad);
      tile.write(grad_input, pack, grad);
      if (partials) bias_sums.accumulate(pack, [&](int i, Acc sum) { return sum + grad[i]; });
    });
  }
  if (partials) bias_sums.write(tile, partials + block.row_block * args.width);
}

template <typename F>
__global__ void __launch_bounds__(kBlockThreads, kBackwardThreads / kBlockThreads)
    gated_backward_kernel(int64_t first_block, PointwiseBackward args, TilePlan plan) {
  const TileBlock block(plan, first_block + blockIdx.x);
  const int64_t row = block.row_block * blockDim.y + threadIdx.y;
  if (row >= args.rows) return;

  const PointwiseTile<F> tile(plan, block.tile, args.width);
  const Array gate_row = row_of<F>(args.input, row), up_row = row_of<F>(args.up, row);
  const Array grad_row = row_of<F>(args.grad_output, row);
  typename PointwiseTile<F>::Raws gates, ups, grads;
  tile.read(gate_row, gates);
  tile.read(up_row, ups);
  tile.read(grad_row, grads);

  const Array grad_gate = row_of<F>(args.grad_input, row), grad_up = row_of<F>(args.grad_up, row);
  for_each_pack(args, tile, [&](auto formula, int pack) {
    const auto grad = F::widen(grads[pack], args.grad_output.dtype);
    auto to_up = F::widen(gates[pack], args.input.dtype);
    auto to_gate = F::widen(ups[pack], args.up.dtype);
    unrolled<F::kSize>([&](int i) { to_gate[i] *= grad[i]; });
    // The compiler lets the formula and its derivative share their exponential.
    differentiate(formula, to_up, to_gate);
    activate(formula, to_up);
    unrolled<F::kSize>([&](int i) { to_up[i] *= grad[i]; });
    tile.write(grad_gate, pack, to_gate);
    tile.write(grad_up, pack, to_up);
  });
}

void launch_pointwise(const PointwiseForward& args, Runtime& runtime) {
  const TilePlan plan = plan_pointwise_forward(args, device_of(runtime));
  visit_format(plan.packing, [&]<typename F>(F) {
    if (args.up.data) {
      launch<pointwise_forward_kernel<F, true>>(plan.launch, runtime, args, plan);
    } else {
      launch<pointwise_forward_kernel<F, false>>(plan.launch, runtime, args, plan);
    }
  });
}

void launch_pointwise(const PointwiseBackward& args, Runtime& runtime) {
  const TilePlan plan = plan_pointwise_backward(args, device_of(runtime));
  visit_format(plan.packing, [&]<typename F>(F) {
    using Acc = typename F::Acc;
    if (args.up.data) return launch<gated_backward_kernel<F>>(plan.launch, runtime, args, plan);
    Acc* partials =
        args.grad_bias.data ? scratch<Acc>(runtime, plan.row_blocks * args.width) : nullptr;
    launch<plain_backward_kernel<F>>(plan.launch, runtime, args, plan, partials);
    if (partials) {
      finish_column_sums(partials, plan.row_blocks, args.width, args.grad_bias, {}, runtime);
    }
  });
}

// A dense tensor arrives as one long row, whose strides mean nothing and whose length may be odd.
// It runs as whole packs, and then a tail of single elements.
template <typename Args, typename... Operands>
void launch_body_and_tail(Args args, Runtime& runtime, Operands... operands) {
  constexpr int64_t kWidestPack = 8, kWorthASecondLaunch = 1 << 16;
  if (args.rows == 1) {
    (((args.*operands) = Rows{(args.*operands).data, (args.*operands).dtype}), ...);
  }
  const int64_t tail = args.width % kWidestPack, body = args.width - tail;
  if (args.rows > 1 || args.bias.data || tail == 0 || body < kWorthASecondLaunch) {
    return launch_pointwise(args, runtime);
  }
  args.width = body;
  launch_pointwise(args, runtime);
  for (Rows* rows : {&(args.*operands)...}) {
    if (rows->data) rows->data = static_cast<char*>(rows->data) + body * size_of(rows->dtype);
  }
  args.width = tail;
  launch_pointwise(args, runtime);
}

}  // namespace

void pointwise_forward(const PointwiseForward& args, Runtime& runtime) {
  using Args = PointwiseForward;
  launch_body_and_tail(args, runtime, &Args::input, &Args::up, &Args::output);
}

void pointwise_backward(const PointwiseBackward& args, Runtime& runtime) {
  using Args = PointwiseBackward;
  launch_body_and_tail(args, runtime, &Args::input, &Args::up, &Args::grad_output,
                       &Args::grad_input, &Args::grad_up);
}

}  // namespace warpnorm::cuda
