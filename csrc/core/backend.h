// The seam between the op layer and a set of kernels.
#pragma once

#include <cstdint>

#include "core/arguments.h"

namespace warpnorm {

// What the op layer lends a kernel for the length of one call.
class Runtime {
 public:
  using Task = void (*)(const void* closure, int64_t begin, int64_t end);

  // Uninitialised memory on the call's device, aligned to 64 bytes. Not for use inside a Task.
  virtual void* scratch(int64_t bytes) = 0;
  // Runs `task` on a partition of [0, count), on up to `threads` CPU threads.
  virtual void parallel_for(int64_t count, int64_t grain, Task task, const void* closure) = 0;

  int threads = 1;
  int device = 0;          // The CUDA device, already made current.
  void* stream = nullptr;  // Its current cudaStream_t.

 protected:
  ~Runtime() = default;
};

// One backend's kernels. They report a failure by throwing std::runtime_error.
template <typename Args>
struct KernelPair {
  void (*forward)(const Args&, Runtime&);
  void (*backward)(const Args&, Runtime&);
};

struct LossArguments;  // In core/loss.h.

struct Kernels {
  KernelPair<RowArguments> rows;
  KernelPair<ChannelsFirstArguments> channels_first;
  KernelPair<ChannelArguments> channels;
  KernelPair<PointwiseArguments> pointwise;
  void (*running_update)(const RunningUpdate&, Runtime&);
  KernelPair<RotaryArguments> rotary;
  KernelPair<LossArguments> loss;
};

namespace cuda {
extern const Kernels kernels;
}

}  // namespace warpnorm
