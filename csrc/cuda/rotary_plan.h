// The launch plans of the rotary kernels.
#pragma once

#include "cuda/divisor.h"
#include "cuda/plan.h"

namespace warpnorm::cuda {

// A thread's packs come in couples, each of which holds whole pairs of columns.
inline constexpr int kTileCouples = kTilePacks / 2;

struct RotaryPlan : TilePlan {
  Divisor inner, middle;  // The sizes that all operands' Rows share.
  Divisor head_blocks;    // Backward: sample_blocks, where a sample is a head of the weight.
};

RotaryPlan plan_rotary_forward(const RotaryArguments& args, const Device& device);
RotaryPlan plan_rotary_backward(const RotaryArguments& args, const Device& device);

}  // namespace warpnorm::cuda
