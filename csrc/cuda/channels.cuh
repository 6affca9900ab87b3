// How the channel kernels walk over their slices, and the affine map that both directions use.
#pragma once

#include "cuda/activations.cuh"

namespace warpnorm::cuda {

// ---- Planar: [samples][channels][positions] ----

// A team's slice of a series. A team past the last series has an empty one.
struct PlanarSlice {
  int64_t index;  // Of its partial result.
  int64_t series;
  int64_t begin;  // In packs.
  int length;

  WARPNORM_DEVICE PlanarSlice(const ChannelPlan& plan, int64_t block) {
    index = block * blockDim.y + threadIdx.y;
    series = plan.slices == 1 ? index : index / plan.slices;
    begin = (index - series * plan.slices) * plan.slice_length;
    const int64_t rest = series < plan.series ? plan.length - begin : 0;
    length = rest < plan.slice_length ? rest : plan.slice_length;
  }
};

// A thread's packs in such a slice. Steps carry from run to run, which saves a division each.
template <int PackSize>
class PlanarWalk {
 public:
  WARPNORM_DEVICE PlanarWalk(const ChannelPlan& plan, const PlanarSlice& slice)
      : plan_(plan), left_(slice.length - static_cast<int>(threadIdx.x)) {
    const int64_t first = slice.begin + threadIdx.x;
    run_ = first / plan.run_packs;
    pack_ = first - run_ * plan.run_packs;
    base_ = slice.series * plan.series_stride;
  }

  WARPNORM_DEVICE bool more() const { return left_ > 0; }
  WARPNORM_DEVICE int64_t run() const { return run_; }
  WARPNORM_DEVICE int64_t offset() const {
    return base_ + run_ * plan_.run_stride + pack_ * PackSize;
  }
  WARPNORM_DEVICE void next() {
    left_ -= blockDim.x;
    pack_ += plan_.step_packs;
    const bool carry = pack_ >= plan_.run_packs;
    if (carry) pack_ -= plan_.run_packs;
    run_ += plan_.step_runs + carry;
  }

 private:
  const ChannelPlan& plan_;
  int left_;
  int64_t base_, run_, pack_;
};

// ---- Interleaved: [samples][positions][channels] ----

// A block's slice of the positions, for one tile of channels. threadIdx.x picks a pack of
// channels, which the thread keeps, and threadIdx.y the first position.
template <int PackSize>
struct InterleavedSlice {
  int64_t sample;
  int64_t slice;
  int64_t first_channel;  // Of the block.
  int length;

  WARPNORM_DEVICE InterleavedSlice(const ChannelPlan& plan, int64_t block) {
    const int64_t outer = block / plan.tiles;
    first_channel = (block - outer * plan.tiles) * blockDim.x * PackSize;
    sample = outer / plan.slices;
    slice = outer - sample * plan.slices;
    const int64_t rest = plan.length - slice * plan.slice_length;
    length = rest < plan.slice_length ? rest : plan.slice_length;
  }

  WARPNORM_DEVICE int64_t channel() const { return first_channel + threadIdx.x * PackSize; }

  // Calls visit(i, group) for each channel i of this thread's pack.
  template <typename Visit>
  WARPNORM_DEVICE void for_each_group(const ChannelNorm& args, const ChannelPlan& plan,
                                      Visit&& visit) const {
    const int64_t series = sample * args.channels + channel();
    int64_t group = series / plan.group_channels;
    int64_t left = (group + 1) * plan.group_channels - series;
    unrolled<PackSize>([&](int i) {
      visit(i, group);
      if (--left == 0) ++group, left = plan.group_channels;
    });
  }

  // Shares the block's channels out among its threads, to merge what each threadIdx.y has staged.
  // Calls visit(channel within the block, index of its partial result).
  template <typename Visit>
  WARPNORM_DEVICE void for_each_partial(const ChannelNorm& args, const ChannelPlan& plan,
                                        Visit&& visit) const {
    for (unsigned local = threadIdx.y * blockDim.x + threadIdx.x;
         local < blockDim.x * PackSize && first_channel + local < args.channels;
         local += blockDim.x * blockDim.y) {
      visit(local, (sample * args.channels + first_channel + local) * plan.slices + slice);
    }
  }
};

class InterleavedWalk {
 public:
  template <int PackSize>
  WARPNORM_DEVICE InterleavedWalk(const ChannelNorm& args, const ChannelPlan& plan,
                                  const InterleavedSlice<PackSize>& slice)
      : left_(slice.channel() < args.channels ? slice.length - static_cast<int>(threadIdx.y) : 0),
        stride_(blockDim.y * args.channels) {
    const int64_t position = slice.slice * plan.slice_length + threadIdx.y;
    offset_ = (slice.sample * args.positions + position) * args.channels + slice.channel();
  }

  WARPNORM_DEVICE bool more() const { return left_ > 0; }
  WARPNORM_DEVICE int64_t offset() const { return offset_; }
  WARPNORM_DEVICE void next() {
    left_ -= blockDim.y;
    offset_ += stride_;
  }

 private:
  int left_;
  int64_t stride_, offset_;
};

// Shared memory as [value][threadIdx.y][channel within the block].
template <typename F>
struct Stage {
  static WARPNORM_DEVICE void put(int value, const typename F::Values& values) {
    const int lane = value * blockDim.y + threadIdx.y;
    shared_memory<typename F::Values>()[lane * blockDim.x + threadIdx.x] = values;
  }
  static WARPNORM_DEVICE typename F::Acc get(int value, int y, int channel) {
    const int lane = value * blockDim.y + y;
    return shared_memory<typename F::Acc>()[lane * blockDim.x * F::kSize + channel];
  }
};

// ---- Both layouts ----

// Calls use(walk, read(offset)) at each step of a walk, with kTilePacks reads in flight.
template <typename Walk, typename Read, typename Use>
WARPNORM_DEVICE void stream(Walk walk, Read&& read, Use&& use) {
  while (walk.more()) {
    decltype(read(walk.offset())) raws[kTilePacks] = {};
    Walk ahead = walk;
    unrolled<kTilePacks>([&](int i) {
      if (ahead.more()) raws[i] = read(ahead.offset());
      ahead.next();
    });
    unrolled<kTilePacks>([&](int i) {
      if (walk.more()) use(walk, raws[i]);
      walk.next();
    });
  }
}

// xhat * weight + bias, as (x - pivot) * scale + shift. Constant data has no correction, and so
// gives exactly the bias.
template <typename Acc>
struct Affine {
  Acc pivot, scale, shift;

  WARPNORM_DEVICE Acc operator()(Acc x) const { return fma(x - pivot, scale, shift); }
};

template <typename Acc>
WARPNORM_DEVICE Affine<Acc> affine_of(const ChannelNorm& args, const GroupStats<Acc>& stats,
                                      int64_t channel) {
  const Acc scale = stats.rstd * scalar_or<Acc>(1, args.weight, channel);
  return {stats.pivot, scale, fma(-stats.correction, scale, scalar_or<Acc>(0, args.bias, channel))};
}

template <typename Acc>
WARPNORM_DEVICE GroupStats<Acc>* stats_of(const ChannelNorm& args, int64_t group) {
  return static_cast<GroupStats<Acc>*>(args.stats) + group;
}

// A second pass over the data runs backwards, to start with what is still in the L2 cache.
WARPNORM_DEVICE int64_t reversed(const ChannelPlan& plan, int64_t block) {
  return plan.launch.blocks - 1 - block;
}

// What one launch of a planar kernel does.
enum class Phase : uint8_t { Reduce, Apply, Both };

}  // namespace warpnorm::cuda
