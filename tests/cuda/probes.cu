// Small kernels for the host runner: users of the public reduction header, and deliberate mistakes.
#include <cuda_pipeline_primitives.h>

#include "warpnorm/reduce.cuh"

using namespace warpnorm;

#define PROBE(name) extern "C" __global__ void name(const float* rows, int width, float* results)

extern __shared__ __align__(16) float dynamic[];

// Each team reduces a row, and each thread reports {sum, mean, variance, inverse RMS}.
template <bool Warp>
__device__ __forceinline__ void reduce(const float* rows, int width, float* results) {
  const float* row = rows + threadIdx.y * width;
  const auto sums_about = [&](float pivot) {
    Sums<float> sums;
    for (int i = threadIdx.x; i < width; i += blockDim.x) sums.add(row[i] - pivot);
    return sums;
  };
  const Sums<float> own = sums_about(0);
  const int lanes = blockDim.x;
  __shared__ float scratch[kReduceScratch];
  const auto stats = Warp ? warp_mean_variance(width, sums_about, lanes)
                          : block_mean_variance(width, scratch, sums_about);
  float* result = results + 4 * (threadIdx.y * blockDim.x + threadIdx.x);
  result[0] = Warp ? warp_sum(own.values, lanes) : block_sum(own.values, scratch);
  result[1] = stats.mean();
  result[2] = stats.variance;
  const float eps = fabsf(row[0]) < 1e-15f ? 0 : 0.5f;  // None, to show what tiny rows give.
  result[3] = Warp ? warp_inverse_rms(own.squares, width, eps, lanes)
                   : block_inverse_rms(own.squares, width, eps, scratch);
}

PROBE(warp) { reduce<true>(rows, width, results); }
PROBE(block) { reduce<false>(rows, width, results); }

// ---- Right or wrong as `width` is 64 or not: each swaps the values of neighbouring threads ----

PROBE(swap_in_shared) {
  dynamic[threadIdx.x] = rows[threadIdx.x];
  if (width == 64) __syncwarp();
  results[4 * threadIdx.x] = dynamic[threadIdx.x ^ 1];
}

PROBE(swap_in_global) {
  results[4 * threadIdx.x + 1] = rows[threadIdx.x];
  if (width == 64) __syncwarp();
  results[4 * threadIdx.x] = results[4 * (threadIdx.x ^ 1) + 1];
}

// Two groups of copies, of which the first is read. Other widths leave out one step each.
PROBE(swap_by_copy) {
  __pipeline_memcpy_async(dynamic + threadIdx.x, rows + threadIdx.x, sizeof(float));
  if (width != 65) __pipeline_commit();
  __pipeline_memcpy_async(dynamic + 32 + threadIdx.x, rows + 32 + threadIdx.x, sizeof(float));
  __pipeline_commit();
  if (width == 66) __syncwarp();
  if (width != 67) __pipeline_wait_prior(1);
  if (width != 66) __syncwarp();
  results[4 * threadIdx.x] = dynamic[threadIdx.x ^ 1];
  __pipeline_wait_prior(0);
}

// ---- Always wrong ----

PROBE(divergent_barrier) {
  if (threadIdx.x < 32) __syncthreads();
}

PROBE(two_barriers) {
  if (threadIdx.x < 32) {
    asm volatile("bar.sync 0;  // The comments keep the compiler from merging the two.");
  } else {
    asm volatile("bar.sync 0;  // The other.");
  }
}

PROBE(divergent_shuffle) {
  if (threadIdx.x != 5) results[threadIdx.x] = warp_sum(rows[0]);
}

PROBE(overwrite_before_read) {
  results[threadIdx.x] = dynamic[0];
  if (threadIdx.x == 63) dynamic[0] = 1;
}

PROBE(misaligned_load) {
  *reinterpret_cast<float4*>(results) = *reinterpret_cast<const float4*>(rows + 1);
}

PROBE(misaligned_shared) {
  *reinterpret_cast<float4*>(results) = *reinterpret_cast<float4*>(dynamic + width / 64);
}

PROBE(read_past_the_end) { results[0] = rows[width]; }
PROBE(write_to_input) { *const_cast<float*>(rows) = 0; }
PROBE(shared_overrun) { dynamic[width] = 0; }
PROBE(unwritten_shared) { results[0] = dynamic[0]; }

PROBE(stale_cache) {
  results[threadIdx.x] = 1;
  __syncthreads();
  results[64 + threadIdx.x] = __ldg(results + (threadIdx.x ^ 1));
}

// ---- Others ----

PROBE(local_array) {
  float reversed[64];
  for (int i = 0; i < width; ++i) reversed[width - 1 - i] = rows[i];
  results[4 * threadIdx.x] = reversed[threadIdx.x];
}

// Which space a pointer is in is known only at run time.
PROBE(generic_address) {
  dynamic[threadIdx.x] = -rows[threadIdx.x];
  const float* source = threadIdx.x % 2 ? rows : dynamic;
  results[4 * threadIdx.x] = source[threadIdx.x];
}

#if __CUDA_ARCH__ >= 1000
constexpr int kBound = 64;
#else
constexpr int kBound = 128;
#endif

extern "C" __global__ void __launch_bounds__(kBound) bounded(const float*, int, float* results) {
  results[0] = blockDim.x;
}
