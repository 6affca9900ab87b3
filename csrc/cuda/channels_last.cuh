// How the channel kernels cover [samples][positions][channels].
//
// A block takes one slice of the positions, for one tile of the channels. Each thread keeps a pack
// of channels, its column, and shares the slice's positions with the other lanes of that column.
// Work that is done once for a channel is spread over the whole block, through shared memory.
#pragma once

#include "cuda/channels.cuh"

namespace warpnorm::cuda {

template <int PackSize>
struct ChannelsLastSlice {
  int64_t sample;
  int64_t slice;
  int64_t first_channel;
  int64_t first_partial;
  int channels;  // Of the tile.
  int length;    // In positions.
  int column, lane;

  WARPNORM_DEVICE ChannelsLastSlice(const ChannelArguments& args, const ChannelPlan& plan,
                                    int64_t block) {
    const int64_t outer = plan.tiles.divide(block);
    const int width = plan.columns * PackSize;
    first_channel = (block - outer * plan.tiles) * width;
    channels = at_most(args.channels - first_channel, width);
    sample = plan.slices.divide(outer);
    slice = outer - sample * plan.slices;
    first_partial = series(args, 0) * plan.slices + slice;
    length = slice_length(plan, slice);
    lane = threadIdx.x * plan.column_fraction >> 16;
    column = threadIdx.x - lane * plan.columns;
  }

  // The series of one of the tile's channels.
  WARPNORM_DEVICE int64_t series(const ChannelArguments& args, int channel) const {
    return sample * args.channels + first_channel + channel;
  }

  // Where that channel's result for this slice goes.
  WARPNORM_DEVICE int64_t partial(const ChannelPlan& plan, int channel) const {
    return first_partial + channel * plan.slices;
  }
};

// A thread's positions in such a slice. A thread that only fills up a warp has none.
class ChannelsLastWalk {
 public:
  template <int PackSize>
  WARPNORM_DEVICE ChannelsLastWalk(const ChannelArguments& args, const ChannelPlan& plan,
                                   const ChannelsLastSlice<PackSize>& slice)
      : plan_(plan) {
    const int channel = slice.column * PackSize;
    left_ = channel < slice.channels && slice.lane < plan.lanes ? slice.length - slice.lane : 0;
    const int64_t position = slice.slice * plan.slice_length + slice.lane;
    offset_ =
        (slice.sample * args.positions + position) * args.channels + slice.first_channel + channel;
  }

  WARPNORM_DEVICE bool more() const { return left_ > 0; }
  WARPNORM_DEVICE int64_t offset() const { return offset_; }
  WARPNORM_DEVICE void next() {
    left_ -= plan_.lanes;
    offset_ += plan_.step_stride;
  }

 private:
  const ChannelPlan& plan_;
  int left_;
  int64_t offset_;
};

// What a ChannelTable's entry is made from.
struct ChannelSource {
  int64_t parameter;  // The index of its weight and bias.
  int64_t group;
  bool first;  // Whether no earlier tile has this entry too, as one of a flattened map may.
};

// A T for each true channel of a tile, made once a block and kept in shared memory.
template <typename T, int PackSize>
class ChannelTable {
  static_assert(sizeof(T) <= kChannelCoefficients * alignof(T));

 public:
  // Every thread must call it. The entries are make(ChannelSource).
  template <typename Make>
  WARPNORM_DEVICE ChannelTable(const ChannelArguments& args, const ChannelPlan& plan,
                               const ChannelsLastSlice<PackSize>& slice, Make&& make) {
    const unsigned size = plan.map_size;
    const bool flattened = size > 1;
    const unsigned lead = flattened ? plan.map_size.remainder(slice.first_channel) : 0;
#pragma unroll 1
    for (unsigned entry = threadIdx.x; entry * size < lead + slice.channels; entry += blockDim.x) {
      const int64_t group = plan.group_channels.divide(slice.series(args, entry * size));
      // Unless flattened, the layout is [element of a pack][column], which avoids bank conflicts.
      shared_memory<T>()[flattened ? entry : entry % PackSize * kMaxColumns + entry / PackSize] =
          make(ChannelSource{flattened ? group : slice.first_channel + entry, group,
                             entry > 0 || lead == 0});
    }
    __syncthreads();
    // A column past the last channel has no positions, and may have any entries.
    const unsigned column = slice.column * PackSize < slice.channels ? slice.column : 0;
    first_ = flattened ? (lead + column * PackSize) * plan.map_fraction : column << kFractionBits;
    step_ = flattened ? plan.map_fraction : kMaxColumns << kFractionBits;
  }

  // The entry for element i of this thread's column.
  WARPNORM_DEVICE const T& operator[](int i) const {
    return shared_memory<T>()[(first_ + i * step_) >> kFractionBits];
  }

 private:
  unsigned first_, step_;  // Indices with a fraction.
};

// Merges what the lanes of each column have found. They stage it in shared memory, and then
// a few adjacent threads of a warp take each channel.
template <typename F>
class LaneMerge {
  using Acc = typename F::Acc;

 public:
  // Stages value_of(value, i) for each channel i of this thread's column. Every thread must call
  // it, and none may be reading shared memory.
  template <int Values, typename ValueOf>
  static WARPNORM_DEVICE void stage(ValueOf&& value_of) {
    Acc* staged = shared_memory<Acc>() + threadIdx.x;  // [value][element of a pack][thread]
    unrolled<F::kSize>([&](int i) {
      unrolled<Values>(
          [&](int value) { staged[(value * F::kSize + i) * kStageStride] = value_of(value, i); });
    });
    __syncthreads();
  }

  // Calls visit(merge) for each channel of the tile. Every thread must call it.
  template <typename Visit>
  static WARPNORM_DEVICE void for_each(const ChannelPlan& plan,
                                       const ChannelsLastSlice<F::kSize>& slice, Visit&& visit) {
    const unsigned shift = plan.log2_mergers;
#pragma unroll 1
    for (int first = 0; first < slice.channels; first += blockDim.x >> shift) {
      visit(LaneMerge(plan, slice, first + (threadIdx.x >> shift)));
    }
  }

  int channel;  // Within the tile.
  int lanes;    // Those that had a position.
  bool writes;  // Whether this thread is the one to write the channel's result.

  // The staged value number `value` of one lane.
  WARPNORM_DEVICE Acc staged(int value, int lane) const {
    return staged_[value * F::kSize * kStageStride + lane * columns_];
  }

  // The sum of term(lane) over the lanes: of a number, or of both parts of Totals.
  template <typename Term>
  WARPNORM_DEVICE auto sum(Term&& term) const {
    decltype(term(0)) total{};
#pragma unroll 2
    for (int lane = threadIdx.x & (mergers_ - 1); lane < lanes; lane += mergers_) {
      total += term(lane);
    }
    return over_mergers(total);
  }

 private:
  // Threads past the last channel repeat the first, to keep their warp's shuffles company.
  WARPNORM_DEVICE LaneMerge(const ChannelPlan& plan, const ChannelsLastSlice<F::kSize>& slice,
                            unsigned wanted)
      : channel(wanted < slice.channels ? wanted : 0),
        lanes(min(slice.length, plan.lanes)),
        columns_(plan.columns),
        mergers_(1 << plan.log2_mergers) {
    writes = wanted < slice.channels && (threadIdx.x & (mergers_ - 1)) == 0;
    staged_ = shared_memory<Acc>() + channel % F::kSize * kStageStride + channel / F::kSize;
  }

  WARPNORM_DEVICE Acc over_mergers(Acc own) const { return warp_sum(own, mergers_); }
  WARPNORM_DEVICE Totals<Acc> over_mergers(const Totals<Acc>& own) const {
    Acc sums[] = {own.terms, own.products};
    detail::WarpScope{mergers_}.sum(sums);
    return {sums[0], sums[1]};
  }

  int columns_, mergers_;
  const Acc* staged_;
};

}  // namespace warpnorm::cuda
