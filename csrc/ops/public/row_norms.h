// What the public norms over the last dimensions share.
#pragma once

#include "ops/checks.h"

namespace warpnorm::ops {

// How many of the last dimensions `normalized_shape` names.
int64_t row_dims(const Tensor& input, Shape normalized_shape);

double rms_eps(const Tensor& input, std::optional<double> eps);

// torch's rms_norm, unlike its other norms, takes a weight of any real type.
Tensor rms_weight(const Tensor& input, const OptionalTensor& weight);

// Results are contiguous, as torch's are, but channels-last input keeps its format.
Tensor in_format_of(const Tensor& input, const Tensor& result);

// Checks that the call's Sample operands broadcast to its input. Kernels take them in one shape,
// which ends in a whole row, and whose samples span adjacent dimensions. The usual ones are so
// already. Others are expanded, which copies nothing, and leaves autograd to sum their gradients.
void align_samples(Call& call);

// follow_autocast, after torch's layer_norm or rms_norm.
void choose_dtype(Call& call, OptionalType out_dtype = {});

}  // namespace warpnorm::ops
