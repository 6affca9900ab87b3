// Plain and gated activations. A task is a block of rows by a chunk of columns.
#include "cpu/kernels/column_sums.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/loops.h"

namespace warpnorm::cpu::WARPNORM_ISA {
namespace {

// Short enough to share one long row evenly among threads, long enough to hide a task's set-up.
constexpr int64_t kChunk = 4096;

struct Segment {
  int64_t row, column, length;
};

// input + bias, with the test for a bias out of the loop.
template <typename T>
WARPNORM_INLINE void with_biased_input(const Pointwise& args, Segment at, const auto& f) {
  const Span<T> input = row_of<T>(args.input, at.row, at.column);
  const typename Span<T>::Parameter bias(args.bias, at.column);
  if (!bias) return f([&](int64_t i, auto lanes) { return input.load(i, lanes); });
  f([&](int64_t i, auto lanes) { return input.load(i, lanes) + bias.load(i, lanes); });
}

template <typename T, typename Formula>
WARPNORM_KERNEL void plain_forward(const PointwiseForward& args, Segment at) {
  using M = Math<AccOf<T>>;
  const Span<T> output = row_of<T>(args.output, at.row, at.column);
  with_biased_input<T>(args, at, [&](const auto& x) {
    transform<AccOf<T>>(
        0, at.length,
        [&](int64_t i, auto lanes) { return Formula::template forward<M>(x(i, lanes)); },
        [&](int64_t i, auto y, auto lanes) { output.store(i, y, lanes); });
  });
}

template <typename T, typename Formula>
WARPNORM_KERNEL void gated_forward(const PointwiseForward& args, Segment at) {
  using M = Math<AccOf<T>>;
  const Span<T> gate = row_of<T>(args.input, at.row, at.column);
  const Span<T> up = row_of<T>(args.up, at.row, at.column);
  const Span<T> output = row_of<T>(args.output, at.row, at.column);
  transform<AccOf<T>>(
      0, at.length,
      [&](int64_t i, auto lanes) { return Formula::template forward<M>(gate.load(i, lanes)); },
      [&](int64_t i, auto y, auto lanes) { output.store(i, y * up.load(i, lanes), lanes); });
}

template <typename T, typename Formula>
WARPNORM_KERNEL void plain_backward(const PointwiseBackward& args, Segment at,
                                    Span<AccOf<T>> bias_sums) {
  using M = Math<AccOf<T>>;
  const Span<T> grad_output = row_of<T>(args.grad_output, at.row, at.column);
  const Span<T> grad_input = row_of<T>(args.grad_input, at.row, at.column);
  with_biased_input<T>(args, at, [&](const auto& x) {
    transform<AccOf<T>>(
        0, at.length,
        [&](int64_t i, auto lanes) {
          return Formula::template backward<M>(x(i, lanes), grad_output.load(i, lanes));
        },
        [&](int64_t i, auto dx, auto lanes) {
          grad_input.store(i, dx, lanes);
          accumulate(bias_sums, i, dx, lanes);
        });
  });
}

template <typename T, typename Formula>
WARPNORM_KERNEL void gated_backward(const PointwiseBackward& args, Segment at, Span<AccOf<T>>) {
  using M = Math<AccOf<T>>;
  struct Gradients {
    ValueOf<M> gate, up;
  };
  const Span<T> gate = row_of<T>(args.input, at.row, at.column);
  const Span<T> up = row_of<T>(args.up, at.row, at.column);
  const Span<T> grad_output = row_of<T>(args.grad_output, at.row, at.column);
  const Span<T> grad_gate = row_of<T>(args.grad_input, at.row, at.column);
  const Span<T> grad_up = row_of<T>(args.grad_up, at.row, at.column);
  transform<AccOf<T>>(
      0, at.length,
      [&](int64_t i, auto lanes) {
        const auto x = gate.load(i, lanes), grad = grad_output.load(i, lanes);
        return Gradients{Formula::template backward<M>(x, grad * up.load(i, lanes)),
                         Formula::template forward<M>(x) * grad};
      },
      [&](int64_t i, Gradients gradients, auto lanes) {
        grad_gate.store(i, gradients.gate, lanes);
        grad_up.store(i, gradients.up, lanes);
      });
}

// Calls f(block, column, length) for every chunk of every block of rows.
template <typename F>
void for_each_chunk(Runtime& runtime, int64_t blocks, int64_t block_rows, int64_t width,
                    const F& f) {
  const int64_t chunks = ceil_div(width, kChunk);
  parallel_for(runtime, blocks * chunks, block_rows * (width / chunks),
               [&](int64_t begin, int64_t end) {
                 for (int64_t task = begin; task < end; ++task) {
                   const int64_t column = task % chunks * kChunk;
                   f(task / chunks, column, std::min(kChunk, width - column));
                 }
               });
}

}  // namespace

void pointwise_forward(const PointwiseForward& args, Runtime& runtime) {
  void (*kernel)(const PointwiseForward&, Segment) = nullptr;
  visit_storage(args.types, [&]<typename T>() {
    PointwiseActivations::visit(args.activation, [&]<typename Formula>(Formula) {
      kernel = args.up.data ? gated_forward<T, Formula> : plain_forward<T, Formula>;
    });
  });
  for_each_chunk(
      runtime, args.rows, 1, args.width,
      [&](int64_t row, int64_t column, int64_t length) { kernel(args, {row, column, length}); });
}

void pointwise_backward(const PointwiseBackward& args, Runtime& runtime) {
  visit_storage(args.types, [&]<typename T>() {
    void (*kernel)(const PointwiseBackward&, Segment, Span<AccOf<T>>) = nullptr;
    PointwiseActivations::visit(args.activation, [&]<typename Formula>(Formula) {
      kernel = args.up.data ? gated_backward<T, Formula> : plain_backward<T, Formula>;
    });
    const RowBlocks blocks =
        args.grad_bias.data ? RowBlocks::for_sums(args.rows, args.width) : RowBlocks(args.rows, 1);
    const ColumnSums<T> grad_bias(args.grad_bias, blocks.count, args.width, runtime);
    for_each_chunk(runtime, blocks.count, blocks.size, args.width,
                   [&](int64_t block, int64_t column, int64_t length) {
                     const Span<AccOf<T>> bias_sums(grad_bias.start(block, column, length));
                     for (int64_t row = blocks.begin(block); row < blocks.end(block); ++row) {
                       kernel(args, {row, column, length}, bias_sums);
                     }
                   });
    grad_bias.finish(runtime);
  });
}

}  // namespace warpnorm::cpu::WARPNORM_ISA
