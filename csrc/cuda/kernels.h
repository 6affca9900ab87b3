// The entry points that make up cuda::kernels.
#pragma once

#include "core/backend.h"

namespace warpnorm::cuda {

void row_forward(const RowForward& args, Runtime& runtime);
void row_backward(const RowBackward& args, Runtime& runtime);
void channel_forward(const ChannelForward& args, Runtime& runtime);
void channel_backward(const ChannelBackward& args, Runtime& runtime);
void running_update(const RunningUpdate& args, Runtime& runtime);
void pointwise_forward(const PointwiseForward& args, Runtime& runtime);
void pointwise_backward(const PointwiseBackward& args, Runtime& runtime);

template <typename T>
T* scratch(Runtime& runtime, int64_t count) {
  return static_cast<T*>(runtime.scratch(count * sizeof(T)));
}

}  // namespace warpnorm::cuda
