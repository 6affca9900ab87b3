#include "cuda/column_sums.cuh"
#include "cuda/launch.cuh"

namespace warpnorm::cuda {
namespace {

constexpr int kLanes = 16;

// partials is [results][rows][width]. The first `each` results go to `first`, any others to
// `second`. A block takes 32 columns of one result. Each warp sums some of the rows, in double.
template <typename Acc>
__global__ void __launch_bounds__(kWarp* kLanes)
    column_sums_kernel(int64_t first_block, const Acc* partials, int64_t rows, int64_t width,
                       int64_t each, Array first, Array second) {
  const int64_t block = first_block + blockIdx.x, across = ceil_div(width, kWarp);
  const int64_t result = each == 1 ? block >= across : block / across;
  const int64_t column = (block - result * across) * kWarp + threadIdx.x;

  double total = 0;
  if (column < width) {
    const Acc* terms = partials + result * rows * width + column;
#pragma unroll 8
    for (int64_t row = threadIdx.y; row < rows; row += kLanes) total += load(terms + row * width);
  }
  double* totals = shared_memory<double>() + threadIdx.x;
  totals[threadIdx.y * kWarp] = total;
  __syncthreads();
  if (threadIdx.y > 0 || column >= width) return;
  for (unsigned warp = 1; warp < blockDim.y; ++warp) total += totals[warp * kWarp];
  write_scalar(result < each ? first : second,
               (result < each ? result : result - each) * width + column, static_cast<Acc>(total));
}

}  // namespace

template <typename Acc>
void finish_column_sums(const Arguments& args, const GradientSets& sets, const Acc* partials,
                        int64_t row_blocks, int64_t width, const Runtime& runtime,
                        int64_t samples) {
  for (int slot = 0; slot < kGradients; ++slot) {
    if (sets.of[slot] < 0) continue;
    const Acc* terms = partials + sets.of[slot] * row_blocks * width;
    const Array first = args.writes[slot];
    // Neighbours of one extent share a launch.
    const bool both = slot + 1 < kGradients && sets.of[slot + 1] >= 0 &&
                      args.writes[slot + 1].extent == first.extent;
    const Array second = both ? Array(args.writes[++slot]) : Array{};
    const int64_t each = first.extent == Extent::Sample ? samples : 1, rows = row_blocks / each;
    const int lanes = std::min<int64_t>(rows, kLanes);
    const Launch shape{(both ? 2 : 1) * each * ceil_div(width, kWarp), kWarp, lanes,
                       lanes * kWarp * int{sizeof(double)}};
    launch<column_sums_kernel<Acc>>(shape, runtime, terms, rows, width, each, first, second);
  }
}

template void finish_column_sums(const Arguments&, const GradientSets&, const float*, int64_t,
                                 int64_t, const Runtime&, int64_t);
template void finish_column_sums(const Arguments&, const GradientSets&, const double*, int64_t,
                                 int64_t, const Runtime&, int64_t);

}  // namespace warpnorm::cuda
