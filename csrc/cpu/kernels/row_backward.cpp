// The gradients of norms over rows. One pass finds a row's two means, and a second, from cache,
// writes. A task is a block of one sample's rows, with its own sums for the gradients they share.
#include "cpu/kernels/column_sums.h"
#include "cpu/kernels/cpu_kernels.h"
#include "cpu/kernels/row_access.h"
#include "cpu/kernels/sums.h"

namespace warpnorm::cpu::WARPNORM_ISA {
namespace {

struct Block {
  int64_t sample, begin, end;  // Rows are counted within the sample.
  void* sums[kGradients];      // Null where none is wanted.
};

template <typename Variant>
WARPNORM_KERNEL void backward(const RowArguments& shared, const Block block) {
  using Step = typename Variant::Step;
  using Acc = typename Variant::Acc;
  using M = VectorMath<Acc>;
  using V = Vec<Acc>;
  constexpr bool kCentered = Variant::kCentered;
  // Rows that share each load and store of the sums.
  constexpr int kTogether = kTuned && Step::kSpecialised ? 2 : 1;
  const RowArguments args = shared;  // A local copy is known not to alias the output.
  const int64_t width = args.width, tile = tile_rows<Acc>(2 * width, kTogether);
  // Each pass prefetches for itself: along a wide row, or else in the task's next rows.
  const bool wide = width >= 2 * kReadAhead;
  const int64_t row_step = args.run == 1 ? args.samples : 1;
  const int64_t rows_ahead = wide ? 0 : ceil_div(kReadAhead, width) * row_step;
  const int64_t read_ahead = wide ? kReadAhead : 0;
  const int64_t write_ahead = wide ? kWriteAhead : kTogether * row_step * width;

  struct SavedRow {
    Row<Variant> spans;
    Statistics<V> stats;
  };
  const auto open = [&](int64_t index) {
    const int64_t row = args.row_of_sample(block.sample, index);
    const Acc* saved = static_cast<const Acc*>(args.stats) + row * row_stats_size(kCentered);
    return SavedRow{
        {args, row},
        {splat(saved[0]), kCentered ? splat(saved[1]) : V{}, kCentered ? splat(saved[2]) : V{}}};
  };
  // g and xhat.
  const auto terms_at = [&](const auto& here, const SavedRow& row) {
    const V xhat = normalise<M, kCentered>(Step::source(here), row.stats);
    return Terms<V>{Step::finish_backward(here, xhat, here.read(GradOutput{})), xhat};
  };

  const auto measure = [&](int64_t index) {
    const SavedRow row = open(index);
    const auto means =
        sum_runs(0, width, 1, 0, args.inverse_width.as<Acc>(), [&](int64_t i, auto lanes) {
          row.spans.template prefetch<typename Step::Saved>(args, rows_ahead, i + read_ahead);
          row.spans.template prefetch<List<GradOutput>>(args, rows_ahead, i + read_ahead);
          return terms_at(at(args, row.spans, i, lanes), row);
        });
    return Totals<V>{kCentered ? means.terms : V{},
                     unless_floored<Acc>(means.products, row.stats.rstd, args)};
  };

  // Takes rows first + R..., whose means are in those lanes from `lane` on.
  const auto write = [&]<int... R>(int64_t first, const Totals<V>& tile_means, int64_t lane) {
    const SavedRow rows[] = {open(first + R)...};
    const Totals<V> means[] = {
        {splat(tile_means.terms[lane + R]), splat(tile_means.products[lane + R])}...};
    sweep<Acc>(width, [&](int64_t i, auto lanes) {
      V sums[kGradients] = {};
      const auto here = [&](int r) { return at(args, rows[r].spans, i, lanes, &sums[0]); };
      (rows[R].spans.writes[kInput].prefetch(i + write_ahead), ...);
      const Terms<V> terms[] = {terms_at(here(R), rows[R])...};
      const V grads[] = {project<M, kCentered>(terms[R].term, terms[R].factor, means[R])...};
      (Step::source_backward(here(R), grads[R] * rows[R].stats.rstd), ...);
      Step::Operands::for_each([&]<typename Operand>(Operand) {
        if constexpr (Operand::extent == Extent::Column || Operand::extent == Extent::Sample) {
          const Span<Acc> partial(static_cast<Acc*>(block.sums[Operand::slot]));
          accumulate(partial, i, sums[Operand::slot], lanes);
        }
      });
    });
  };

  for (int64_t first = block.begin; first < block.end; first += tile) {
    const int64_t rows = std::min(tile, block.end - first);
    const auto means = total_each<Acc>(rows, [&](int64_t r) { return measure(first + r); });
    int64_t r = 0;
    if constexpr (kTogether == 2) {
      for (; r + 2 <= rows; r += 2) write.template operator()<0, 1>(first + r, means, r);
    }
    for (; r < rows; ++r) write.template operator()<0>(first + r, means, r);
  }
}

using Kernel = void (*)(const RowArguments&, Block);

template <typename T>
void run_blocks(Kernel kernel, const RowArguments& args, Runtime& runtime) {
  const auto blocks = RowBlocks::for_sums(args.rows / args.samples, args.width);
  const int64_t tasks = args.samples * blocks.count;
  ColumnSums<T> sums[kGradients];
  for (int slot = 0; slot < kGradients; ++slot) {
    const Array& gradient = args.writes[slot];
    if (!args.sums_gradient(gradient.extent)) continue;
    const int64_t totals = gradient.extent == Extent::Sample ? args.samples : 1;
    sums[slot] = ColumnSums<T>(gradient, tasks, args.width, runtime, totals);
  }
  parallel_for(runtime, tasks, blocks.size * args.width, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t index = task % blocks.count;
      Block block{task / blocks.count, blocks.begin(index), blocks.end(index), {}};
      for (int slot = 0; slot < kGradients; ++slot) {
        block.sums[slot] = sums[slot].start(task, 0, args.width);
      }
      kernel(args, block);
    }
  });
  for (const auto& each : sums) each.finish(runtime);
}

}  // namespace

void row_backward(const RowArguments& args, Runtime& runtime) {
  const bool direct_columns = has_direct_columns(args) && args.writes[kInput].data;
  visit_variant(args, direct_columns, [&]<typename Variant>(Variant) {
    if constexpr (!Variant::Step::kQuantizes) {
      run_blocks<typename Variant::Storage>(backward<Variant>, args, runtime);
    }
  });
}

}  // namespace warpnorm::cpu::WARPNORM_ISA
