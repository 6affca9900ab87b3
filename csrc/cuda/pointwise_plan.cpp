#include "cuda/pointwise_plan.h"

namespace warpnorm::cuda {

TilePlan plan_pointwise(const PointwiseArguments& args, const Device& device) {
  const Packing packing = widest_packing(args, args.width, /*columns_too=*/true);
  // A small call is all latency, so it is spread over as many threads as possible.
  const bool small =
      args.rows * args.width / packing.size <= int64_t{device.multiprocessors} * kBackwardThreads;
  const int block = device.tuning.pointwise_block;
  const int packs = small ? 1 : device.tuning.pointwise_packs;
  TilePlan plan = plan_tiles(args.rows, args.width, packing, packs, block, block);
  plan.sets = gradient_sets(args);
  if (plan.sets.count > 0) make_persistent(plan, 1, device);
  return plan;
}

}  // namespace warpnorm::cuda
