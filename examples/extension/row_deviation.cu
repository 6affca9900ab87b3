// deviation[row] = sqrt(variance(x[row])), with a block to each contiguous row.
#include <warpnorm/reduce.cuh>

__global__ void row_deviation(const float* x, float* deviation, int64_t width) {
  __shared__ float scratch[warpnorm::kReduceScratch];
  const float* row = x + blockIdx.x * width;
  const auto stats = warpnorm::block_mean_variance(width, scratch, [&](float pivot) {
    warpnorm::Sums<float> sums;
    for (int64_t i = threadIdx.x; i < width; i += blockDim.x) sums.add(row[i] - pivot);
    return sums;
  });
  if (threadIdx.x == 0) deviation[blockIdx.x] = sqrtf(stats.variance);
}

cudaError_t launch_row_deviation(const float* x, float* deviation, int64_t rows, int64_t width,
                                 cudaStream_t stream) {
  row_deviation<<<rows, 256, 0, stream>>>(x, deviation, width);
  return cudaGetLastError();
}
