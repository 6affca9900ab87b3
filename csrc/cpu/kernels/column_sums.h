// Parameter gradients: sums over all rows that come out the same on any number of threads.
#pragma once

#include "core/statistics.h"
#include "cpu/kernels/loops.h"

namespace warpnorm::cpu::WARPNORM_ISA {

// Splits rows into blocks that depend on the shape alone. Each is one thread's task.
struct RowBlocks {
  int64_t rows, size, count;

  RowBlocks(int64_t rows, int64_t size) : rows(rows), size(size), count(ceil_div(rows, size)) {}

  // About sqrt(rows) blocks, a power of two, keep threads even and the partial sums small.
  static RowBlocks for_sums(int64_t rows, int64_t width) {
    constexpr int64_t kMostRows = 256;  // Bounds the rounding error of a block's sum.
    int64_t blocks = 1;
    while (4 * blocks * blocks <= rows && blocks * kThreadGrain < rows * width) blocks *= 2;
    return {rows, std::min(ceil_div(rows, blocks), kMostRows)};
  }

  int64_t begin(int64_t block) const { return block * size; }
  int64_t end(int64_t block) const { return std::min(rows, (block + 1) * size); }
};

// One partial sum per block and column, added up in order into `result`, which may be absent. It
// has `totals` rows, each of an equal share of the blocks.
template <typename T>
class ColumnSums {
 public:
  using Acc = AccOf<T>;

  ColumnSums() = default;
  ColumnSums(Array result, int64_t blocks, int64_t width, Runtime& runtime, int64_t totals = 1)
      : result_(result),
        totals_(totals),
        blocks_(blocks / totals),
        width_(width),
        stride_(ceil_div(width, kLanes<Acc>) * kLanes<Acc>),
        partials_(result.data ? static_cast<Acc*>(runtime.scratch(blocks * stride_ * sizeof(Acc)))
                              : nullptr) {}

  // Zeroes and returns a block's sums for some columns, or null if no result is wanted.
  Acc* start(int64_t block, int64_t column, int64_t columns) const {
    if (!partials_) return nullptr;
    Acc* sums = partials_ + block * stride_ + column;
    std::memset(sums, 0, columns * sizeof(Acc));
    return sums;
  }

  Acc* block(int64_t block) const { return partials_ ? partials_ + block * stride_ : nullptr; }

  void finish(Runtime& runtime) const {
    if (!partials_) return;
    const int64_t chunks = ceil_div(width_, kChunk);
    parallel_for(runtime, totals_ * chunks, kChunk * blocks_, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        add_blocks(task / chunks, task % chunks * kChunk);
      }
    });
  }

 private:
  static constexpr int64_t kChunk = 256;  // Columns whose totals stay in the L1 cache.

  WARPNORM_KERNEL void add_blocks(int64_t row, int64_t column) const {
    const int64_t columns = std::min(kChunk, width_ - column);
    CompensatedSum<Vec<Acc>> sums[kChunk / kLanes<Acc>];
    for (int64_t block = row * blocks_; block < (row + 1) * blocks_; ++block) {
      const Span<Acc> partial(partials_ + block * stride_ + column);
      sweep<Acc>(columns, [&](int64_t i, auto lanes) {
        auto& sum = sums[i / kLanes<Acc>];
        sum.add(partial.load(i, lanes));
        // An infinite sum must stay infinite, not turn NaN.
        sum.error = sum.error - sum.error == 0 ? sum.error : 0;
      });
    }
    const typename Span<T>::Parameter result(result_, row * width_ + column);
    sweep<Acc>(columns,
               [&](int64_t i, auto lanes) { result.store(i, sums[i / kLanes<Acc>].total, lanes); });
  }

  Array result_;
  int64_t totals_ = 0, blocks_ = 0, width_ = 0, stride_ = 0;
  Acc* partials_ = nullptr;
};

template <typename Acc>
WARPNORM_INLINE void accumulate(Span<Acc> sums, int64_t i, Vec<Acc> v, auto lanes) {
  if (sums) [[likely]] {
    sums.store(i, sums.load(i, lanes) + v, lanes);
  }
}

}  // namespace warpnorm::cpu::WARPNORM_ISA
