#include "cpu/kernels/cpu_kernels.h"

namespace warpnorm::cpu::WARPNORM_ISA {

constinit const Kernels kernels = {{row_forward, row_backward},
                                   {channels_first_forward, channels_first_backward},
                                   {channel_forward, channel_backward},
                                   {pointwise_forward, pointwise_backward},
                                   running_update,
                                   {rotary_forward, rotary_backward},
                                   {loss_forward, loss_backward}};

}  // namespace warpnorm::cpu::WARPNORM_ISA
