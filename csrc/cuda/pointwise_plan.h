// The launch plan of the pointwise kernels, for either direction.
#pragma once

#include "cuda/plan.h"

namespace warpnorm::cuda {

TilePlan plan_pointwise(const PointwiseArguments& args, const Device& device);

}  // namespace warpnorm::cuda
