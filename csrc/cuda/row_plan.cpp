#include "cuda/row_plan.h"

#include <algorithm>

namespace warpnorm::cuda {
namespace {

// The pack size decides the order of a row's sums, so it must not depend on where the row lies.
Packing row_packing(const RowArguments& args) {
  Packing packing = widest_packing(Arguments{.types = args.types}, args.width, false);
  packing.aligned = packs_evenly(args, packing.size, /*columns_too=*/true);
  return packing;
}

bool can_be_held(const TilePlan& plan) {
  return plan.packing.aligned && plan.packing.size > 1 && plan.tiles == 1;
}

}  // namespace

bool has_wide_columns(const RowArguments& args, const Packing& packing) {
  return size_of(packing.dtype) == 2 && std::ranges::any_of(args.reads, [&](const Array& each) {
           return each.data && each.extent == Extent::Column && each.dtype != packing.dtype;
         });
}

TilePlan plan_row_forward(const RowArguments& args, bool specialised, bool holds,
                          const Device& device) {
  const Tuning& tuning = device.tuning;
  const Packing packing = row_packing(args);
  const int max_team =
      row_forward_threads(specialised, args.centered, has_wide_columns(args, packing));
  TilePlan plan =
      plan_tiles(args.rows, args.width, packing, tuning.row_packs, max_team, tuning.row_block);
  Launch& launch = plan.launch;
  launch.blocks = plan.row_blocks;  // A team walks over all the tiles of its row.
  plan.held = holds && can_be_held(plan);
  if (!plan.held && packing.aligned) {
    const int tile_bytes =
        launch.threads_x * launch.threads_y * plan.packs * std::min(16, accumulator_bytes(packing));
    const int room = std::min(tuning.row_cache_kb * 1024, device.shared_bytes - kScratchBytes);
    plan.cached_tiles = std::min<int64_t>(plan.tiles, room / tile_bytes);
    launch.shared_bytes += plan.cached_tiles * tile_bytes;
  }
  return plan;
}

TilePlan plan_row_backward(const RowArguments& args, bool specialised, bool scales,
                           const Device& device) {
  const Packing packing = row_packing(args);
  int packs = std::min(row_backward_packs(specialised, scales, packing.size),
                       device.tuning.backward_elements / packing.size);
  // Fewer packs leave registers to read the next row ahead, but not at the price of a second pass.
  if (packing.size > 1 && args.width <= int64_t{kTilePacks} * packing.size * kBackwardThreads) {
    packs = std::min(packs, kTilePacks);
  }
  // Room for each shared gradient, wanted or not, which must not change a row's bits. A specialised
  // step also keeps its weight there.
  const int shared = std::ranges::count_if(args.reads, [](const Array& each) {
    return each.data && (each.extent == Extent::Column || each.extent == Extent::Sample);
  });
  const int room = specialised ? (args.centered ? 3 : 2) : std::max(1, shared);
  const int thread_bytes = room * packs * accumulator_bytes(packing);
  const int max_threads = std::min(
      kBackwardThreads, (device.shared_bytes - kScratchBytes) / thread_bytes / kWarp * kWarp);
  TilePlan plan = plan_tiles(args.rows / args.samples, args.width, packing, packs, max_threads,
                             std::min(device.tuning.backward_block, max_threads));
  // The kernel that reads ahead works on all its packs. One of zeros is worth it, as at width 768.
  plan.held =
      specialised && can_be_held(plan) && packs == kTilePacks && plan.packs >= kTilePacks - 1;
  if (plan.held) {
    plan.packs = kTilePacks;
    plan.weight_slots = whole_warps(plan.launch.threads_x);
    plan.launch.shared_bytes += plan.weight_slots * plan.packs * accumulator_bytes(packing);
  }
  plan.sample_rows = args.rows / args.samples;
  plan.sets = gradient_sets(args, /*samples_too=*/!args.sample_per_row);
  make_persistent(plan, args.samples, device);
  return plan;
}

}  // namespace warpnorm::cuda
