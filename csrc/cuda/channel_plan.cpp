#include "cuda/channel_plan.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace warpnorm::cuda {
namespace {

constexpr int kMinTileBytes = 64;  // The unit of a DRAM access.

// Cuts the series for whole waves, into no more than `most` slices, and so that none of `lanes`
// threads takes more than kMaxTerms steps.
void cut_slices(ChannelPlan& plan, int64_t tasks, int lanes, int64_t most, int64_t wave) {
  const int64_t fewest = ceil_div(plan.length, int64_t{lanes} * kMaxTerms);
  const int64_t slices = std::min(most, parts_for_whole_waves(tasks, fewest, wave));
  plan.slice_length = ceil_div(plan.length, slices * lanes) * lanes;
  plan.slices = ceil_div(plan.length, plan.slice_length);
}

void plan_channels_last(ChannelPlan& plan, const ChannelArguments& args, int resident_threads,
                        const Device& device) {
  // A slice leaves up to 12 bytes for each channel: under 5% of this many positions of a half type.
  constexpr int kMinPositions = 128;
  constexpr int kLaneSamples = 16;
  constexpr int kStagedValues = 3;  // Per channel and thread: pivot, mean and squares.
  plan.series = args.samples * args.channels;
  plan.length = args.positions;
  // A flattened batch has few positions. Each lane needs some, to repay its work for each column.
  const int most_lanes = std::bit_floor<uint64_t>(std::clamp<int64_t>(
      plan.map_size > 1 ? args.positions / kLaneSamples : kBlockThreads, 1, kBlockThreads));

  // Slices have a least length, so a small input gets its blocks from narrower tiles instead.
  const int64_t packs = args.channels / plan.packing.size;
  const int64_t most_slices = std::max<int64_t>(1, args.positions / kMinPositions);
  const int pack_bytes = plan.packing.size * size_of(args.types.narrowest);
  int columns = kMaxColumns;
  while (columns * pack_bytes > kMinTileBytes && columns * most_lanes > kWarp &&
         args.samples * most_slices * ceil_div(packs, columns) <
             int64_t{2} * device.multiprocessors) {
    columns /= 2;
  }
  plan.tiles = ceil_div(packs, columns);
  plan.columns = std::min(packs, ceil_div(packs, 2 * plan.tiles) * 2);
  plan.column_fraction = ceil_div(1 << 16, plan.columns);
  plan.lanes = std::min<int64_t>({kBlockThreads / plan.columns, most_lanes, args.positions});
  plan.step_stride = plan.lanes * args.channels;

  const int64_t most =
      ceil_div(plan.length, int64_t{plan.lanes} * device.tuning.channels_last_steps);
  cut_slices(plan, args.samples * plan.tiles, plan.lanes, std::min(most, most_slices),
             int64_t{resident_threads} / kBlockThreads * device.multiprocessors);

  const int threads = whole_warps(int64_t{plan.columns} * plan.lanes);
  const unsigned mergers = std::clamp(threads / (plan.columns * plan.packing.size), 1, kWarp);
  plan.log2_mergers = std::bit_width(mergers) - 1;
  plan.launch = {args.samples * plan.slices * plan.tiles, threads, 1,
                 kStagedValues * kStageStride * accumulator_bytes(plan.packing)};
}

void plan_contiguous(ChannelPlan& plan, const ChannelArguments& args, int resident_threads,
                     const Device& device) {
  const bool over_batch = args.reduction != Reduction::Group;
  plan.series = over_batch ? args.channels : args.samples * args.channels / plan.series_channels;
  plan.series_stride = plan.series_channels * args.positions;
  plan.run_stride = over_batch ? args.channels * args.positions : args.positions;
  plan.run_packs = args.positions / plan.packing.size;
  plan.length = (over_batch ? args.samples : plan.series_channels) * plan.run_packs;

  const int team =
      team_of(std::clamp<int64_t>(ceil_div(plan.length, kTilePacks), 1, kContiguousThreads));
  ContiguousStep& step = plan.step;
  step.run_packs = std::min<int64_t>(plan.run_packs, kLongRun);
  step.runs = team / step.run_packs;
  step.packs = team % step.run_packs;
  step.offset = step.runs * plan.run_stride + int64_t{step.packs} * plan.packing.size;
  step.gap = plan.run_stride - args.positions;
  cut_slices(plan, plan.series, team,
             ceil_div(plan.length, int64_t{team} * device.tuning.contiguous_steps),
             int64_t{resident_threads} / team * device.multiprocessors);
  plan.launch = launch_teams(plan.series * plan.slices, team, device.tuning.row_block);
  plan.fused = plan.slices == 1 && plan.series == plan.groups && args.reduction != Reduction::Given;
}

bool worth_flattening(const ChannelArguments& args, bool backward) {
  constexpr int kMinSamples = 8;  // Or each column's partial sums would rival its data.
  if (args.channels_last || args.reduction == Reduction::Group) return false;
  const bool reduces = backward || args.reduction != Reduction::Given;
  if (args.positions > kMaxFlattened || (reduces && args.samples < kMinSamples)) return false;
  return widest_packing(args, args.channels * args.positions, /*columns_too=*/false).size >
         widest_packing(args, args.positions, /*columns_too=*/false).size;
}

}  // namespace

ChannelPlan plan_channels(ChannelArguments& args, bool backward, const Device& device) {
  const bool grouped = args.reduction == Reduction::Group;
  ChannelPlan plan;
  plan.groups = grouped ? args.samples * args.groups : args.channels;
  plan.group_elements = (grouped ? args.channels / args.groups : args.samples) * args.positions;
  if (worth_flattening(args, backward)) {
    plan.map_size = args.positions;
    plan.map_fraction = ceil_div(1 << kFractionBits, args.positions);
    args.channels *= args.positions;
    args.positions = std::exchange(args.samples, 1);
    args.channels_last = true;
  }
  plan.channels = args.channels;
  plan.group_channels = args.channels / args.groups;
  // With one position the layouts coincide, and a group's elements are adjacent.
  plan.channels_last = args.channels_last && !(grouped && args.positions == 1);
  plan.packing = widest_packing(args, plan.channels_last ? args.channels : args.positions,
                                /*columns_too=*/false);
  // Parameter gradients need sums by channel. Contiguous forward can sum a group at once.
  plan.series_channels = backward || plan.channels_last ? 1 : int64_t{plan.group_channels};
  const int resident_threads = backward ? kBackwardThreads : kForwardThreads;
  (plan.channels_last ? plan_channels_last : plan_contiguous)(plan, args, resident_threads, device);
  return plan;
}

Launch plan_channels_last_apply(const ChannelPlan& plan) {
  Launch launch = plan.launch;
  launch.shared_bytes = kChannelCoefficients * kMaxColumns * accumulator_bytes(plan.packing);
  return launch;
}

Launch plan_totals(int64_t totals, int64_t terms) {
  const int team = team_of(std::clamp<int64_t>(ceil_div(terms, kTilePacks), 1, kBlockThreads));
  return launch_teams(totals, team, kBlockThreads / 2);
}

ChannelsFirstPlan plan_channels_first(const ChannelsFirstArguments& args, const Device& device) {
  constexpr int kLaneChannels = 16;  // Fewer would not repay a lane's part in the reduction.
  constexpr int kMinColumns = 2;     // In backward, one for each of a lane's two sums.
  constexpr int kMaxParameterBytes = 24 * 1024;  // A block then stays within the default 48 KB.
  ChannelsFirstPlan plan{.packing = widest_packing(args, args.positions, /*columns_too=*/false),
                         .positions = args.positions};
  // They fix the order of a position's sums, and so depend on the channels alone.
  plan.lanes = std::bit_floor<uint64_t>(
      std::clamp<int64_t>(args.channels / kLaneChannels, kMinLanes, kWarp));
  plan.steps = ceil_div(args.channels, plan.lanes);

  // Narrower packs and blocks give each multiprocessor one, and two as long as accesses stay whole.
  if (plan.packing.size == 8 &&
      args.samples * args.positions < int64_t{8} * kMinColumns * device.multiprocessors) {
    plan.packing = {DType::Float32, 4};
  }
  const int size = plan.packing.size, pack_bytes = size * size_of(args.types.narrowest);
  const int64_t packs = args.samples * args.positions / size;
  int columns = std::min(kWarp, channels_first_threads(size) / plan.lanes);
  while (columns > kMinColumns &&
         ceil_div(packs, columns) <
             int64_t{columns * pack_bytes > kMinTileBytes ? 2 : 1} * device.multiprocessors) {
    columns /= 2;
  }

  // Room for four values for each position and two for each of its lanes, then the parameters.
  const int bytes = accumulator_bytes(plan.packing), height = std::max(plan.lanes, kWarp / columns);
  const int64_t parameter_bytes = 2 * args.channels * (bytes / size);
  plan.caches_parameters = parameter_bytes <= kMaxParameterBytes;
  plan.launch = {ceil_div(packs, columns), columns, height, (4 + 2 * height) * columns * bytes};
  if (plan.caches_parameters) plan.launch.shared_bytes += parameter_bytes;
  return plan;
}

}  // namespace warpnorm::cuda
