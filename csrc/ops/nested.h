// Nested tensors, jagged or strided, reach the kernels as the dense tensors that they consist of.
#pragma once

#include <functional>

#include "ops/tensors.h"

namespace warpnorm::ops {

// An op on a tensor and an optional partner of its shape. Its second result may be absent.
using DenseOp = std::function<Pair(const Tensor& input, const Tensor& partner)>;

// Applies an op that needs the last `dims` dimensions whole, and nests its results as `input` is.
Pair map_nested(const Tensor& input, const char* partner_name, const Tensor& partner, int64_t dims,
                const DenseOp& op);

}  // namespace warpnorm::ops
