#include "cpu/kernels/kernels.h"

namespace warpnorm::cpu::WARPNORM_ISA {

constinit const Kernels kernels = {row_forward,       row_backward,   channel_forward,
                                   channel_backward,  running_update, pointwise_forward,
                                   pointwise_backward};

}  // namespace warpnorm::cpu::WARPNORM_ISA
