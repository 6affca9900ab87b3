// Stands in for libcudart, under nvcc's own host code. These functions are hidden, so that torch's
// real runtime is neither used nor displaced.
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <map>

#include "emulator/device.h"

namespace {

using host_runner::settings;

// By the address of each kernel's host function. Static constructors fill it.
std::map<const void*, std::string>& names() {
  static std::map<const void*, std::string> registered;
  return registered;
}

const host_runner::Kernel& kernel_of(const void* function) {
  return host_runner::kernel_named(names().at(function));
}

}  // namespace

extern "C" {

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t) {
  const bool launched = host_runner::launch(kernel_of(function), {grid.x, grid.y, grid.z},
                                            {block.x, block.y, block.z}, shared_bytes, arguments);
  return launched ? cudaSuccess : cudaErrorInvalidConfiguration;
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  const bool set = attribute == cudaFuncAttributeMaxDynamicSharedMemorySize &&
                   host_runner::allow_shared_bytes(kernel_of(function), value);
  return set ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const std::map<cudaDeviceAttr, int> values = {
      {cudaDevAttrComputeCapabilityMajor, settings.capability / 10},
      {cudaDevAttrComputeCapabilityMinor, settings.capability % 10},
      {cudaDevAttrMultiProcessorCount, settings.multiprocessors},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, settings.shared_bytes},
      {cudaDevAttrMaxGridDimX, settings.max_blocks},
  };
  if (!values.contains(attribute)) return cudaErrorNotSupported;
  *value = values.at(attribute);
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorNotSupported ? "not emulated" : "outside the device's limits";
}

// ---- What nvcc's generated code calls ----

void __cudaRegisterFunction(void**, const char* function, char*, const char* name, int, uint3*,
                            uint3*, dim3*, dim3*, int*) {
  names()[function] = name;
}

void** __cudaRegisterFatBinary(void*) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
char __cudaInitModule(void**) { return 1; }

// Each kernel's stub for <<<...>>> links to these, but launch.cuh never calls a stub.
cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void*) { std::abort(); }
cudaError_t __cudaGetKernel(void*, const void*) { std::abort(); }
cudaError_t __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, cudaStream_t) { std::abort(); }

}  // extern "C"
