#include "cuda/kernels.h"

namespace warpnorm::cuda {

const Kernels kernels = {
    .row_forward = row_forward,
    .row_backward = row_backward,
    .channel_forward = channel_forward,
    .channel_backward = channel_backward,
    .running_update = running_update,
    .pointwise_forward = pointwise_forward,
    .pointwise_backward = pointwise_backward,
};

}  // namespace warpnorm::cuda
