// Runs a kernel on a tensor's device.
#pragma once

#include <c10/core/DeviceGuard.h>

#include "core/backend.h"
#include "ops/tensors.h"

namespace warpnorm::ops {

// The dispatch key, besides CPU and Meta, that kernels are registered under. Without CUDA it is the
// catch-all, so that a CUDA tensor gets as far as the advice to rebuild.
c10::DispatchKey accelerator_key();

class TensorRuntime final : public Runtime {
 public:
  explicit TensorRuntime(const Tensor& input);

  const Kernels& kernels(Types types) const;
  void* scratch(int64_t bytes) override;
  void parallel_for(int64_t count, int64_t grain, Task task, const void* closure) override;

 private:
  const Tensor& input_;
  c10::OptionalDeviceGuard guard_;
  c10::SmallVector<Tensor, 3> scratch_;
};

template <typename Args>
void run_kernel(KernelPair<Args> Kernels::* family, bool backward, const Args& args,
                const Tensor& input) {
  TensorRuntime runtime(input);
  const KernelPair<Args>& pair = runtime.kernels(args.types).*family;
  (backward ? pair.backward : pair.forward)(args, runtime);
}

}  // namespace warpnorm::ops
