// Reading ahead along a walk: an object with more() and next().
#pragma once

#include "cuda/formats.cuh"

namespace warpnorm::cuda {

// The simplest walk: every `stride`-th index, up to `end`.
struct Indices {
  int64_t index, end;
  unsigned stride;

  WARPNORM_DEVICE bool more() const { return index < end; }
  WARPNORM_DEVICE void next() { index += stride; }
};

// What read(walk) gives at each step of a walk, with Depth reads in flight. The first are
// issued at once, so that they overlap whatever the kernel prepares before it calls for_each.
template <int Depth, typename Walk, typename Read>
class Stream {
  using Raw = std::invoke_result_t<Read, const Walk&>;

 public:
  WARPNORM_DEVICE Stream(const Walk& walk, const Read& read) : walk_(walk), read_(read) { fill(); }

  // Zeros, if the walk is empty.
  WARPNORM_DEVICE const Raw& first() const { return raws_[0]; }

  // Calls use(walk, raw) at each step, and pause() after each whole batch of reads.
  template <typename Use, typename Pause>
  WARPNORM_DEVICE void for_each_in_batches(Use&& use, Pause&& pause) {
    while (true) {
#pragma unroll
      for (const Raw& raw : raws_) {
        if (!walk_.more()) return;
        use(walk_, raw);
        walk_.next();
      }
      fill();
      pause();
    }
  }

  template <typename Use>
  WARPNORM_DEVICE void for_each(Use&& use) {
    for_each_in_batches(use, [] {});
  }

 private:
  WARPNORM_DEVICE void fill() {
    Walk ahead = walk_;
    unrolled<Depth>([&](int i) {
      if (ahead.more()) raws_[i] = read_(ahead);
      ahead.next();
    });
  }

  Walk walk_;
  Read read_;
  Raw raws_[Depth] = {};
};

template <int Depth = kTilePacks, typename Walk, typename Read>
WARPNORM_DEVICE Stream<Depth, Walk, Read> stream_of(const Walk& walk, const Read& read) {
  return {walk, read};
}

}  // namespace warpnorm::cuda
