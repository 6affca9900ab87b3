// The entry points of one instruction set's kernels.
#pragma once

#include "core/backend.h"

namespace warpnorm::cpu::WARPNORM_ISA {

void row_forward(const RowArguments& args, Runtime& runtime);
void row_backward(const RowArguments& args, Runtime& runtime);
void channels_first_forward(const ChannelsFirstArguments& args, Runtime& runtime);
void channels_first_backward(const ChannelsFirstArguments& args, Runtime& runtime);
void channel_forward(const ChannelArguments& args, Runtime& runtime);
void channel_backward(const ChannelArguments& args, Runtime& runtime);
void pointwise_forward(const PointwiseArguments& args, Runtime& runtime);
void pointwise_backward(const PointwiseArguments& args, Runtime& runtime);
void rotary_forward(const RotaryArguments& args, Runtime& runtime);
void rotary_backward(const RotaryArguments& args, Runtime& runtime);
void running_update(const RunningUpdate& args, Runtime& runtime);
void loss_forward(const LossArguments& args, Runtime& runtime);
void loss_backward(const LossArguments& args, Runtime& runtime);

extern const Kernels kernels;

}  // namespace warpnorm::cpu::WARPNORM_ISA
