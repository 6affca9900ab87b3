// The launch plans of the channel kernels.
#pragma once

#include "cuda/divisor.h"
#include "cuda/plan.h"

namespace warpnorm::cuda {

// The most packs across a channels-last tile. It leaves a block four lanes to merge on chip.
inline constexpr int kMaxColumns = 64;
// The most values that a channels-last kernel prepares for a channel.
inline constexpr int kChannelCoefficients = 6;
// Between rows of staged values, one for each thread. Being odd, it spreads them over the banks.
inline constexpr int kStageStride = kBlockThreads + 1;

// The most positions of a contiguous map that is flattened, and the bits of a fraction that then
// find a position's channel exactly.
inline constexpr int kMaxFlattened = 1536, kFractionBits = 22;
static_assert((kMaxFlattened + 8 * kMaxColumns) * kMaxFlattened < 1 << kFractionBits);

// Far more packs than a slice has, so that a longer run may pass for one of this length.
inline constexpr int kLongRun = 1 << 30;

// From one of a thread's packs to its next, in the contiguous layout.
struct ContiguousStep {
  int runs = 0, packs = 0;  // A team's width, as whole runs and packs left over.
  int run_packs = 0;        // At most kLongRun.
  int64_t offset = 0;       // In elements, if those packs stay within their run.
  int64_t gap = 0;          // From the end of a run to the start of the next.
};

// A series is the elements that are summed together. It is cut into slices to fill the device, and
// each slice leaves a partial result at [series][slice].
struct ChannelPlan {
  Launch launch;
  Packing packing;
  bool channels_last = false;  // Channels vary fastest. Otherwise the layout is contiguous.
  bool fused = false;          // Each team has a whole group, so one kernel does everything.
  int64_t groups = 0;          // Over all samples: the number of GroupStats.
  Divisor channels;
  Divisor group_channels;
  int64_t group_elements = 0;
  int64_t series = 0;
  Divisor slices;
  int64_t length = 0;  // Of a series: in packs if contiguous, in positions if channels-last.
  int slice_length = 0;

  // Channels-last: a block takes one slice of one of the tiles across the channels.
  Divisor tiles;
  int columns = 0;            // Packs across a tile.
  int column_fraction = 0;    // 2^16 / columns, rounded up: it divides a thread's index exactly.
  int lanes = 0;              // Threads that share a column's positions.
  int64_t step_stride = 0;    // Elements from one position of a lane to its next.
  int log2_mergers = 0;       // Of the threads that merge one channel's lanes.
  Divisor map_size;           // If flattened, the positions of a true channel. Otherwise 1.
  unsigned map_fraction = 0;  // 2^kFractionBits / map_size, rounded up.

  // Contiguous: a team takes one slice of a series, which is runs of `positions` adjacent elements.
  int64_t series_channels = 0;  // More than one if each run is another channel.
  int64_t series_stride = 0;
  int64_t run_stride = 0;
  Divisor run_packs;
  ContiguousStep step;
};

// Maps such as 7x7 and 14x14 do not divide into wide packs. A reduction over the batch can flatten
// them: [samples][channels][positions] is then one channels-last sample, in which each true channel
// is a group with one weight and bias. If the plan does so, it rewrites `args` to match.
ChannelPlan plan_channels(ChannelArguments& args, bool backward, const Device& device);
// The second pass has the blocks of the first, but stages nothing.
Launch plan_channels_last_apply(const ChannelPlan& plan);
// A team for each of `totals` sums of `terms` partial results.
Launch plan_totals(int64_t totals, int64_t terms);

// ---- Channels-first ----

// As many as a pack has positions, so that a block has a thread for each.
inline constexpr int kMinLanes = 8;

// Packs leave registers for fewer threads than single elements do.
WARPNORM_INLINE constexpr int channels_first_threads(int pack_size) {
  return pack_size == 1 ? 2 * kBlockThreads : kBlockThreads;
}

// A block has a pack of positions for each threadIdx.x, and a lane for each threadIdx.y.
struct ChannelsFirstPlan {
  Launch launch;
  Packing packing;
  int lanes = 0;      // That share out the channels. Any further ones only fill up a warp.
  int64_t steps = 0;  // The most channels of a lane.
  Divisor positions;
  bool caches_parameters = false;  // Whether the weight and bias fit in shared memory.
};

ChannelsFirstPlan plan_channels_first(const ChannelsFirstArguments& args, const Device& device);

}  // namespace warpnorm::cuda
