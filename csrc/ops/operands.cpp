#include "ops/operands.h"

#include <ATen/EmptyTensor.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <sys/mman.h>

namespace warpnorm::ops {
namespace {

DType dtype_of(ScalarType dtype) {
  switch (dtype) {
    case at::kBFloat16:
      return DType::BFloat16;
    case at::kHalf:
      return DType::Float16;
    case at::kDouble:
      return DType::Float64;
    default:
      return DType::Float32;
  }
}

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

// Merges the outer dimensions wherever their strides allow, and succeeds if at most three remain.
std::optional<Rows> describe(const Tensor& tensor, int64_t dims) {
  if (!tensor.defined()) return Rows{};
  if (contiguous_dims(tensor) < dims) return std::nullopt;
  const Array array = array_of(tensor);
  Rows rows{array.data, array.dtype};
  int64_t sizes[3] = {1, 1, 1};
  int used = 0;
  for (int64_t d = tensor.dim() - dims - 1; d >= 0; --d) {
    if (tensor.size(d) == 1) continue;
    if (used == 0 || tensor.stride(d) != rows.strides[used - 1] * sizes[used - 1]) {
      if (used == 3) return std::nullopt;
      rows.strides[used++] = tensor.stride(d);
    }
    sizes[used - 1] *= tensor.size(d);
  }
  if (used > 1) std::copy_n(sizes, 2, rows.sizes);
  return rows;
}

}  // namespace

void check_storage(const char* name, const Tensor& tensor) {
  using c10::DispatchKey;
  // These stand for other tensors, or for none, and their own storage is never read.
  constexpr c10::DispatchKeySet kWrappers(
      {DispatchKey::Python, DispatchKey::ZeroTensor, DispatchKey::Functionalize,
       DispatchKey::FuncTorchGradWrapper, DispatchKey::FuncTorchBatched});
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (impl.key_set().has_any(kWrappers)) {
    if (const auto* batched = at::functorch::maybeGetBatchedImpl(tensor)) {
      check_storage(name, batched->value());
    }
    return;
  }
  const c10::Storage& storage = impl.unsafe_storage();
  if (!storage || !(impl.is_cpu() || impl.is_cuda())) return;
  int64_t last = impl.storage_offset();
  const at::IntArrayRef sizes = impl.sizes(), strides = impl.strides();
  for (size_t d = 0; d < sizes.size(); ++d) last += (sizes[d] - 1) * strides[d];
  const size_t needed = (last + 1) * impl.itemsize();
  TORCH_CHECK(impl.numel() == 0 || needed <= storage.nbytes(), "warpnorm: the storage of ", name,
              " has been freed or shrunk: it has ", storage.nbytes(), " bytes, but shape ", sizes,
              " needs ", needed);
}

OperandCheck::OperandCheck(const char* name, const Tensor& input)
    : input_name_(name), input_(input), narrowest_name_(name), narrowest_(input.scalar_type()) {
  TORCH_CHECK(input.defined(), "warpnorm: ", name, " must be a tensor");
  check_dense(name, input);
  check_storage(name, input);
  result(name, input.scalar_type());
}

void OperandCheck::place(const char* name, const Tensor& tensor, c10::SymIntArrayRef shape) const {
  check_dense(name, tensor);
  check_storage(name, tensor);
  TORCH_CHECK(tensor.device() == input_.device(), "warpnorm: ", name, " is on ", tensor.device(),
              ", but ", input_name_, " is on ", input_.device());
  TORCH_CHECK(tensor.sym_sizes() == shape, "warpnorm: expected ", name, " of shape ", shape,
              " for ", input_name_, " of shape ", input_.sym_sizes(), ", but got ",
              tensor.sym_sizes());
}

void OperandCheck::admit(const char* name, ScalarType dtype) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf || dtype == at::kDouble,
      "warpnorm: ", name, " must be Float, BFloat16, Half or Double, but is ", dtype);
  if (narrowest_ == at::kFloat && dtype != at::kDouble && dtype != at::kFloat) {
    narrowest_ = dtype;
    narrowest_name_ = name;
  }
  TORCH_CHECK(dtype == narrowest_ || dtype == accumulator_type(narrowest_), "warpnorm: ", name,
              " is ", dtype, ", but ", narrowest_name_, " is ", narrowest_,
              "; a call may mix Float with one half type, and Double with nothing");
}

OperandCheck& OperandCheck::full_size(const char* name, const Tensor& tensor,
                                      c10::SymIntArrayRef shape) {
  if (!tensor.defined()) return *this;
  place(name, tensor, shape);
  return result(name, tensor.scalar_type());
}

OperandCheck& OperandCheck::parameter(const char* name, const Tensor& tensor,
                                      c10::SymIntArrayRef shape) {
  if (!tensor.defined()) return *this;
  place(name, tensor, shape);
  admit(name, tensor.scalar_type());
  return *this;
}

OperandCheck& OperandCheck::statistics(const Tensor& stats, c10::SymIntArrayRef shape) {
  const ScalarType expected = accumulator_type(narrowest_);
  TORCH_CHECK(stats.defined() && stats.scalar_type() == expected, "warpnorm: stats must be ",
              expected, ", but is ", stats.scalar_type());
  place("stats", stats, shape);
  return *this;
}

OperandCheck& OperandCheck::result(const char* name, std::optional<ScalarType> dtype) {
  if (!dtype) return *this;
  admit(name, *dtype);
  any_full_size_float_ |= *dtype == at::kFloat;
  return *this;
}

Types OperandCheck::types() const {
  return {dtype_of(narrowest_), any_full_size_float_ && narrowest_ != at::kFloat};
}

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

Tensor allocate_gradient(const Tensor& parameter, bool wanted) {
  if (!wanted || !parameter.defined()) return {};
  return allocate(parameter, parameter.sym_sizes(), parameter.scalar_type());
}

bool has_work(const Tensor& input, std::initializer_list<Tensor> sums) {
  if (input.is_meta()) return false;
  if (input.numel() != 0) return true;
  for (const Tensor& sum : sums) {
    if (sum.defined()) sum.zero_();
  }
  return false;
}

int64_t contiguous_dims(const Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor.dim();
  int64_t d = tensor.dim() - 1;
  for (int64_t stride = 1; d >= 0 && (tensor.size(d) == 1 || tensor.stride(d) == stride); --d) {
    stride *= tensor.size(d);
  }
  return tensor.dim() - 1 - d;
}

Array array_of(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  // Asking for a mutable pointer would make a copy-on-write input copy itself.
  void* data = const_cast<void*>(tensor.const_data_ptr());
  // A kernel would take it for an absent operand.
  TORCH_CHECK(data, "warpnorm: a tensor of shape ", tensor.sizes(), " has no data in its storage");
  return {data, dtype_of(tensor.scalar_type())};
}

Array Layouts::array(const Tensor& tensor, at::MemoryFormat format) {
  if (!tensor.defined() || tensor.is_contiguous(format)) return array_of(tensor);
  return array_of(copies_.emplace_back(tensor.contiguous(format)));
}

Rows Layouts::rows(const Tensor& tensor, int64_t dims) {
  if (const auto rows = describe(tensor, dims)) return *rows;
  // A broadcast, such as the gradient of a sum, needs only its distinct rows copied.
  Tensor distinct = tensor;
  for (int64_t d = 0; d < tensor.dim() - dims; ++d) {
    if (tensor.stride(d) == 0) distinct = distinct.narrow(d, 0, 1);
  }
  Tensor copy = distinct.contiguous().expand(tensor.sizes());
  if (!describe(copy, dims)) copy = copy.contiguous();
  return rows(copies_.emplace_back(std::move(copy)), dims);
}

Array Layouts::writable_array(const Tensor& tensor) {
  if (tensor.is_contiguous() && !tensor.is_neg()) {
    return {tensor.mutable_data_ptr(), dtype_of(tensor.scalar_type())};
  }
  return array_of(pending_.emplace_back(tensor, tensor.resolve_neg().contiguous()).second);
}

Rows Layouts::writable_rows(const Tensor& tensor, int64_t dims) {
  if (const auto rows = describe(tensor, dims)) return *rows;
  const Tensor copy = allocate(tensor, tensor.sym_sizes(), tensor.scalar_type());
  return rows(pending_.emplace_back(tensor, copy).second, dims);
}

void Layouts::write_back() const {
  for (const auto& [destination, copy] : pending_) destination.copy_(copy);
}

}  // namespace warpnorm::ops
