// Norms over rows. A row is read from memory once, to be summed, and once more from cache.
#include "cpu/kernels/cpu_kernels.h"
#include "cpu/kernels/row_access.h"
#include "cpu/kernels/streaming.h"
#include "cpu/kernels/sums.h"

namespace warpnorm::cpu::WARPNORM_ISA {
namespace {

// Rows from a cache are prefetched just ahead of each pass. For others it matters more to keep the
// memory busy throughout: the first pass prefetches the output, and the second the next tile.
bool is_likely_cached(const RowArguments& args) {
  constexpr int64_t kMostBytes = 8 << 20;
  const Rows& input = args.reads[kInput];
  return input.sizes[0] == 0 && input.strides[0] == args.width &&
         args.rows * args.width * size_of(input.dtype) <= kMostBytes;
}

// Finds the largest magnitude that output(i, lanes) gives, and writes the row as bytes.
template <typename Step>
void write_quantized(const RowArguments& args, int64_t row, const auto& output) {
  using M = VectorMath<float>;
  using Bytes = Vec<uint8_t, kLanes<float>>;
  const Array& target = args.writes[kOutput];
  Words peaks{};  // As integers, among which a NaN is the largest.
  sweep<float>(args.width, [&](int64_t i, auto lanes) {
    const Words size = M::as_words(covered(M::abs(output(i, lanes)), lanes));
    peaks = size > peaks ? size : peaks;
  });
  uint32_t peak = 0;
  for (int lane = 0; lane < kLanes<float>; ++lane) peak = std::max<uint32_t>(peak, peaks[lane]);
  const Floats scale = Step::template scale_of<M>(splat(bit_cast<float>(peak)), target.dtype);
  static_cast<float*>(args.stats)[row] = scale[0];

  auto* const to = static_cast<uint8_t*>(target.data) + row * args.width;
  sweep<float>(args.width, [&](int64_t i, auto lanes) {
    const Words codes = Step::template encode<M>(output(i, lanes) / scale, target.dtype);
    const auto bytes = __builtin_convertvector(truncate(codes), Bytes);
    std::memcpy(to + i, &bytes, count_of<float>(lanes));
  });
}

template <typename Variant>
WARPNORM_KERNEL void forward(const RowArguments& shared, int64_t begin, int64_t end) {
  using T = typename Variant::Storage;
  using Step = typename Variant::Step;
  using Acc = typename Variant::Acc;
  using M = VectorMath<Acc>;
  using V = Vec<Acc>;
  constexpr bool kCentered = Variant::kCentered;
  const RowArguments args = shared;  // A local copy is known not to alias the output.
  const int64_t width = args.width, tile = tile_rows<Acc>(width, 1);
  const bool sums = Step::kSums && args.writes[kSummed].data;
  const bool streamed =
      kCanStream<T> && should_stream(args.writes[kOutput], width, (end - begin) * width);
  const bool cached = !Step::kQuantizes && !streamed && is_likely_cached(args);
  const int64_t read_ahead = cached ? kReadAhead : 0, write_ahead = cached ? kWriteAhead : 0;

  const auto means_of = [&](const auto& deviation) {
    const auto means =
        sum_runs(0, width, 1, 0, args.inverse_width.as<Acc>(), [&](int64_t i, auto lanes) {
          const V d = deviation(i, lanes);
          return Terms<V>{d, d};
        });
    return Totals<V>{kCentered ? means.terms : V{}, means.products};
  };

  const auto first_pass = [&](int64_t index) {
    const Row<Variant> row(args, index);
    // An output that is streamed or quantised is not fetched. Asking for the input costs nothing.
    const Span<T> wanted =
        cached || streamed || Step::kQuantizes ? row.reads[kInput] : row.writes[kOutput];
    if constexpr (Step::kSums) {
      if (sums) {
        return means_of([&](int64_t i, auto lanes) {
          wanted.prefetch(i + read_ahead);
          return row.writes[kSummed].store(i, Step::sum(at(args, row, i, lanes)), lanes);
        });
      }
    }
    return means_of([&](int64_t i, auto lanes) {
      wanted.prefetch(i + read_ahead);
      return Step::source(at(args, row, i, lanes));
    });
  };

  const auto repeat_pass = [&](int64_t index, Acc pivot) {
    const Row<Variant> row(args, index, sums);
    return means_of(
        [&](int64_t i, auto lanes) { return Step::source(at(args, row, i, lanes)) - pivot; });
  };

  const auto write = [&](int64_t index, const Statistics<Acc>& own) {
    const Row<Variant> row(args, index, sums);
    Row<Variant> next(args, index + tile);
    if (cached) next.reads[kInput] = row.writes[kOutput];
    const Statistics<V> stats{splat(own.rstd), splat(own.pivot), splat(own.correction)};
    const auto xhat = [&](int64_t i, auto lanes) {
      next.template prefetch<typename Step::Operands>(args, 0, i + write_ahead);
      return normalise<M, kCentered>(Step::source(at(args, row, i, lanes)), stats);
    };
    const auto finish = [&](int64_t i, V x, auto lanes) {
      return Step::finish(at(args, row, i, lanes), x);
    };
    if constexpr (!Step::kQuantizes) {
      transform_or_stream<T, Step::kSpecialised ? 4 : 1>(
          streamed, width, xhat, [&](int64_t i, V x, auto lanes) {
            row.writes[kOutput].store(i, finish(i, x, lanes), lanes);
          });
      constexpr int kSize = row_stats_size(kCentered);
      Acc* const saved = static_cast<Acc*>(args.stats);
      if (saved) std::memcpy(saved + index * kSize, &own, kSize * sizeof(Acc));
    } else if constexpr (std::is_same_v<Acc, float>) {
      write_quantized<Step>(
          args, index, [&](int64_t i, auto lanes) { return finish(i, xhat(i, lanes), lanes); });
    }
  };

  for (int64_t first = begin; first < end; first += tile) {
    const int64_t rows = std::min(tile, end - first);
    const auto moments_from = [&](const auto& pass) {
      const auto means = total_each<Acc>(rows, pass);
      return Moments<V>::from_means(means.terms, means.products);
    };
    V pivot{};
    auto moments = moments_from([&](int64_t r) { return first_pass(first + r); });
    for (int pass = 1; kCentered && pass < kMaxPasses && any(moments.cancelled()); ++pass) {
      // A row whose pivot stays gets the same sums again, whatever its neighbours need.
      pivot = moments.cancelled() ? pivot + moments.correction : pivot;
      moments = moments_from([&](int64_t r) { return repeat_pass(first + r, pivot[r]); });
    }
    const V rstd = inverse_sqrt(denominator<Acc>(moments.variance, args));
    for (int64_t r = 0; r < rows; ++r) write(first + r, {rstd[r], pivot[r], moments.correction[r]});
  }
  if (streamed) finish_streaming();
}

}  // namespace

void row_forward(const RowArguments& args, Runtime& runtime) {
  void (*kernel)(const RowArguments&, int64_t, int64_t) = nullptr;
  visit_variant(args, has_direct_columns(args),
                [&]<typename Variant>(Variant) { kernel = forward<Variant>; });
  parallel_for(runtime, args.rows, args.width,
               [&](int64_t begin, int64_t end) { kernel(args, begin, end); });
}

}  // namespace warpnorm::cpu::WARPNORM_ISA
