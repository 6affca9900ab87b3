// LayerNorm and RMSNorm. A row is read from memory once, to be summed, and once more from cache.
// While one pass computes on cached rows, it prefetches the rows that come next.
#include "cpu/kernels/column_sums.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/loops.h"

namespace warpnorm::cpu::WARPNORM_ISA {
namespace {

// Narrow rows are summed a tile at a time, so that their square roots and divisions overlap.
constexpr int64_t kTileElements = 1024;
constexpr int64_t kTileRows = 8;
// Rows that share each load and store of the parameter gradients' partial sums.
constexpr int kBackwardRows = 4;

template <typename Acc, bool Centered>
struct RowStats {
  Acc rstd, pivot, correction;

  static RowStats load(const void* stats, int64_t row) {
    const Acc* saved = static_cast<const Acc*>(stats) + row * row_stats_size(Centered);
    return Centered ? RowStats{saved[0], saved[1], saved[2]} : RowStats{saved[0], 0, 0};
  }
  void store(void* stats, int64_t row) const {
    std::memcpy(static_cast<Acc*>(stats) + row * row_stats_size(Centered), this,
                row_stats_size(Centered) * sizeof(Acc));
  }
  Vec<Acc> normalise(Vec<Acc> x) const {
    if constexpr (Centered) return fma(x - pivot, splat(rstd), splat(-correction * rstd));
    return x * rstd;
  }
};

// weight + weight_offset, or 1.
template <typename T>
class Scale {
 public:
  using Acc = AccOf<T>;

  explicit Scale(const RowNorm& args)
      : weight_(args.weight), offset_(splat(weight_ ? Acc(args.weight_offset) : Acc(1))) {}

  Vec<Acc> load(int64_t i, auto lanes) const {
    return weight_ ? weight_.load(i, lanes) + offset_ : offset_;
  }

 private:
  typename Span<T>::Parameter weight_;
  Vec<Acc> offset_;
};

template <typename T, bool Centered, bool Residual>
WARPNORM_KERNEL void forward(const RowForward& shared, int64_t begin, int64_t end) {
  using Acc = AccOf<T>;
  const RowForward args = shared;  // A local copy is known not to alias the output.
  const int64_t width = args.width;
  const int64_t tile = std::clamp<int64_t>(kTileElements / width, 1, kTileRows);
  const double share = 1 / static_cast<double>(width);
  const Scale<T> scale(args);
  const typename Span<T>::Parameter bias(args.bias);

  const auto source = [&](int64_t row) {
    return Residual ? Span<T>(args.summed, row * width) : row_of<T>(args.input, row);
  };

  const auto measure = [&](int64_t row) -> RowStats<Acc, Centered> {
    const Span<T> input = row_of<T>(args.input, row), x = source(row);
    const Span<T> residual = Residual ? row_of<T>(args.residual, row) : Span<T>();
    Acc pivot = 0;
    auto moments =
        moments_about<Centered>(pivot, 1, width, share, [&](int64_t, int64_t i, auto lanes) {
          if constexpr (!Residual) return input.load(i, lanes);
          return x.store(i, input.load(i, lanes) + residual.load(i, lanes), lanes);
        });
    if constexpr (Centered) {
      settle(pivot, moments, 1, width, share,
             [&](int64_t, int64_t i, auto lanes) { return x.load(i, lanes); });
    }
    return {inverse_sqrt(moments.variance + Acc(args.eps)), pivot, moments.correction};
  };

  const auto write = [&](int64_t row, RowStats<Acc, Centered> stats) {
    const int64_t next = std::min(row + tile, end - 1);
    const Span<T> x = source(row), output(args.output, row * width);
    const Span<T> next_input = row_of<T>(args.input, next);
    const Span<T> next_residual = Residual ? row_of<T>(args.residual, next) : Span<T>();
    sweep<Acc>(width, [&](int64_t i, auto lanes) {
      next_input.prefetch(i);
      if constexpr (Residual) next_residual.prefetch(i);
      auto xhat = stats.normalise(x.load(i, lanes));
      if (!Centered && args.round_before_scale) xhat = Span<T>::round_to_half(xhat);
      const auto w = scale.load(i, lanes);
      output.store(i, Centered && bias ? fma(xhat, w, bias.load(i, lanes)) : xhat * w, lanes);
    });
    if (args.stats) stats.store(args.stats, row);
  };

  for (int64_t first = begin; first < end; first += tile) {
    const int64_t rows = std::min(tile, end - first);
    RowStats<Acc, Centered> stats[kTileRows];
    for (int64_t r = 0; r < rows; ++r) stats[r] = measure(first + r);
    for (int64_t r = 0; r < rows; ++r) write(first + r, stats[r]);
  }
}

template <typename T, bool Centered, int Count>
WARPNORM_KERNEL void backward(const RowBackward& args, int64_t first, Span<AccOf<T>> weight_sums,
                              Span<AccOf<T>> bias_sums) {
  using Acc = AccOf<T>;
  struct Row {
    Span<T> x, grad_output, grad_summed;
    RowStats<Acc, Centered> stats;
    Acc mean, projection;  // Of g, and of g on xhat.
  };
  const int64_t width = args.width;
  const double share = 1 / static_cast<double>(width);
  const Scale<T> scale(args);
  const Span<T> grad_input(args.grad_input, first * width),
      grad_cast(args.grad_cast, first * width);

  Row rows[Count];
  for (int r = 0; r < Count; ++r) {
    Row row{row_of<T>(args.input, first + r), row_of<T>(args.grad_output, first + r),
            row_of<T>(args.grad_summed, first + r),
            RowStats<Acc, Centered>::load(args.stats, first + r)};
    const auto sums = sum_terms<Acc>(1, width, [&](int64_t, int64_t i, auto lanes) {
      return Terms<Vec<Acc>>{row.grad_output.load(i, lanes) * scale.load(i, lanes),
                             row.stats.normalise(row.x.load(i, lanes))};
    });
    row.mean = Centered ? Acc(sums.u * share) : 0;
    row.projection = Acc(sums.uv * share);
    rows[r] = row;
  }

  const int64_t x_ahead = Count * args.input.strides[0];
  const int64_t grad_ahead = Count * args.grad_output.strides[0];
  const bool has_summed = args.grad_summed.data != nullptr;
  sweep<Acc>(width, [&](int64_t i, auto lanes) {
    const auto w = scale.load(i, lanes);
    Sums<Vec<Acc>> column;
#pragma GCC unroll 8
    for (int r = 0; r < Count; ++r) {
      const Row& row = rows[r];
      row.x.prefetch(i + x_ahead);
      row.grad_output.prefetch(i + grad_ahead);
      const auto grad = row.grad_output.load(i, lanes);
      const auto xhat = row.stats.normalise(row.x.load(i, lanes));
      column.add({grad, xhat});
      if (!grad_input) continue;
      auto dx = fma(xhat, splat(-row.projection), Centered ? grad * w - row.mean : grad * w) *
                row.stats.rstd;
      if (has_summed) dx += row.grad_summed.load(i, lanes);
      grad_input.store(r * width + i, dx, lanes);
      if (kIsMixed<T> && grad_cast) grad_cast.store(r * width + i, dx, lanes);
    }
    accumulate(weight_sums, i, column.uv, lanes);
    if constexpr (Centered) accumulate(bias_sums, i, column.u, lanes);
  });
}

template <typename T, bool Centered>
void backward(const RowBackward& args, Runtime& runtime) {
  const auto blocks = RowBlocks::for_sums(args.rows, args.width);
  const ColumnSums<T> grad_weight(args.grad_weight, blocks.count, args.width, runtime);
  const ColumnSums<T> grad_bias(args.grad_bias, blocks.count, args.width, runtime);
  parallel_for(runtime, blocks.count, blocks.size * args.width, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      const Span<AccOf<T>> weight_sums(grad_weight.start(block, 0, args.width));
      const Span<AccOf<T>> bias_sums(grad_bias.start(block, 0, args.width));
      int64_t row = blocks.begin(block);
      for (; row + kBackwardRows <= blocks.end(block); row += kBackwardRows) {
        backward<T, Centered, kBackwardRows>(args, row, weight_sums, bias_sums);
      }
      for (; row < blocks.end(block); ++row) {
        backward<T, Centered, 1>(args, row, weight_sums, bias_sums);
      }
    }
  });
  grad_weight.finish(runtime);
  grad_bias.finish(runtime);
}

}  // namespace

void row_forward(const RowForward& args, Runtime& runtime) {
  visit_storage(args.types, [&]<typename T>() {
    const auto kernel = args.residual.data
                            ? (args.centered ? forward<T, true, true> : forward<T, false, true>)
                            : (args.centered ? forward<T, true, false> : forward<T, false, false>);
    parallel_for(runtime, args.rows, args.width,
                 [&](int64_t begin, int64_t end) { kernel(args, begin, end); });
  });
}

void row_backward(const RowBackward& args, Runtime& runtime) {
  visit_storage(args.types, [&]<typename T>() {
    args.centered ? backward<T, true>(args, runtime) : backward<T, false>(args, runtime);
  });
}

}  // namespace warpnorm::cpu::WARPNORM_ISA
