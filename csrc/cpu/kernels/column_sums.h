// Parameter gradients: sums over all rows that come out the same on any number of threads.
#pragma once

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

// One partial sum per block and column, added up in order into `result`, which may be absent.
template <typename T>
class ColumnSums {
 public:
  using Acc = AccOf<T>;

  ColumnSums(Array result, int64_t blocks, int64_t width, Runtime& runtime)
      : result_(result),
        blocks_(blocks),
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
    parallel_for(runtime, ceil_div(width_, kChunk), kChunk * blocks_,
                 [this](int64_t begin, int64_t end) {
                   for (int64_t chunk = begin; chunk < end; ++chunk) add_blocks(chunk * kChunk);
                 });
  }

 private:
  static constexpr int64_t kChunk = 256;  // Columns whose totals stay in the L1 cache.

  // Kahan's compensated sum, so that the error does not grow with the number of blocks.
  WARPNORM_KERNEL void add_blocks(int64_t column) const {
    const int64_t columns = std::min(kChunk, width_ - column);
    Vec<Acc> totals[kChunk / kLanes<Acc>] = {}, errors[kChunk / kLanes<Acc>] = {};
    for (int64_t block = 0; block < blocks_; ++block) {
      const Span<Acc> partial(partials_ + block * stride_ + column);
      sweep<Acc>(columns, [&](int64_t i, auto lanes) {
        auto &total = totals[i / kLanes<Acc>], &error = errors[i / kLanes<Acc>];
        const auto term = partial.load(i, lanes) - error, sum = total + term;
        const auto lost = (sum - total) - term;
        error = lost - lost == 0 ? lost : 0;  // An infinite sum must stay infinite, not turn NaN.
        total = sum;
      });
    }
    const typename Span<T>::Parameter result(result_, column);
    sweep<Acc>(columns,
               [&](int64_t i, auto lanes) { result.store(i, totals[i / kLanes<Acc>], lanes); });
  }

  Array result_;
  int64_t blocks_, width_, stride_;
  Acc* partials_;
};

template <typename Acc>
WARPNORM_INLINE void accumulate(Span<Acc> sums, int64_t i, Vec<Acc> v, auto lanes) {
  if (sums) sums.store(i, sums.load(i, lanes) + v, lanes);
}

}  // namespace warpnorm::cpu::WARPNORM_ISA
