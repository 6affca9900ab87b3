// Launch plans: plain data, from pure host functions of a call's arguments and the device.
#pragma once

#include <cstdint>

#include "core/arguments.h"

namespace warpnorm::cuda {

// ---- What the kernels are compiled for ----

inline constexpr int kWarp = 32;

// Loads that a thread issues per operand before it uses the first: 64 bytes, in 16 registers.
inline constexpr int kTilePacks = 4;
// Row backward holds up to 32 elements a thread, so that 512 threads cover a row of 16,384.
WARPNORM_INLINE constexpr int row_backward_packs(int pack_size) { return pack_size == 8 ? 4 : 8; }

// Threads that fit on a multiprocessor at 64 registers each, and at 128.
inline constexpr int kForwardThreads = 1024;
inline constexpr int kBackwardThreads = 512;
// A row waits in registers with its parameters. That takes 64 registers, but on some architectures
// 72 if there is a bias. With parameters that are wider than the data it takes 96 or 128.
WARPNORM_INLINE constexpr int row_forward_threads(bool centered, bool wide_parameters) {
  if (wide_parameters) return centered ? 512 : 640;
  return centered ? 896 : kForwardThreads;
}
// The largest blocks of the other kernels.
inline constexpr int kPlanarThreads = 512;
inline constexpr int kBlockThreads = 256;
inline constexpr int kColumnSumLanes = 16;

// The most packs across an interleaved tile. It leaves a block four lanes to merge on chip.
inline constexpr int kMaxColumns = 64;
// The most values that an interleaved kernel prepares for a channel.
inline constexpr int kChannelCoefficients = 5;
// Between rows of staged values, one for each thread. Being odd, it spreads them over the banks.
inline constexpr int kStageStride = kBlockThreads + 1;

// Shared memory starts with room for two block reductions, in double.
inline constexpr int kScratchBytes = 1024;

// ---- What a plan is made from ----

// The choices that only timing can settle. tools/gpu_check.py sweeps them.
struct Tuning {
  int row_packs = kTilePacks;  // Per thread in row forward. Fewer means more threads to a row.
  int row_block = 128;         // Narrow rows share a block of this many threads.
  int row_cache_kb = 192;      // For rows too wide for registers. The rest stays L1 cache.
  int backward_elements = 32;  // Per thread in row backward.
  int backward_block = 256;    // Larger blocks leave fewer partial sums, but stall together.
  int pointwise_packs = kTilePacks;
  int pointwise_block = 128;
  int planar_steps = 16;      // Packs per thread below which a split costs more than it gains.
  int interleaved_steps = 2;  // The same for channels-last.
};

// The defaults, changed by WARPNORM_CUDA_TUNING="name=value,...". For the sweep, not for users.
Tuning tuning_from_environment();

struct Device {
  int multiprocessors = 0;
  int shared_bytes = 0;    // The most that one block can have.
  int64_t max_blocks = 0;  // In one launch.
  Tuning tuning;
};

// ---- Plans ----

// The threads that share a threadIdx.y are a team: they work on one row, or one reduction.
struct Launch {
  int64_t blocks = 0;
  int threads_x = 1;
  int threads_y = 1;
  int shared_bytes = 0;
};

// How a thread reads and writes: `size` adjacent elements at a time.
struct Packing {
  DType dtype = DType::Float32;  // A half type only if size is 8. Float32 admits half operands.
  int size = 1;
  bool aligned = true;  // Whether a pack can be one access. Only row norms use packs that cannot.
};

// Rows are cut into tiles, which a team covers with `packs` packs a thread.
struct TilePlan {
  Launch launch;
  Packing packing;
  int packs = 0;
  int64_t tiles = 0;
  int64_t row_blocks = 0;  // Blocks that share out the rows of one tile.
  int scale_slots = 0;     // Row backward: the SharedColumns that come before the sums.
  int cached_tiles = 0;    // Row forward: how many stay in shared memory between passes.
};

// Whether packs of a half type meet a float weight or bias.
bool has_wide_parameters(const RowForward& args, const Packing& packing);
TilePlan plan_row_forward(const RowForward& args, const Device& device);
TilePlan plan_row_backward(const RowBackward& args, const Device& device);
// For rows of several tiles, whose means need a pass of their own.
Launch plan_row_means(const RowBackward& args, const TilePlan& plan);
TilePlan plan_pointwise_forward(const PointwiseForward& args, const Device& device);
TilePlan plan_pointwise_backward(const PointwiseBackward& args, const Device& device);
// Adds up `sets` arrays of [row_blocks][width] partial sums.
Launch plan_column_sums(int sets, int64_t row_blocks, int64_t width);

// A series is the elements that are summed together. It is cut into slices to fill the device, and
// each slice leaves a partial result at [series][slice].
struct ChannelPlan {
  Launch launch;
  Packing packing;
  bool interleaved = false;  // Channels vary fastest. Otherwise the layout is planar.
  bool fused = false;        // Each team has a whole group, so one kernel does everything.
  int64_t groups = 0;        // Over all samples: the number of GroupStats.
  int64_t group_channels = 0;
  int64_t group_elements = 0;
  int64_t series = 0;
  int64_t slices = 0;
  int64_t length = 0;  // Of a series: in packs if planar, in positions if interleaved.
  int slice_length = 0;

  // Interleaved: a block takes one slice of one of the tiles across the channels.
  int64_t tiles = 0;
  int columns = 0;          // Packs across a tile.
  int lanes = 0;            // Threads that share a column's positions.
  int64_t step_stride = 0;  // Elements from one position of a lane to its next.
  int log2_mergers = 0;     // Of the threads that merge one channel's lanes.

  // Planar: a team takes one slice of a series, which is runs of `positions` adjacent elements.
  int64_t series_channels = 0;  // More than one if each run is another channel.
  int64_t series_stride = 0;
  int64_t run_stride = 0;
  int64_t run_packs = 0;
  int step_runs = 0;  // A team's width, as whole runs and packs left over.
  int step_packs = 0;
};

ChannelPlan plan_channel_forward(const ChannelForward& args, const Device& device);
ChannelPlan plan_channel_backward(const ChannelBackward& args, const Device& device);
// The second pass has the blocks of the first, but stages nothing.
Launch plan_interleaved_apply(const ChannelPlan& plan);
// A team for each of `totals` sums of `terms` partial results.
Launch plan_totals(int64_t totals, int64_t terms);

}  // namespace warpnorm::cuda
