#include "ops/runtime.h"

#include <ATen/Parallel.h>
#include <torch/library.h>

#ifdef WARPNORM_WITH_CUDA
#include <c10/cuda/CUDAStream.h>
#endif

#include "cpu/select.h"
#include "ops/allocation.h"

namespace warpnorm::ops {

c10::DispatchKey accelerator_key() {
#ifdef WARPNORM_WITH_CUDA
  return c10::DispatchKey::CUDA;
#else
  return c10::DispatchKey::CompositeExplicitAutograd;
#endif
}

TensorRuntime::TensorRuntime(const Tensor& input) : input_(input) {
  if (input.is_cpu()) {
    threads = at::in_parallel_region() ? 1 : at::get_num_threads();
    return;
  }
  TORCH_CHECK_NOT_IMPLEMENTED(input.is_cuda(), "warpnorm has no kernels for ", input.device());
#ifdef WARPNORM_WITH_CUDA
  guard_.reset_device(input.device());
  device = input.get_device();
  stream = c10::cuda::getCurrentCUDAStream(input.get_device()).stream();
#else
  TORCH_CHECK(false, "warpnorm was built without CUDA, but got a tensor on ", input.device(),
              ". Rebuild it from its source folder, with nvcc on PATH: WARPNORM_CUDA=1 pip install"
              " --force-reinstall --no-deps --no-cache-dir .");
#endif
}

const Kernels& TensorRuntime::kernels(Types types) const {
#ifdef WARPNORM_WITH_CUDA
  if (input_.is_cuda()) return cuda::kernels;
#endif
  const cpu::KernelSet& set = cpu::selected();
  if (types.narrowest == DType::Float64) return *set.float64;
  return types.narrowest == DType::BFloat16 ? *set.bfloat16 : *set.kernels;
}

void* TensorRuntime::scratch(int64_t bytes) {
  return scratch_.emplace_back(allocate(input_, {bytes}, at::kByte)).data_ptr();
}

void TensorRuntime::parallel_for(int64_t count, int64_t grain, Task task, const void* closure) {
  at::parallel_for(0, count, grain, [&](int64_t begin, int64_t end) { task(closure, begin, end); });
}

TORCH_LIBRARY_FRAGMENT(warpnorm, library) {
  library.def("_cpu_kernels() -> str", [] { return cpu::selected().name; });
  library.def("_use_cpu_kernels(str name) -> ()",
              [](const std::string& name) { cpu::select(name); });
  library.def("_instruction_sets() -> str[]", [] {
    std::vector<std::string> names;
    for (const cpu::KernelSet& set : cpu::instruction_sets()) names.push_back(set.name);
    return names;
  });
}

}  // namespace warpnorm::ops
