// The entry points of one instruction set's kernels.
#pragma once

#include "core/backend.h"

namespace warpnorm::cpu::WARPNORM_ISA {

void row_forward(const RowForward& args, Runtime& runtime);
void row_backward(const RowBackward& args, Runtime& runtime);
void channel_forward(const ChannelForward& args, Runtime& runtime);
void channel_backward(const ChannelBackward& args, Runtime& runtime);
void running_update(const RunningUpdate& args, Runtime& runtime);
void pointwise_forward(const PointwiseForward& args, Runtime& runtime);
void pointwise_backward(const PointwiseBackward& args, Runtime& runtime);

extern const Kernels kernels;

}  // namespace warpnorm::cpu::WARPNORM_ISA
