// Two ops of another extension: one built on warpnorm's ops, one on its CUDA reductions.
#include <ATen/TensorOperators.h>
#include <torch/library.h>
#include <warpnorm/warpnorm.h>

// The modulated LayerNorm of diffusion Transformers. Its gradient comes from warpnorm's.
static at::Tensor modulate(const at::Tensor& x, const at::Tensor& scale, const at::Tensor& shift) {
  return warpnorm::layer_norm(x, {x.size(-1)}) * (1 + scale) + shift;
}

TORCH_LIBRARY(example, library) {
  library.def("modulate(Tensor x, Tensor scale, Tensor shift) -> Tensor", modulate);
  library.def("row_deviation(Tensor x) -> Tensor");
}

#ifdef WITH_CUDA
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

cudaError_t launch_row_deviation(const float* x, float* deviation, int64_t rows, int64_t width,
                                 cudaStream_t stream);

static at::Tensor row_deviation(const at::Tensor& x) {
  TORCH_CHECK(x.dim() == 2 && x.numel() > 0, "expected a non-empty matrix, but got ", x.sizes());
  TORCH_CHECK(x.size(0) <= INT32_MAX, x.size(0), " rows are more than a grid holds");
  const c10::cuda::CUDAGuard guard(x.device());
  const at::Tensor rows = x.contiguous(), deviation = x.new_empty({x.size(0)});
  C10_CUDA_CHECK(launch_row_deviation(rows.const_data_ptr<float>(), deviation.data_ptr<float>(),
                                      x.size(0), x.size(1), c10::cuda::getCurrentCUDAStream()));
  return deviation;
}

TORCH_LIBRARY_IMPL(example, CUDA, library) { library.impl("row_deviation", row_deviation); }
#endif
