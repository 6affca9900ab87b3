// LayerNorm and RMSNorm. A row is read from memory once, to be summed, and once more from cache.
// Memory stays busy throughout: the first pass prefetches the output, the second the next rows.
#include "core/moments.h"
#include "cpu/kernels/column_sums.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/sums.h"

namespace warpnorm::cpu::WARPNORM_ISA {
namespace {

// Rows go a tile at a time, which stays in the L1 cache, and whose statistics share a vector.
template <typename Acc>
int64_t tile_rows(int64_t width, int64_t fewest) {
  constexpr int64_t kTileElements = 4096;
  return std::clamp(kTileElements / width / fewest * fewest, fewest, kLanes<Acc>);
}

// Rows that share each load and store of the parameter gradients' partial sums.
constexpr int kBackwardRows = 2;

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

// The scale, weight + weight_offset, and the bias. In the Usual call each that the norm can have is
// present and of the input's type, and there is no offset, so the loops need not ask.
template <typename T, bool Usual>
class Affine {
 public:
  using Acc = AccOf<T>;

  explicit Affine(const RowNorm& args, Array bias = {})
      : weight_(args.weight),
        bias_(bias),
        offset_(splat(weight_ ? Acc(args.weight_offset) : Acc(1))) {}

  Vec<Acc> scale(int64_t i, auto lanes) const {
    if constexpr (Usual) return weight_.load(i, lanes);
    return weight_ ? weight_.load(i, lanes) + offset_ : offset_;
  }
  Vec<Acc> bias(int64_t i, auto lanes) const {
    return Usual || bias_ ? bias_.load(i, lanes) : Vec<Acc>{};
  }

 private:
  std::conditional_t<Usual, Span<T>, typename Span<T>::Parameter> weight_, bias_;
  Vec<Acc> offset_;
};

// Calls f.operator()<T, Centered, Usual>(). `usual` is the kernel's own further condition.
template <typename F>
void visit_variant(const RowNorm& args, bool usual, const F& f) {
  usual = usual && args.weight.data && args.weight.dtype == args.types.narrowest &&
          args.weight_offset == 0;
  visit_storage(args.types, [&]<typename T>() {
    const auto with = [&]<bool Usual>() {
      args.centered ? f.template operator()<T, true, Usual>()
                    : f.template operator()<T, false, Usual>();
    };
    if constexpr (!kIsMixed<T>) {
      if (usual) return with.template operator()<true>();
    }
    with.template operator()<false>();
  });
}

template <typename T, bool Centered, bool Usual, bool Residual>
WARPNORM_KERNEL void forward(const RowForward& shared, int64_t begin, int64_t end) {
  using Acc = AccOf<T>;
  using V = Vec<Acc>;
  const RowForward args = shared;  // A local copy is known not to alias the output.
  const int64_t width = args.width, tile = tile_rows<Acc>(width, 1);
  const Acc share = 1 / static_cast<Acc>(width);
  const Affine<T, Usual> affine(args, args.bias);

  const auto normalised = [&](int64_t row) {
    return Residual ? Span<T>(args.summed, row * width) : row_of<T>(args.input, row);
  };

  const auto first_pass = [&](int64_t row) {
    const Span<T> input = row_of<T>(args.input, row), output(args.output, row * width);
    const Span<T> residual = row_of<T>(args.residual, row), summed = normalised(row);
    auto sums = sum_runs(0, width, 1, 0, share, [&](int64_t i, auto lanes) {
      output.prefetch(i);
      V x = input.load(i, lanes);
      if constexpr (Residual) x = summed.store(i, x + residual.load(i, lanes), lanes);
      return Terms<V>{x, x};
    });
    return Sums<V>{Centered ? sums.u : V{}, sums.uv};
  };

  const auto repeat_pass = [&](int64_t row, Acc pivot) {
    const Span<T> x = normalised(row);
    return sum_runs(0, width, 1, 0, share, [&](int64_t i, auto lanes) {
      const V d = x.load(i, lanes) - pivot;
      return Terms<V>{d, d};
    });
  };

  const auto write = [&](int64_t row, RowStats<Acc, Centered> stats) {
    const Span<T> x = normalised(row), output(args.output, row * width);
    const Span<T> next_input = row_of<T>(args.input, row + tile);
    const Span<T> next_residual = row_of<T>(args.residual, row + tile);
    transform<Acc>(
        0, width,
        [&](int64_t i, auto lanes) {
          next_input.prefetch(i);
          if constexpr (Residual) next_residual.prefetch(i);
          return stats.normalise(x.load(i, lanes));
        },
        [&](int64_t i, V xhat, auto lanes) {
          if (!Centered && args.round_before_scale) xhat = Span<T>::round_to_half(xhat);
          const V w = affine.scale(i, lanes);
          output.store(i, Centered ? fma(xhat, w, affine.bias(i, lanes)) : xhat * w, lanes);
        });
    if (args.stats) stats.store(args.stats, row);
  };

  for (int64_t first = begin; first < end; first += tile) {
    const int64_t rows = std::min(tile, end - first);
    const auto moments_from = [&](const auto& pass) {
      const auto means = total_each<Acc>(rows, pass);
      return Moments<V>::from_means(means.u, means.uv);
    };
    V pivot{};
    auto moments = moments_from([&](int64_t r) { return first_pass(first + r); });
    for (int pass = 1; Centered && pass < kMaxPasses && any(moments.cancelled()); ++pass) {
      // A row whose pivot stays gets the same sums again, whatever its neighbours need.
      pivot = moments.cancelled() ? pivot + moments.correction : pivot;
      moments = moments_from([&](int64_t r) { return repeat_pass(first + r, pivot[r]); });
    }
    const V rstd = inverse_sqrt(variance_plus_eps<Acc>(moments.variance, splat(Acc(args.eps))));
    for (int64_t r = 0; r < rows; ++r) write(first + r, {rstd[r], pivot[r], moments.correction[r]});
  }
}

template <typename T, bool Centered, bool Usual>
WARPNORM_KERNEL void backward(const RowBackward& shared, int64_t begin, int64_t end,
                              Span<AccOf<T>> weight_sums, Span<AccOf<T>> bias_sums) {
  using Acc = AccOf<T>;
  using V = Vec<Acc>;
  struct Row {
    Span<T> x, grad_output;
    RowStats<Acc, Centered> stats;
  };
  const RowBackward args = shared;
  const int64_t width = args.width, tile = tile_rows<Acc>(2 * width, kBackwardRows);
  const int64_t x_ahead = tile * args.input.strides[0];
  const int64_t grad_ahead = tile * args.grad_output.strides[0];
  const Acc share = 1 / static_cast<Acc>(width);
  const Affine<T, Usual> affine(args);

  const auto open = [&](int64_t row) {
    return Row{row_of<T>(args.input, row), row_of<T>(args.grad_output, row),
               RowStats<Acc, Centered>::load(args.stats, row)};
  };

  // The means of g and of g * xhat.
  const auto measure = [&](int64_t index) {
    const Row row = open(index);
    const Span<T> grad_input(args.grad_input, index * width);
    const auto sums = sum_runs(0, width, 1, 0, share, [&](int64_t i, auto lanes) {
      grad_input.prefetch(i);
      return Terms<V>{row.grad_output.load(i, lanes) * affine.scale(i, lanes),
                      row.stats.normalise(row.x.load(i, lanes))};
    });
    return Sums<V>{Centered ? sums.u : V{}, sums.uv};
  };

  const auto write = [&]<int Count>(int64_t first, const Sums<V>& tile_means, int64_t lane) {
    const Span<T> grad_input(args.grad_input, first * width),
        grad_cast(args.grad_cast, first * width);
    Row rows[Count];
    Span<T> grad_summed[Count];
    Sums<Acc> means[Count];
#pragma GCC unroll 8
    for (int r = 0; r < Count; ++r) {
      rows[r] = open(first + r);
      grad_summed[r] = row_of<T>(args.grad_summed, first + r);
      means[r] = {Centered ? tile_means.u[lane + r] : 0, tile_means.uv[lane + r]};
    }
    sweep<Acc>(width, [&](int64_t i, auto lanes) {
      const V w = affine.scale(i, lanes);
      Sums<V> column{};
#pragma GCC unroll 8
      for (int r = 0; r < Count; ++r) {
        const Row& row = rows[r];
        row.x.prefetch(i + x_ahead);
        row.grad_output.prefetch(i + grad_ahead);
        const V grad = row.grad_output.load(i, lanes),
                xhat = row.stats.normalise(row.x.load(i, lanes));
        column.add({grad, xhat});
        if (!Usual && !grad_input) continue;
        V dx = fma(xhat, splat(-means[r].uv), grad * w - means[r].u) * row.stats.rstd;
        if (args.grad_summed.data) dx += grad_summed[r].load(i, lanes);
        grad_input.store(r * width + i, dx, lanes);
        if (kIsMixed<T> && grad_cast) grad_cast.store(r * width + i, dx, lanes);
      }
      accumulate(weight_sums, i, column.uv, lanes);
      if constexpr (Centered) accumulate(bias_sums, i, column.u, lanes);
    });
  };

  for (int64_t first = begin; first < end; first += tile) {
    const int64_t rows = std::min(tile, end - first);
    const auto means = total_each<Acc>(rows, [&](int64_t r) { return measure(first + r); });
    int64_t r = 0;
    for (; r + kBackwardRows <= rows; r += kBackwardRows) {
      write.template operator()<kBackwardRows>(first + r, means, r);
    }
    for (; r < rows; ++r) write.template operator()<1>(first + r, means, r);
  }
}

template <typename T, bool Centered, bool Usual>
void backward(const RowBackward& args, Runtime& runtime) {
  const auto blocks = RowBlocks::for_sums(args.rows, args.width);
  const ColumnSums<T> grad_weight(args.grad_weight, blocks.count, args.width, runtime);
  const ColumnSums<T> grad_bias(args.grad_bias, blocks.count, args.width, runtime);
  parallel_for(runtime, blocks.count, blocks.size * args.width, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      const Span<AccOf<T>> weight_sums(grad_weight.start(block, 0, args.width));
      const Span<AccOf<T>> bias_sums(grad_bias.start(block, 0, args.width));
      backward<T, Centered, Usual>(args, blocks.begin(block), blocks.end(block), weight_sums,
                                   bias_sums);
    }
  });
  grad_weight.finish(runtime);
  grad_bias.finish(runtime);
}

}  // namespace

void row_forward(const RowForward& args, Runtime& runtime) {
  const bool usual = !args.centered || (args.bias.data && args.bias.dtype == args.weight.dtype);
  visit_variant(args, usual, [&]<typename T, bool Centered, bool Usual>() {
    const auto kernel =
        args.residual.data ? forward<T, Centered, Usual, true> : forward<T, Centered, Usual, false>;
    parallel_for(runtime, args.rows, args.width,
                 [&](int64_t begin, int64_t end) { kernel(args, begin, end); });
  });
}

void row_backward(const RowBackward& args, Runtime& runtime) {
  const bool usual = args.grad_input.data != nullptr;
  visit_variant(args, usual, [&]<typename T, bool Centered, bool Usual>() {
    backward<T, Centered, Usual>(args, runtime);
  });
}

}  // namespace warpnorm::cpu::WARPNORM_ISA
