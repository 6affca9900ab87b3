// The launch plans of the channel kernels.
#pragma once

#include "cuda/plan.h"

namespace warpnorm::cuda {

// The most packs across a channels-last tile. It leaves a block four lanes to merge on chip.
inline constexpr int kMaxColumns = 64;
// The most values that a channels-last kernel prepares for a channel.
inline constexpr int kChannelCoefficients = 5;
// Between rows of staged values, one for each thread. Being odd, it spreads them over the banks.
inline constexpr int kStageStride = kBlockThreads + 1;

// A series is the elements that are summed together. It is cut into slices to fill the device, and
// each slice leaves a partial result at [series][slice].
struct ChannelPlan {
  Launch launch;
  Packing packing;
  bool channels_last = false;  // Channels vary fastest. Otherwise the layout is contiguous.
  bool fused = false;          // Each team has a whole group, so one kernel does everything.
  int64_t groups = 0;          // Over all samples: the number of GroupStats.
  int64_t group_channels = 0;
  int64_t group_elements = 0;
  int64_t series = 0;
  int64_t slices = 0;
  int64_t length = 0;  // Of a series: in packs if contiguous, in positions if channels-last.
  int slice_length = 0;

  // Channels-last: a block takes one slice of one of the tiles across the channels.
  int64_t tiles = 0;
  int columns = 0;          // Packs across a tile.
  int column_share = 0;     // 2^16 / columns, rounded up: it divides a thread's index exactly.
  int lanes = 0;            // Threads that share a column's positions.
  int64_t step_stride = 0;  // Elements from one position of a lane to its next.
  int log2_mergers = 0;     // Of the threads that merge one channel's lanes.

  // Contiguous: a team takes one slice of a series, which is runs of `positions` adjacent elements.
  int64_t series_channels = 0;  // More than one if each run is another channel.
  int64_t series_stride = 0;
  int64_t run_stride = 0;
  int64_t run_packs = 0;
  int step_runs = 0;  // A team's width, as whole runs and packs left over.
  int step_packs = 0;
};

ChannelPlan plan_channels(const ChannelArguments& args, bool backward, const Device& device);
// The second pass has the blocks of the first, but stages nothing.
Launch plan_channels_last_apply(const ChannelPlan& plan);
// A team for each of `totals` sums of `terms` partial results.
Launch plan_totals(int64_t totals, int64_t terms);

}  // namespace warpnorm::cuda
