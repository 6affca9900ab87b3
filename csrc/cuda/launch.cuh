// The host side of a launch: the device's limits, and checked calls of the CUDA runtime.
#pragma once

#include <algorithm>
#include <mutex>
#include <stdexcept>
#include <string>

#include "core/backend.h"
#include "cuda/plan.h"
#include "cuda/platform.cuh"

namespace warpnorm::cuda {

inline constexpr int kMaxDevices = 128;  // torch's device index is a signed byte.

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or torch would report it again after its own next launch.
  throw std::runtime_error(std::string("warpnorm: could not ") + action + ": " +
                           cudaGetErrorString(status));
}

inline const Device& device_of(const Runtime& runtime) {
  static Device devices[kMaxDevices];
  static std::once_flag known[kMaxDevices];
  Device& device = devices[runtime.device];
  std::call_once(known[runtime.device], [&] {
    const auto attribute = [&](cudaDeviceAttr which) {
      int value = 0;
      check(cudaDeviceGetAttribute(&value, which, runtime.device), "query the CUDA device");
      return value;
    };
    device.multiprocessors = attribute(cudaDevAttrMultiProcessorCount);
    device.shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    device.max_blocks = attribute(cudaDevAttrMaxGridDimX);
    device.tuning = tuning_from_environment();
  });
  return device;
}

// Runs Kernel(first_block, params...) on the runtime's stream. A kernel's block index is
// first_block + blockIdx.x, so that a grid too long for one launch can take several.
template <auto Kernel, typename... Params>
void launch(const Launch& shape, const Runtime& runtime, Params... params) {
  constexpr int kDefaultSharedBytes = 48 * 1024;
  const Device& device = device_of(runtime);
  void (*const kernel)(int64_t, Params...) = Kernel;
  if (shape.shared_bytes > kDefaultSharedBytes) {
    static std::once_flag raised[kMaxDevices];
    std::call_once(raised[runtime.device], [&] {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 device.shared_bytes),
            "reserve CUDA shared memory");
    });
  }
  for (int64_t first_block = 0; first_block < shape.blocks; first_block += device.max_blocks) {
    const dim3 grid(std::min(shape.blocks - first_block, device.max_blocks));
    void* arguments[] = {&first_block, &params...};
    check(cudaLaunchKernel(kernel, grid, dim3(shape.threads_x, shape.threads_y), arguments,
                           shape.shared_bytes, static_cast<cudaStream_t>(runtime.stream)),
          "launch a CUDA kernel");
  }
}

}  // namespace warpnorm::cuda
