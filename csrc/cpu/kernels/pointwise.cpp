// Activations, gated or not. A task is a block of rows by a chunk of columns.
#include "core/steps.h"
#include "cpu/kernels/column_sums.h"
#include "cpu/kernels/cpu_kernels.h"
#include "cpu/kernels/pairs.h"
#include "cpu/kernels/streaming.h"

namespace warpnorm::cpu::WARPNORM_ISA {
namespace {

// Short enough to share one long row evenly among threads, long enough to hide a task's set-up.
constexpr int64_t kChunk = 4096;
// How many elements ahead to prefetch. The processor's own prefetcher stops at each 4 KB page.
constexpr int64_t kAhead = 512;

struct Segment {
  int64_t row, column, length;
};

template <typename T>
using Couple = PointwiseGradients<Vec<AccOf<T>>>;

// Whether a variant is worth build time. With only a Column for a partner, the output has the
// input's type, so in a tuned build just a raw call of backward can mix types.
template <typename T, typename Step>
constexpr bool kCommon =
    Step::kSpecialised && !(kIsMixed<T> && Step::Partner::extent == Extent::Column);

template <typename Formula, typename... Others>
constexpr bool kIsAnyOf = (std::is_same_v<Formula, Others> || ...);

// How many results to compute together. An exponential makes a long chain of dependent operations,
// and converting from a half type and back makes it longer.
template <typename T, typename Step, typename Formula>
constexpr int together(int results_each) {
  using namespace formula;
  if (!kCommon<T, Step>) return 1;
  if (kIsAnyOf<Formula, Relu, Relu2, Relu6, Hardswish>) return 2;
  return (kIsHalf<T> ? 8 : 4) / results_each;
}

// A segment of the input and of its partner, or of their gradients.
template <typename T, typename Step>
class Spans {
  using Partner = typename Step::Partner;
  static constexpr bool kColumn = Partner::extent == Extent::Column;

 public:
  Spans(const PointwiseArguments& args, const Rows* operands, Segment at)
      : paired_(!Step::kSpecialised && args.paired),
        input_(row_of<T>(operands[kInput], at.row, paired_ ? 2 * at.column : at.column)),
        partner_(operands[kPartner], operands[kPartner].offset(at.row) + at.column) {}

  // Calls f(load), with the test for an absent partner out of a common variant's loop.
  void reading(const auto& f) const {
    const auto alone = [&](int64_t i, auto lanes) {
      input_.prefetch(i + kAhead);
      return Couple<T>{input_.load(i, lanes), Math<AccOf<T>>::splat(Partner::absent)};
    };
    if constexpr (kColumn && kCommon<T, Step>) {
      if (!partner_) return f(alone);
    }
    f([&](int64_t i, auto lanes) {
      if (kColumn && !kCommon<T, Step> && !partner_) return alone(i, lanes);
      prefetch(i);
      if (!paired_) return Couple<T>{input_.load(i, lanes), partner_.load(i, lanes)};
      const auto [first, second] = load_pairs(input_, i, lanes);
      return Couple<T>{first, second};
    });
  }

  // A Column's gradient is left to be summed.
  void store(int64_t i, const Couple<T>& values, auto lanes) const {
    prefetch(i);
    if (paired_) return store_pairs(input_, i, values.input, values.partner, lanes);
    input_.store(i, values.input, lanes);
    if (!kColumn) partner_.store(i, values.partner, lanes);
  }

 private:
  WARPNORM_INLINE void prefetch(int64_t i) const {
    if (paired_) return;
    input_.prefetch(i + kAhead);
    if constexpr (!kColumn) partner_.prefetch(i + kAhead);
  }

  bool paired_;
  Span<T> input_;
  std::conditional_t<kColumn, typename Span<T>::Parameter, Span<T>> partner_;
};

template <typename T, typename Step, typename Formula>
WARPNORM_KERNEL void forward(const PointwiseArguments& args, Segment at, bool streamed) {
  const Span<T> output = row_of<T>(args.writes[kOutput], at.row, at.column);
  Spans<T, Step>(args, args.reads, at).reading([&](const auto& load) {
    transform_or_stream<T, together<T, Step, Formula>(1)>(
        streamed, at.length,
        [&](int64_t i, auto lanes) {
          const auto [input, partner] = load(i, lanes);
          return Step::template forward<VectorMath<AccOf<T>>>(args, Formula{}, input, partner);
        },
        [&](int64_t i, auto y, auto lanes) {
          if (!std::is_same_v<decltype(lanes), Streamed>) output.prefetch(i + kAhead);
          output.store(i, y, lanes);
        });
  });
}

template <typename T, typename Step, typename Formula>
WARPNORM_KERNEL void backward(const PointwiseArguments& args, Segment at, Span<AccOf<T>> sums) {
  constexpr bool kShared = Step::Partner::extent == Extent::Column;
  const Span<T> grad_output = row_of<T>(args.reads[kGradOutput], at.row, at.column);
  const Spans<T, Step> gradients(args, args.writes, at);
  Spans<T, Step>(args, args.reads, at).reading([&](const auto& load) {
    transform<AccOf<T>, together<T, Step, Formula>(kShared ? 1 : 2)>(
        0, at.length,
        [&](int64_t i, auto lanes) {
          const auto [input, partner] = load(i, lanes);
          grad_output.prefetch(i + kAhead);
          return Step::template backward<VectorMath<AccOf<T>>>(args, Formula{}, input, partner,
                                                               grad_output.load(i, lanes));
        },
        [&](int64_t i, const Couple<T>& values, auto lanes) {
          gradients.store(i, values, lanes);
          if (kShared) accumulate(sums, i, values.partner, lanes);
        });
  });
}

// Calls f.operator()<T, Step, Formula>() for a call.
template <typename F>
void visit_variant(const PointwiseArguments& args, const F& f) {
  visit_step<Family::Pointwise>(args.step, [&]<typename Step>(Step) {
    visit_storage<Step::kSpecialised>(args.types, [&]<typename T>() {
      PointwiseActivations::visit(args.activation, [&]<typename Formula>(Formula) {
        f.template operator()<T, Step, Formula>();
      });
    });
  });
}

// Calls f(block, column, length, streamed) for every chunk of every block of rows. Only an `output`
// that is given may be streamed.
template <typename F>
void for_each_chunk(Runtime& runtime, int64_t blocks, int64_t block_rows, int64_t width,
                    const Rows* output, const F& f) {
  const int64_t chunks = ceil_div(width, kChunk), elements = block_rows * (width / chunks);
  parallel_for(runtime, blocks * chunks, elements, [&](int64_t begin, int64_t end) {
    const bool streamed = output && should_stream(*output, width, (end - begin) * elements);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t column = task % chunks * kChunk;
      f(task / chunks, column, std::min(kChunk, width - column), streamed);
    }
    if (streamed) finish_streaming();
  });
}

template <typename T>
void run_backward(void (*kernel)(const PointwiseArguments&, Segment, Span<AccOf<T>>),
                  const PointwiseArguments& args, Runtime& runtime) {
  const Array& partner = args.writes[kPartner];
  const Array summed = partner.extent == Extent::Column ? partner : Array{};
  const RowBlocks blocks =
      summed.data ? RowBlocks::for_sums(args.rows, args.width) : RowBlocks(args.rows, 1);
  const ColumnSums<T> totals(summed, blocks.count, args.width, runtime);
  for_each_chunk(runtime, blocks.count, blocks.size, args.width, nullptr,
                 [&](int64_t block, int64_t column, int64_t length, bool /*streamed*/) {
                   const Span<AccOf<T>> sums(totals.start(block, column, length));
                   for (int64_t row = blocks.begin(block); row < blocks.end(block); ++row) {
                     kernel(args, {row, column, length}, sums);
                   }
                 });
  totals.finish(runtime);
}

}  // namespace

void pointwise_forward(const PointwiseArguments& args, Runtime& runtime) {
  void (*kernel)(const PointwiseArguments&, Segment, bool) = nullptr;
  visit_variant(args, [&]<typename T, typename Step, typename Formula>() {
    kernel = forward<T, Step, Formula>;
  });
  // An output that takes the input's place is in the cache already.
  const Rows& output = args.writes[kOutput];
  const bool in_place = output.data == args.reads[kInput].data;
  for_each_chunk(runtime, args.rows, 1, args.width, in_place ? nullptr : &output,
                 [&](int64_t row, int64_t column, int64_t length, bool streamed) {
                   kernel(args, {row, column, length}, streamed);
                 });
}

void pointwise_backward(const PointwiseArguments& args, Runtime& runtime) {
  visit_variant(args, [&]<typename T, typename Step, typename Formula>() {
    run_backward<T>(backward<T, Step, Formula>, args, runtime);
  });
}

}  // namespace warpnorm::cpu::WARPNORM_ISA
