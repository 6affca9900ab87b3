#include "cuda/rotary_plan.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

namespace warpnorm::cuda {
namespace {

RotaryPlan plan_couples(const RotaryArguments& args, int64_t rows, int block) {
  if (args.width > int64_t{1} << 30) {  // The kernels number a row's columns in 32 bits.
    throw std::runtime_error(
        "warpnorm: on CUDA, rotary embedding takes heads of up to 2^30 columns");
  }
  const Packing packing =
      widest_packing(args, std::gcd(args.width, args.angles / 2), /*columns_too=*/true);
  // The tiles are planned for one pack of each couple.
  const int64_t columns = ceil_div(args.width, int64_t{2} * packing.size) * packing.size;
  const Rows& input = args.reads[kInput];
  RotaryPlan plan{plan_tiles(rows, columns, packing, kTileCouples, kBlockThreads,
                             std::min(block, kBlockThreads)),
                  input.sizes[0], input.sizes[1]};
  plan.packs *= 2;
  return plan;
}

}  // namespace

RotaryPlan plan_rotary_forward(const RotaryArguments& args, const Device& device) {
  return plan_couples(args, args.rows, device.tuning.row_block);
}

RotaryPlan plan_rotary_backward(const RotaryArguments& args, const Device& device) {
  const int64_t head_rows = args.rows / args.heads;
  RotaryPlan plan = plan_couples(args, head_rows, device.tuning.backward_block);
  plan.sample_rows = head_rows;
  plan.sets = gradient_sets(args, /*samples_too=*/true);
  make_persistent(plan, args.heads, device);
  plan.head_blocks = plan.sample_blocks;
  return plan;
}

}  // namespace warpnorm::cuda
