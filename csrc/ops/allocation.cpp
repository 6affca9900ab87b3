#include "ops/allocation.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <sys/mman.h>

namespace warpnorm::ops {
namespace {

// Faulting in a fresh output 4 KB at a time takes several times as long as computing it.
Tensor with_huge_pages(Tensor tensor) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePage = size_t{2} << 20;
  if (tensor.is_cpu() && tensor.nbytes() >= 2 * kHugePage) {
    void* start = tensor.data_ptr();
    size_t bytes = tensor.nbytes();
    std::align(kHugePage, kHugePage, start, bytes);
    madvise(start, bytes - bytes % kHugePage, MADV_HUGEPAGE);
  }
#endif
  return tensor;
}

}  // namespace

Tensor allocate(const Tensor& like, c10::SymIntArrayRef shape, ScalarType dtype,
                at::MemoryFormat format) {
  // The direct calls here and below save two trips through the dispatcher.
  if (!like.is_cpu()) return at::empty_symint(shape, like.options().dtype(dtype), format);
  return with_huge_pages(
      at::detail::empty_cpu(C10_AS_INTARRAYREF_SLOW(shape), dtype, /*pin_memory=*/false, format));
}

Tensor allocate_like(const Tensor& like, ScalarType dtype) {
  return with_huge_pages(
      like.is_cpu() && like.is_contiguous()
          ? Tensor(at::detail::empty_strided_cpu(like.sizes(), like.strides(), dtype))
          : at::empty_like(like, like.options().dtype(dtype)));
}

}  // namespace warpnorm::ops
