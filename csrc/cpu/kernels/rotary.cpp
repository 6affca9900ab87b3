// Rotary embedding, alone or after an RMSNorm. Rows are taken in the order of the output's memory.
// A norm goes a tile of rows at a time: one pass sums them, and a second, from cache, writes.
#include "cpu/kernels/column_sums.h"
#include "cpu/kernels/cpu_kernels.h"
#include "cpu/kernels/row_access.h"
#include "cpu/kernels/streaming.h"
#include "cpu/kernels/sums.h"

namespace warpnorm::cpu::WARPNORM_ISA {
namespace {

// Walks from row to row. Heads are so short that the divisions of Rows::offset would dominate.
class Cursor {
 public:
  Cursor(const RotaryArguments& args, int64_t row)
      : inner_size_(args.reads[kInput].sizes[0]),
        middle_size_(args.reads[kInput].sizes[1]),
        inner_(row % inner_size_),
        middle_(row / inner_size_ % middle_size_),
        outer_(row / inner_size_ / middle_size_) {}

  template <typename T>
  Span<T> in(const Rows& rows) const {
    return Span<T>(rows,
                   inner_ * rows.strides[0] + middle_ * rows.strides[1] + outer_ * rows.strides[2]);
  }

  void advance() {
    if (++inner_ < inner_size_) return;
    inner_ = 0;
    if (++middle_ < middle_size_) return;
    middle_ = 0;
    ++outer_;
  }

 private:
  int64_t inner_size_, middle_size_, inner_, middle_, outer_;
};

// ---- Turning one row ----

// A vector from each half of the columns that turn, and the policy for it.
template <typename V>
struct Halves {
  V first, second;

  Halves operator*(const Halves& other) const {
    return {first * other.first, second * other.second};
  }
  Halves operator-() const { return {-first, -second}; }
  static Halves fma(const Halves& a, const Halves& b, const Halves& c) {
    return {WARPNORM_ISA::fma(a.first, b.first, c.first),
            WARPNORM_ISA::fma(a.second, b.second, c.second)};
  }
};

template <typename V, int... Index>
V turn_neighbours(V x, std::integer_sequence<int, Index...> /*lanes*/) {
  constexpr V kSigns = {(Index % 2 == 0 ? -1 : 1)...};
#ifdef __clang__
  return __builtin_shufflevector(x, x, (Index ^ 1)...) * kSigns;
#else
  return __builtin_shuffle(x, decltype(x < x){(Index ^ 1)...}) * kSigns;
#endif
}

// As sweep(), over [begin, end), but a tail is a whole vector that overlaps the one before it.
template <typename Acc>
void cover(int64_t begin, int64_t end, const auto& f) {
  const int64_t last = end - kLanes<Acc>;
  if (last >= begin) {
    for (int64_t i = begin; i < end; i += kLanes<Acc>) f(std::min(i, last), Full{});
  } else if (begin < end) {
    f(begin, Part{end - begin});
  }
}

// Turns the values that get(i, lanes) gives, and hands them to put(i, values, lanes), some twice.
template <typename T, bool Transposed>
void turn_row(const RotaryArguments& args, const Cursor& row, const auto& get, const auto& put) {
  using Acc = AccOf<T>;
  using V = Vec<Acc>;
  const Span<T> cos = row.in<T>(args.reads[Cos::slot]), sin = row.in<T>(args.reads[Sin::slot]);
  const auto formula = []<typename M>(M, const auto&... operands) {
    return Transposed ? Rotary::transposed<M>(operands...) : Rotary::forward<M>(operands...);
  };
  if (args.interleaved) {
    const auto turn = [](V x) {
      return turn_neighbours(x, std::make_integer_sequence<int, kLanes<Acc>>{});
    };
    cover<Acc>(0, args.angles, [&](int64_t i, auto lanes) {
      const V x = get(i, lanes);
      put(i, formula(Math<Acc>{}, x, cos.load(i, lanes), sin.load(i, lanes), turn), lanes);
    });
  } else {
    const auto turn = [](const Halves<V>& x) { return Halves<V>{-x.second, x.first}; };
    const int64_t half = args.angles / 2;
    cover<Acc>(0, half, [&](int64_t i, auto lanes) {
      const auto both = [&](const Span<T>& table) {
        return Halves<V>{table.load(i, lanes), table.load(i + half, lanes)};
      };
      const Halves<V> x{get(i, lanes), get(i + half, lanes)};
      const Halves<V> y = formula(Halves<V>{}, x, both(cos), both(sin), turn);
      put(i, y.first, lanes);
      put(i + half, y.second, lanes);
    });
  }
  cover<Acc>(args.angles, args.width, [&](int64_t i, auto lanes) { put(i, get(i, lanes), lanes); });
}

// Whether a task streams its output. Each half must be whole cache lines.
template <typename T>
bool streams(const RotaryArguments& args, int64_t rows) {
  const auto fits = [&](int64_t columns) {
    return should_stream(args.writes[kOutput], columns, rows * args.width);
  };
  return kCanStream<T> && fits(args.width) && fits(args.angles / 2);
}

template <typename T>
auto writer(Span<T> output, bool streamed) {
  return [=]<typename Lanes>(int64_t i, Vec<AccOf<T>> values, Lanes lanes) {
    if constexpr (kCanStream<T> && std::is_same_v<Lanes, Full>) {
      if (streamed) return output.store(i, values, Streamed{});
    }
    return output.store(i, values, lanes);
  };
}

template <typename T, bool Transposed>
WARPNORM_KERNEL void forward(const RotaryArguments& shared, int64_t begin, int64_t end) {
  const RotaryArguments args = shared;  // A local copy is known not to alias the output.
  const bool streamed = streams<T>(args, end - begin);
  Cursor row(args, begin);
  for (int64_t index = begin; index < end; ++index, row.advance()) {
    const Span<T> input = row.in<T>(args.reads[kInput]);
    turn_row<T, Transposed>(
        args, row, [&](int64_t i, auto lanes) { return input.load(i, lanes); },
        writer(row.in<T>(args.writes[kOutput]), streamed));
  }
  if (streamed) finish_streaming();
}

// ---- With a norm ----

// The `at` of core/step.h, for one vector of the weight.
template <typename T, typename Lanes>
struct WeightAt {
  using Acc = AccOf<T>;
  using Math = VectorMath<Acc>;
  using V = Vec<Acc>;
  static constexpr bool kCentered = false;

  const Arguments& args;
  Span<T> weight;
  int64_t i;
  Lanes lanes;
  Acc* sums;  // Of its gradient. Null where none is reported.

  V read(HeadWeight /*operand*/) const {
    if (!args.reads[HeadWeight::slot].data) return Math::splat(HeadWeight::absent);
    return HeadWeight::adjust<Math>(weight.load(i, lanes), args);
  }
  void gradient(HeadWeight /*operand*/, V grad, V xhat) const {
    accumulate(Span<Acc>(sums), i, grad * xhat, lanes);
  }
  V round_to_half(V x) const { return Span<T>::round_to_half(x); }
};

template <typename T, typename Lanes>
WeightAt<T, Lanes> weight_at(const Arguments& args, Span<T> weight, int64_t i, Lanes lanes,
                             AccOf<T>* sums = nullptr) {
  return {args, weight, i, lanes, sums};
}

// A vector whose lanes add up to the row's mean of the products of the Terms that f gives.
template <typename Acc>
Vec<Acc> mean_product(const RotaryArguments& args, const auto& f) {
  return sum_runs(0, args.width, 1, 0, args.inverse_width.as<Acc>(), f).products;
}

template <typename Acc>
Vec<Acc> rstd_of(Vec<Acc> mean_square, const Arguments& args) {
  return inverse_sqrt(denominator<Acc>(nan_if_infinite(mean_square), args));
}

template <typename T>
WARPNORM_KERNEL void norm_forward(const RotaryArguments& shared, int64_t begin, int64_t end) {
  using Acc = AccOf<T>;
  using V = Vec<Acc>;
  const RotaryArguments args = shared;
  const int64_t tile = tile_rows<Acc>(args.width, 1), ahead = tile * args.reads[kInput].strides[0];
  const bool streamed = streams<T>(args, end - begin);
  Cursor summed(args, begin), row = summed;
  for (int64_t first = begin; first < end; first += tile) {
    const int64_t rows = std::min(tile, end - first);
    const Totals<V> means = total_each<Acc>(rows, [&](int64_t /*r*/) {
      const Span<T> input = summed.in<T>(args.reads[kInput]);
      summed.advance();
      return Totals<V>{{}, mean_product<Acc>(args, [&](int64_t i, auto lanes) {
                         const V x = input.load(i, lanes);
                         return Terms<V>{x, x};
                       })};
    });
    const V rstd = rstd_of<Acc>(means.products, args);
    for (int64_t r = 0; r < rows; ++r, row.advance()) {
      const Span<T> input = row.in<T>(args.reads[kInput]);
      const Span<T> weight = row.in<T>(args.reads[HeadWeight::slot]);
      const Statistics<V> stats{splat(rstd[r])};
      const auto normed = [&](int64_t i, auto lanes) {
        input.prefetch(i + ahead);
        const V xhat = normalise<Math<Acc>, false>(input.load(i, lanes), stats);
        return RotaryNorm::finish(weight_at(args, weight, i, lanes), xhat);
      };
      turn_row<T, false>(args, row, normed, writer(row.in<T>(args.writes[kOutput]), streamed));
    }
  }
  if (streamed) finish_streaming();
}

template <typename Acc>
struct Block {
  int64_t begin, end;
  int64_t tile;  // Rows that `grads` has room for.
  Acc* grads;    // The output's gradient, turned back.
  Acc* sums;     // Of the weight's gradient. Null if it is not wanted.
};

template <typename T>
WARPNORM_KERNEL void norm_backward(const RotaryArguments& shared, const Block<AccOf<T>> block) {
  using Acc = AccOf<T>;
  using V = Vec<Acc>;
  const RotaryArguments args = shared;
  const auto grads_of = [&](int64_t r) { return Span<Acc>(block.grads + r * args.width); };
  const auto prefetch = [&](const Span<T>& span, int slot, int64_t i) {
    span.prefetch(i + block.tile * args.reads[slot].strides[0]);
  };
  Cursor turned(args, block.begin), summed = turned, row = turned;
  for (int64_t first = block.begin; first < block.end; first += block.tile) {
    const int64_t rows = std::min(block.tile, block.end - first);
    for (int64_t r = 0; r < rows; ++r, turned.advance()) {
      const Span<T> grad = turned.in<T>(args.reads[kGradOutput]);
      turn_row<T, true>(
          args, turned, [&](int64_t i, auto lanes) { return grad.load(i, lanes); },
          writer(grads_of(r), false));
    }
    // mean(x * x) and mean(g * x), where g is the gradient of xhat.
    const auto [squares, products] = total_each<Acc>(rows, [&](int64_t r) {
      const Span<T> input = summed.in<T>(args.reads[kInput]);
      const Span<T> weight = summed.in<T>(args.reads[HeadWeight::slot]);
      summed.advance();
      const auto square = [&](int64_t i, auto lanes) {
        const V x = input.load(i, lanes);
        return Terms<V>{x, x};
      };
      const auto product = [&](int64_t i, auto lanes) {
        const V x = input.load(i, lanes), grad = grads_of(r).load(i, lanes);
        return Terms<V>{RotaryNorm::finish_backward(weight_at(args, weight, i, lanes), x, grad), x};
      };
      return Totals<V>{mean_product<Acc>(args, square), mean_product<Acc>(args, product)};
    });
    const V rstd = rstd_of<Acc>(squares, args), projection = products * rstd;
    for (int64_t r = 0; r < rows; ++r, row.advance()) {
      const Span<T> input = row.in<T>(args.reads[kInput]);
      const Span<T> grad = row.in<T>(args.reads[kGradOutput]);
      const Span<T> weight = row.in<T>(args.reads[HeadWeight::slot]);
      const Span<T> grad_input = row.in<T>(args.writes[kInput]);
      const Statistics<V> stats{splat(rstd[r])};
      const Totals<V> means{{}, splat(projection[r])};
      sweep<Acc>(args.width, [&](int64_t i, auto lanes) {
        prefetch(input, kInput, i);
        prefetch(grad, kGradOutput, i);
        const V xhat = normalise<Math<Acc>, false>(input.load(i, lanes), stats);
        const V g = RotaryNorm::finish_backward(weight_at(args, weight, i, lanes, block.sums), xhat,
                                                grads_of(r).load(i, lanes));
        if (!grad_input) return;
        grad_input.store(i, project<Math<Acc>, false>(g, xhat, means) * stats.rstd, lanes);
      });
    }
  }
}

}  // namespace

void rotary_forward(const RotaryArguments& args, Runtime& runtime) {
  void (*kernel)(const RotaryArguments&, int64_t, int64_t) = nullptr;
  visit_step<Family::Rotary>(args.step, [&]<typename Step>(Step) {
    visit_storage<false>(args.types, [&]<typename T>() {
      if constexpr (std::is_same_v<Step, RotaryNorm>) {
        kernel = norm_forward<T>;
      } else {
        kernel = args.options[kTransposed].nonzero ? forward<T, true> : forward<T, false>;
      }
    });
  });
  parallel_for(runtime, args.rows, args.width,
               [&](int64_t begin, int64_t end) { kernel(args, begin, end); });
}

// A task is a block of one head's rows, with its own sums for the weight's gradient.
void rotary_backward(const RotaryArguments& args, Runtime& runtime) {
  visit_storage<false>(args.types, [&]<typename T>() {
    using Acc = AccOf<T>;
    const auto blocks = RowBlocks::for_sums(args.rows / args.heads, args.width);
    const int64_t tasks = args.heads * blocks.count;
    const int64_t tile = std::min(tile_rows<Acc>(3 * args.width, 1), blocks.size);
    auto* const grads = static_cast<Acc*>(runtime.scratch(tasks * tile * args.width * sizeof(Acc)));
    const ColumnSums<T> sums(args.writes[HeadWeight::slot], tasks, args.width, runtime, args.heads);
    parallel_for(runtime, tasks, blocks.size * args.width, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t first = task / blocks.count * blocks.rows, index = task % blocks.count;
        // A thread's tasks all use the room of its first, which stays in the cache.
        norm_backward<T>(args,
                         {first + blocks.begin(index), first + blocks.end(index), tile,
                          grads + begin * tile * args.width, sums.start(task, 0, args.width)});
      }
    });
    sums.finish(runtime);
  });
}

}  // namespace warpnorm::cpu::WARPNORM_ISA
