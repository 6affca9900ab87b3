#include "cuda/plan.h"

#include <algorithm>
#include <bit>

namespace warpnorm::cuda {

bool packs_evenly(const Arguments& args, int size, bool columns_too) {
  const auto fits = [&](const Rows& operand) {
    const int64_t bytes = std::min<int64_t>(16, size * size_of(operand.dtype));
    const int64_t strides = operand.strides[0] | operand.strides[1] | operand.strides[2];
    return operand.extent == Extent::Key || (operand.extent == Extent::Column && !columns_too) ||
           (strides % size == 0 && reinterpret_cast<uintptr_t>(operand.data) % bytes == 0);
  };
  return std::ranges::all_of(args.reads, fits) && std::ranges::all_of(args.writes, fits);
}

Packing widest_packing(const Arguments& args, int64_t extent, bool columns_too) {
  const auto [narrowest, mixed] = args.types;
  if (narrowest == DType::Float64) return {DType::Float64, 1};
  const auto fits = [&](int size) {
    return extent % size == 0 && packs_evenly(args, size, columns_too);
  };
  if (narrowest != DType::Float32 && !mixed && fits(8)) return {narrowest, 8};
  return {DType::Float32, fits(4) ? 4 : 1};
}

int accumulator_bytes(const Packing& packing) {
  return packing.size * (packing.dtype == DType::Float64 ? 8 : 4);
}

GradientSets gradient_sets(const Arguments& args, bool samples_too) {
  GradientSets sets;
  for (int slot = 0; slot < kGradients; ++slot) {
    const Extent extent = args.writes[slot].extent;
    const bool summed = extent == Extent::Column || (samples_too && extent == Extent::Sample);
    sets.of[slot] = summed && args.writes[slot].data ? sets.count++ : -1;
  }
  return sets;
}

int whole_warps(int64_t threads) { return ceil_div(threads, kWarp) * kWarp; }

int team_of(int64_t threads) {
  return threads <= kWarp ? std::bit_ceil<uint64_t>(threads) : whole_warps(threads);
}

Launch launch_teams(int64_t teams, int team, int block) {
  const int per_warp = std::max(1, kWarp / team);
  const int per_block = std::clamp<int64_t>(block / team, 1, ceil_div(teams, per_warp) * per_warp);
  return {ceil_div(teams, per_block), team, per_block, kScratchBytes};
}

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

int64_t parts_for_whole_waves(int64_t tasks, int64_t fewest, int64_t wave) {
  return ceil_div(tasks * fewest, wave) * wave / tasks;
}

void make_persistent(TilePlan& plan, int64_t samples, const Device& device) {
  Launch& launch = plan.launch;
  const int threads = launch.threads_x * launch.threads_y;
  launch.shared_bytes += plan.sets.count * threads * plan.packs * accumulator_bytes(plan.packing);

  constexpr int kReservedBytes = 1024;  // The driver's share of each block's shared memory.
  const int resident =
      std::min(kBackwardThreads / threads,
               (device.shared_bytes + kReservedBytes) / (launch.shared_bytes + kReservedBytes));
  const int64_t parts =
      parts_for_whole_waves(samples * plan.tiles, ceil_div(plan.row_blocks, kMaxTerms),
                            int64_t{resident} * device.multiprocessors);
  plan.sample_blocks = std::min(plan.row_blocks, parts);
  plan.row_blocks = samples * plan.sample_blocks;
  launch.blocks = plan.row_blocks * plan.tiles;
}

}  // namespace warpnorm::cuda
