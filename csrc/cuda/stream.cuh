// Reading ahead along a walk: an object with more(), offset() and next().
#pragma once

#include "cuda/formats.cuh"

namespace warpnorm::cuda {

// What read(offset) gives at each step of a walk, with kTilePacks reads in flight. The first are
// issued at once, so that they overlap whatever the kernel prepares before it calls for_each.
template <typename Walk, typename Read>
class Stream {
  using Raw = std::invoke_result_t<Read, int64_t>;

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
    unrolled<kTilePacks>([&](int i) {
      if (ahead.more()) raws_[i] = read_(ahead.offset());
      ahead.next();
    });
  }

  Walk walk_;
  Read read_;
  Raw raws_[kTilePacks] = {};
};

// What backward reads at each step.
template <typename F>
struct BackwardPacks {
  typename F::Raw input, grad_output;

  static WARPNORM_DEVICE auto reader(const Arguments& args) {
    return [&args](int64_t offset) {
      return BackwardPacks{F::read(args.reads[kInput], offset),
                           F::read(args.reads[kGradOutput], offset)};
    };
  }
};

}  // namespace warpnorm::cuda
