// Stands in for csrc/cuda/platform.cuh, so that g++ can compile the kernels. The types and the half
// conversions are the toolkit's own.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <tuple>

#include "emulator.h"

#undef __launch_bounds__
#define __launch_bounds__(...)
#define WARPNORM_DEVICE inline __attribute__((always_inline))

// ---- Intrinsics ----

using host_runner::blockDim;
using host_runner::blockIdx;
using host_runner::threadIdx;
using std::erfc;
using std::exp2;
using std::fabs;
using std::fma;

inline float rsqrt(float x) { return 1 / std::sqrt(x); }
inline double rsqrt(double x) noexcept { return 1 / std::sqrt(x); }
inline float __fdividef(float a, float b) { return std::fabs(b) > 0x1p126f ? a * 0 : a / b; }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
// This is how kernels first use float and bfloat16 data, so here a GPU would wait for its loads.
WARPNORM_DEVICE float __uint_as_float(unsigned x) {
  host_runner::bytes_in_flight = 0;
  return std::bit_cast<float>(x);
}

inline bool __syncthreads_or(bool vote, int line = __builtin_LINE()) {
  return host_runner::meet_block(vote, line);
}
inline void __syncthreads(int line = __builtin_LINE()) { host_runner::meet_block(false, line); }

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  const uint64_t* offers = host_runner::meet_warp(mask, bits, line * 32 + distance);
  std::memcpy(&value, &offers[host_runner::lane() ^ distance], sizeof value);
  return value;
}

inline bool __any_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  const uint64_t* offers = host_runner::meet_warp(mask, vote, line * 32);
  return std::find(offers, offers + 32, 1) != offers + 32;
}

// ---- The runtime's calls that take a kernel, as better matches than the toolkit's templates ----

template <typename... Params>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Params...), cudaFuncAttribute, int bytes) {
  return host_runner::allow_shared_bytes(reinterpret_cast<const void*>(kernel), bytes);
}

template <typename... Params>
cudaError_t cudaLaunchKernel(void (*kernel)(Params...), dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t) {
  const std::tuple<Params...> values{*static_cast<Params*>(*arguments++)...};
  return host_runner::run_grid(reinterpret_cast<const void*>(kernel), grid, block, shared_bytes,
                               [&] { std::apply(kernel, values); });
}

// ---- Memory ----

namespace warpnorm::cuda {

template <typename T>
WARPNORM_DEVICE T load(const T* address) {
  host_runner::check_access(address, sizeof(T), alignof(T), /*write=*/false);
  return *address;
}

template <typename T>
WARPNORM_DEVICE void store(T* address, T value) {
  host_runner::check_access(address, sizeof(T), alignof(T), /*write=*/true);
  *address = value;
}

template <typename T>
WARPNORM_DEVICE T* shared_memory(int offset = 0) {
  host_runner::bytes_in_flight = 0;  // Storing loaded data here is a use too.
  return reinterpret_cast<T*>(host_runner::shared + offset);
}

}  // namespace warpnorm::cuda
