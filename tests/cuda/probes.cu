// Small kernels for the host runner: users of the public reduction header, and deliberate mistakes.
#include <map>

#include "cuda/launch.cuh"
#include "warpnorm/reduce.cuh"

namespace warpnorm::cuda {
namespace {

// Each team reduces a row, and each thread reports {sum, mean, variance, inverse RMS}.
template <bool Warp>
__global__ void reduce(int64_t, const float* rows, int width, float* results) {
  const float* row = rows + threadIdx.y * width;
  const auto sums_about = [&](float pivot) {
    Sums<float> sums;
    for (int i = threadIdx.x; i < width; i += blockDim.x) sums.add(load(row + i) - pivot);
    return sums;
  };
  const Sums<float> own = sums_about(0);
  const int lanes = blockDim.x;
  float* scratch = shared_memory<float>();
  const auto stats = Warp ? warp_mean_variance(width, sums_about, lanes)
                          : block_mean_variance(width, scratch, sums_about);
  float* result = results + 4 * (threadIdx.y * blockDim.x + threadIdx.x);
  store(result, Warp ? warp_sum(own.values, lanes) : block_sum(own.values, scratch));
  store(result + 1, stats.mean());
  store(result + 2, stats.variance);
  store(result + 3, Warp ? warp_inverse_rms(own.squares, width, 0.5f, lanes)
                         : block_inverse_rms(own.squares, width, 0.5f, scratch));
}

__global__ void divergent_barrier(int64_t, const float*, int, float*) {
  if (threadIdx.x < 32) __syncthreads();
}

__global__ void two_barriers(int64_t, const float*, int, float*) {
  if (threadIdx.x < 32) {
    __syncthreads();
  } else {
    __syncthreads();
  }
}

__global__ void divergent_shuffle(int64_t, const float*, int, float*) {
  if (threadIdx.x != 5) warp_sum(1.0f);
}

__global__ void misaligned_load(int64_t, const float* rows, int, float*) {
  load(reinterpret_cast<const float4*>(rows + 1));
}

__global__ void write_to_input(int64_t, const float* rows, int, float*) {
  store(const_cast<float*>(rows), 0.0f);
}

__global__ void shared_overrun(int64_t, const float*, int, float*) {
  shared_memory<float>()[kReduceScratch] = 0;
}

__global__ void unwritten_shared(int64_t, const float*, int, float* results) {
  store(results + threadIdx.x, shared_memory<float>()[0]);
}

struct NoRuntime final : Runtime {
  void* scratch(int64_t) override { return nullptr; }
  void parallel_for(int64_t, int64_t, Task, const void*) override {}
};

}  // namespace

// Runs one block. Returns the error, if there is one.
extern "C" [[gnu::visibility("default")]] const char* run_probe(const char* name, int threads_x,
                                                                int threads_y, int shared_bytes,
                                                                const float* rows, int width,
                                                                float* results) {
  using Launcher = void (*)(const Launch&, const Runtime&, const float*, int, float*);
  static const std::map<std::string, Launcher> probes = {
      {"warp", launch<reduce<true>>},
      {"block", launch<reduce<false>>},
      {"divergent_barrier", launch<divergent_barrier>},
      {"two_barriers", launch<two_barriers>},
      {"divergent_shuffle", launch<divergent_shuffle>},
      {"misaligned_load", launch<misaligned_load>},
      {"write_to_input", launch<write_to_input>},
      {"shared_overrun", launch<shared_overrun>},
      {"unwritten_shared", launch<unwritten_shared>},
  };
  using host_runner::Use;
  host_runner::forget_allowances();
  host_runner::allow(rows, sizeof(float) * threads_y * width, Use::Other, false);
  host_runner::allow(results, sizeof(float) * 4 * threads_x * threads_y, Use::Other, true);
  static std::string error;
  try {
    probes.at(name)({1, threads_x, threads_y, shared_bytes}, NoRuntime{}, rows, width, results);
    return nullptr;
  } catch (const std::runtime_error& caught) {
    error = caught.what();
    return error.c_str();
  }
}

}  // namespace warpnorm::cuda
