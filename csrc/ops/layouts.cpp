#include "ops/layouts.h"

#include "ops/allocation.h"

namespace warpnorm::ops {
namespace {

// Merges the outer dimensions wherever their strides allow, and succeeds if at most three remain.
std::optional<Rows> rows_in_place(const Tensor& tensor, int64_t dims) {
  if (!tensor.defined()) return Rows{};
  if (contiguous_dims(tensor) < dims) return std::nullopt;
  Rows rows{array_of(tensor)};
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
  if (const auto rows = rows_in_place(tensor, dims)) return *rows;
  // A broadcast, such as the gradient of a sum, needs only its distinct rows copied.
  Tensor distinct = tensor;
  for (int64_t d = 0; d < tensor.dim() - dims; ++d) {
    if (tensor.stride(d) == 0) distinct = distinct.narrow(d, 0, 1);
  }
  Tensor copy = distinct.contiguous().expand(tensor.sizes());
  if (!rows_in_place(copy, dims)) copy = copy.contiguous();
  return rows(copies_.emplace_back(std::move(copy)), dims);
}

Array Layouts::writable_array(const Tensor& tensor) {
  if (tensor.is_contiguous() && !tensor.is_neg()) {
    return {tensor.mutable_data_ptr(), dtype_of(tensor.scalar_type())};
  }
  return array_of(pending_.emplace_back(tensor, tensor.resolve_neg().contiguous()).second);
}

Rows Layouts::writable_rows(const Tensor& tensor, int64_t dims) {
  if (const auto rows = rows_in_place(tensor, dims)) return *rows;
  const Tensor copy = allocate(tensor, tensor.sym_sizes(), tensor.scalar_type());
  return rows(pending_.emplace_back(tensor, copy).second, dims);
}

void Layouts::write_back() const {
  for (const auto& [destination, copy] : pending_) destination.copy_(copy);
}

}  // namespace warpnorm::ops
