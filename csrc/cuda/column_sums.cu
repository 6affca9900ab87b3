#include "cuda/column_sums.cuh"
#include "cuda/launch.cuh"

namespace warpnorm::cuda {
namespace {

// A block takes 32 columns of one set. Each warp sums some of the rows, in double.
template <typename Acc>
__global__ void __launch_bounds__(32 * kColumnSumLanes)
    column_sums_kernel(int64_t first_block, const Acc* partials, int64_t rows, int64_t width,
                       Array first, Array second) {
  const int64_t block = first_block + blockIdx.x, set_blocks = ceil_div(width, 32);
  const int set = block >= set_blocks;
  const int64_t column = (block - set * set_blocks) * 32 + threadIdx.x;

  double total = 0;
  if (column < width) {
    const Acc* terms = partials + set * rows * width + column;
#pragma unroll 8
    for (int64_t row = threadIdx.y; row < rows; row += kColumnSumLanes) {
      total += load(terms + row * width);
    }
  }
  double* totals = shared_memory<double>() + threadIdx.x;
  totals[threadIdx.y * 32] = total;
  __syncthreads();
  if (threadIdx.y > 0 || column >= width) return;
  for (unsigned warp = 1; warp < blockDim.y; ++warp) total += totals[warp * 32];
  write_scalar(set == 0 ? first : second, column, static_cast<Acc>(total));
}

}  // namespace

template <typename Acc>
void finish_column_sums(const Acc* partials, int64_t row_blocks, int64_t width, Array first,
                        Array second, const Runtime& runtime) {
  if (!first.data) std::swap(first, second);
  launch<column_sums_kernel<Acc>>(plan_column_sums(second.data ? 2 : 1, row_blocks, width), runtime,
                                  partials, row_blocks, width, first, second);
}

template void finish_column_sums(const float*, int64_t, int64_t, Array, Array, const Runtime&);
template void finish_column_sums(const double*, int64_t, int64_t, Array, Array, const Runtime&);

}  // namespace warpnorm::cuda
