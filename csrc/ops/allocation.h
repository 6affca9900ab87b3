// Uninitialised memory for results.
#pragma once

#include "ops/tensors.h"

namespace warpnorm::ops {

// On the device of `like`.
Tensor allocate(const Tensor& like, c10::SymIntArrayRef shape, ScalarType dtype,
                at::MemoryFormat format = at::MemoryFormat::Contiguous);
// The same, with the shape of `like` and its order of dimensions in memory.
Tensor allocate_like(const Tensor& like, ScalarType dtype);

}  // namespace warpnorm::ops
