#include "cuda/plan.h"

#include <algorithm>
#include <bit>

namespace warpnorm::cuda {
namespace {

// A float sum of this many terms is good to 4e-6 at worst. Longer sums continue in double.
constexpr int kMaxTerms = 256;

// One pack, in the accumulator type.
int pack_accumulator_bytes(const Packing& packing) {
  return packing.size * (packing.dtype == DType::Float64 ? 8 : 4);
}

int whole_warps(int64_t threads) { return ceil_div(threads, kWarp) * kWarp; }

// ---- Packing ----

bool packs_evenly(int size, const Array& operand) {
  const int64_t bytes = std::min<int64_t>(16, size * size_of(operand.dtype));
  return reinterpret_cast<uintptr_t>(operand.data) % bytes == 0;
}

bool packs_evenly(int size, const Rows& operand) {
  const int64_t strides = operand.strides[0] | operand.strides[1] | operand.strides[2];
  return strides % size == 0 && packs_evenly(size, Array{operand.data, operand.dtype});
}

// The widest pack that divides `extent` and is one access in each of the operands.
Packing widest_packing(const Types& types, int64_t extent, const auto&... operands) {
  if (types.narrowest == DType::Float64) return {DType::Float64, 1};
  const auto fits = [&](int size) {
    return extent % size == 0 && (packs_evenly(size, operands) && ...);
  };
  if (types.narrowest != DType::Float32 && !types.mixed && fits(8)) return {types.narrowest, 8};
  return {DType::Float32, fits(4) ? 4 : 1};
}

// The pack size decides the order of a row's sums, so it must not depend on where the row lies.
Packing row_packing(const RowNorm& args, const auto&... operands) {
  Packing packing = widest_packing(args.types, args.width);
  packing.aligned = (packs_evenly(packing.size, operands) && ...);
  return packing;
}

// ---- Teams and tiles ----

// The smallest team of at least `threads` that the block reductions accept.
int team_of(int64_t threads) {
  return threads <= kWarp ? std::bit_ceil<uint64_t>(threads) : whole_warps(threads);
}

// Fills a block of up to `block` threads with teams, but with no more warps than have work.
Launch launch_teams(int64_t teams, int team, int block) {
  const int per_warp = std::max(1, kWarp / team);
  const int per_block = std::clamp<int64_t>(block / team, 1, ceil_div(teams, per_warp) * per_warp);
  return {ceil_div(teams, per_block), team, per_block, kScratchBytes};
}

// Equal tiles, as few as teams of `max_team` allow, and a block for every few rows of each. The
// team and its packs depend on the width alone, which makes a row's bits independent of the batch.
TilePlan plan_tiles(int64_t rows, int64_t width, Packing packing, int max_packs, int max_team,
                    int block) {
  constexpr int64_t kMinTeam = 4;  // 64 adjacent bytes, the unit of a DRAM access.
  const int64_t packs = width / packing.size;
  TilePlan plan{.packing = packing, .tiles = ceil_div(packs, int64_t{max_packs} * max_team)};
  const int team =
      team_of(std::max(ceil_div(packs, plan.tiles * max_packs), std::min(packs, kMinTeam)));
  plan.packs = ceil_div(packs, plan.tiles * team);
  plan.launch = launch_teams(rows, team, block);
  plan.row_blocks = plan.launch.blocks;
  plan.launch.blocks *= plan.tiles;
  return plan;
}

// How many parts to cut each of `tasks` into: at least `fewest`, and enough for whole waves.
int64_t parts_for_whole_waves(int64_t tasks, int64_t fewest, int64_t wave) {
  return ceil_div(tasks * fewest, wave) * wave / tasks;
}

// The shared memory that one thread takes to keep a value for each column of its packs.
int column_bytes(int packs, const Packing& packing) {
  return packs * pack_accumulator_bytes(packing);
}

// Makes the blocks persistent, so that each leaves one row of partial sums for each of `sets`.
void make_persistent(TilePlan& plan, int sets, const Device& device) {
  Launch& launch = plan.launch;
  const int threads = launch.threads_x * launch.threads_y;
  launch.shared_bytes += sets * threads * column_bytes(plan.packs, plan.packing);

  constexpr int kReservedBytes = 1024;  // The driver's share of each block's shared memory.
  const int resident =
      std::min(kBackwardThreads / threads,
               (device.shared_bytes + kReservedBytes) / (launch.shared_bytes + kReservedBytes));
  const int64_t parts = parts_for_whole_waves(plan.tiles, ceil_div(plan.row_blocks, kMaxTerms),
                                              int64_t{resident} * device.multiprocessors);
  plan.row_blocks = std::min(plan.row_blocks, parts);
  launch.blocks = plan.row_blocks * plan.tiles;
}

TilePlan plan_pointwise(const Pointwise& args, Packing packing, const Device& device) {
  // A small call is all latency, so it is spread over as many threads as possible.
  const bool small =
      args.rows * args.width / packing.size <= int64_t{device.multiprocessors} * kBackwardThreads;
  const int block = device.tuning.pointwise_block;
  const int packs = small ? 1 : device.tuning.pointwise_packs;
  return plan_tiles(args.rows, args.width, packing, packs, block, block);
}

// ---- Channels ----

// Cuts the series for whole waves, into no more than `most` slices, and so that none of `lanes`
// threads takes more than kMaxTerms steps.
void cut_slices(ChannelPlan& plan, int64_t tasks, int lanes, int64_t most, int64_t wave) {
  const int64_t fewest = ceil_div(plan.length, int64_t{lanes} * kMaxTerms);
  const int64_t slices = std::min(most, parts_for_whole_waves(tasks, fewest, wave));
  plan.slice_length = ceil_div(plan.length, slices * lanes) * lanes;
  plan.slices = ceil_div(plan.length, plan.slice_length);
}

void plan_interleaved(ChannelPlan& plan, const ChannelNorm& args, int resident_threads,
                      const Device& device) {
  // A slice leaves up to 12 bytes for each channel: under 5% of this many positions of a half type.
  constexpr int kMinPositions = 128;
  constexpr int kMinTileBytes = 64;  // The unit of a DRAM access.
  constexpr int kStagedValues = 3;   // Per channel and thread: pivot, mean and squares.
  plan.series = args.samples * args.channels;
  plan.length = args.positions;

  // Slices have a least length, so a small input gets its blocks from narrower tiles instead.
  const int64_t packs = args.channels / plan.packing.size;
  const int64_t most_slices = std::max<int64_t>(1, args.positions / kMinPositions);
  const int pack_bytes = plan.packing.size * size_of(args.types.narrowest);
  int columns = kMaxColumns;
  while (columns * pack_bytes > kMinTileBytes &&
         args.samples * most_slices * ceil_div(packs, columns) <
             int64_t{2} * device.multiprocessors) {
    columns /= 2;
  }
  plan.tiles = ceil_div(packs, columns);
  plan.columns = std::min(packs, ceil_div(packs, 2 * plan.tiles) * 2);
  plan.lanes = std::min<int64_t>(kBlockThreads / plan.columns, args.positions);
  plan.step_stride = plan.lanes * args.channels;

  const int64_t most = ceil_div(plan.length, int64_t{plan.lanes} * device.tuning.interleaved_steps);
  cut_slices(plan, args.samples * plan.tiles, plan.lanes, std::min(most, most_slices),
             int64_t{resident_threads} / kBlockThreads * device.multiprocessors);

  const int threads = whole_warps(int64_t{plan.columns} * plan.lanes);
  const unsigned mergers = std::clamp(threads / (plan.columns * plan.packing.size), 1, kWarp);
  plan.log2_mergers = std::bit_width(mergers) - 1;
  plan.launch = {args.samples * plan.slices * plan.tiles, threads, 1,
                 kStagedValues * kStageStride * pack_accumulator_bytes(plan.packing)};
}

void plan_planar(ChannelPlan& plan, const ChannelNorm& args, int resident_threads,
                 const Device& device) {
  const bool over_batch = args.reduction != Reduction::Group;
  plan.series = over_batch ? args.channels : args.samples * args.channels / plan.series_channels;
  plan.series_stride = plan.series_channels * args.positions;
  plan.run_stride = over_batch ? args.channels * args.positions : args.positions;
  plan.run_packs = args.positions / plan.packing.size;
  plan.length = (over_batch ? args.samples : plan.series_channels) * plan.run_packs;

  const int team =
      team_of(std::clamp<int64_t>(ceil_div(plan.length, kTilePacks), 1, kPlanarThreads));
  plan.step_runs = team / plan.run_packs;
  plan.step_packs = team % plan.run_packs;
  cut_slices(plan, plan.series, team,
             ceil_div(plan.length, int64_t{team} * device.tuning.planar_steps),
             int64_t{resident_threads} / team * device.multiprocessors);
  plan.launch = launch_teams(plan.series * plan.slices, team, device.tuning.row_block);
  plan.fused = plan.slices == 1 && plan.series == plan.groups && args.reduction != Reduction::Given;
}

ChannelPlan plan_channels(const ChannelNorm& args, bool backward, const Device& device,
                          const auto&... operands) {
  const bool grouped = args.reduction == Reduction::Group;
  ChannelPlan plan;
  plan.groups = grouped ? args.samples * args.groups : args.channels;
  plan.group_channels = args.channels / args.groups;
  plan.group_elements = (grouped ? plan.group_channels : args.samples) * args.positions;
  // With one position the layouts coincide, and a group's elements are adjacent.
  plan.interleaved = args.channels_last && !(grouped && args.positions == 1);
  plan.packing = widest_packing(args.types, plan.interleaved ? args.channels : args.positions,
                                args.input, operands...);
  // Parameter gradients need sums by channel. Planar forward can sum a group at once.
  plan.series_channels = backward || plan.interleaved ? 1 : plan.group_channels;
  const int resident_threads = backward ? kBackwardThreads : kForwardThreads;
  (plan.interleaved ? plan_interleaved : plan_planar)(plan, args, resident_threads, device);
  return plan;
}

}  // namespace

bool has_wide_parameters(const RowForward& args, const Packing& packing) {
  const auto wide = [&](const Array& array) { return array.data && array.dtype != packing.dtype; };
  return size_of(packing.dtype) == 2 && (wide(args.weight) || wide(args.bias));
}

TilePlan plan_row_forward(const RowForward& args, const Device& device) {
  const Tuning& tuning = device.tuning;
  const Packing packing = row_packing(args, args.input, args.residual, args.weight, args.bias,
                                      args.output, args.summed);
  TilePlan plan = plan_tiles(args.rows, args.width, packing, tuning.row_packs,
                             row_forward_threads(args.centered, has_wide_parameters(args, packing)),
                             tuning.row_block);
  Launch& launch = plan.launch;
  launch.blocks = plan.row_blocks;  // A team walks over all the tiles of its row.
  if (plan.tiles > 1) {
    const int tile_bytes =
        launch.threads_x * plan.packs * std::min(16, pack_accumulator_bytes(packing));
    const int room = std::min(tuning.row_cache_kb * 1024, device.shared_bytes - kScratchBytes);
    plan.cached_tiles = std::min<int64_t>(plan.tiles, room / tile_bytes);
    launch.shared_bytes += plan.cached_tiles * tile_bytes;
  }
  return plan;
}

TilePlan plan_row_backward(const RowBackward& args, const Device& device) {
  const Packing packing = row_packing(args, args.input, args.grad_output, args.grad_summed,
                                      args.weight, args.grad_input, args.grad_cast);
  int packs =
      std::min(row_backward_packs(packing.size), device.tuning.backward_elements / packing.size);
  // Fewer packs leave registers to read the next row ahead, but not at the price of a second pass.
  if (packing.size > 1 && args.width <= int64_t{kTilePacks} * packing.size * kBackwardThreads) {
    packs = std::min(packs, kTilePacks);
  }
  // Room for the scale and for each gradient, wanted or not, which must not change a row's bits.
  const int thread_bytes = (args.centered ? 3 : 2) * column_bytes(packs, packing);
  const int max_threads = std::min(
      kBackwardThreads, (device.shared_bytes - kScratchBytes) / thread_bytes / kWarp * kWarp);
  TilePlan plan = plan_tiles(args.rows, args.width, packing, packs, max_threads,
                             std::min(device.tuning.backward_block, max_threads));
  // The kernel that reads ahead works on all its packs. One of zeros is worth it, as at width 768.
  if (packing.size > 1 && packs == kTilePacks && plan.tiles == 1 && plan.packs == kTilePacks - 1) {
    plan.packs = kTilePacks;
  }
  plan.scale_slots = whole_warps(plan.launch.threads_x);
  plan.launch.shared_bytes += plan.scale_slots * column_bytes(plan.packs, packing);
  make_persistent(plan, (args.grad_weight.data != nullptr) + (args.grad_bias.data != nullptr),
                  device);
  return plan;
}

Launch plan_row_means(const RowBackward& args, const TilePlan& plan) {
  return {args.rows, plan.launch.threads_x, 1, kScratchBytes};
}

TilePlan plan_pointwise_forward(const PointwiseForward& args, const Device& device) {
  const Packing packing =
      widest_packing(args.types, args.width, args.input, args.up, args.bias, args.output);
  return plan_pointwise(args, packing, device);
}

TilePlan plan_pointwise_backward(const PointwiseBackward& args, const Device& device) {
  const Packing packing = widest_packing(args.types, args.width, args.input, args.up, args.bias,
                                         args.grad_output, args.grad_input, args.grad_up);
  TilePlan plan = plan_pointwise(args, packing, device);
  if (args.grad_bias.data) make_persistent(plan, 1, device);
  return plan;
}

Launch plan_column_sums(int sets, int64_t row_blocks, int64_t width) {
  const int lanes = std::min<int64_t>(row_blocks, kColumnSumLanes);
  return {sets * ceil_div(width, kWarp), kWarp, lanes, lanes * kWarp * int{sizeof(double)}};
}

ChannelPlan plan_channel_forward(const ChannelForward& args, const Device& device) {
  return plan_channels(args, /*backward=*/false, device, args.output);
}

ChannelPlan plan_channel_backward(const ChannelBackward& args, const Device& device) {
  return plan_channels(args, /*backward=*/true, device, args.grad_output, args.grad_input);
}

Launch plan_interleaved_apply(const ChannelPlan& plan) {
  Launch launch = plan.launch;
  launch.shared_bytes = kChannelCoefficients * kMaxColumns * pack_accumulator_bytes(plan.packing);
  return launch;
}

Launch plan_totals(int64_t totals, int64_t terms) {
  const int team = team_of(std::clamp<int64_t>(ceil_div(terms, 2), 1, kBlockThreads));
  return launch_teams(totals, team, kBlockThreads / 2);
}

}  // namespace warpnorm::cuda
