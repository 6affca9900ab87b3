// From tensors to kernel operands: type checks, allocation and layouts.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <tuple>

#include "core/activations.h"
#include "core/operands.h"

namespace warpnorm::ops {

using at::ScalarType;
using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Pair = std::tuple<Tensor, Tensor>;

// Within this layer, an absent tensor is an undefined one.
inline const Tensor& value(const OptionalTensor& tensor) {
  static const Tensor absent;
  return tensor ? *tensor : absent;
}

inline OptionalTensor optional(Tensor tensor) {
  return tensor.defined() ? OptionalTensor(std::move(tensor)) : std::nullopt;
}

inline ScalarType accumulator_type(ScalarType dtype) {
  return dtype == at::kDouble ? at::kDouble : at::kFloat;
}

inline bool is_dense(const Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested();
}

// Refuses a sparse or nested tensor, whose sizes and strides cannot even be asked for.
inline void check_dense(const char* name, const Tensor& tensor) {
  TORCH_CHECK_NOT_IMPLEMENTED(is_dense(tensor), "warpnorm: ", name, " must be a dense tensor, but ",
                              tensor.is_nested() ? "is nested, with" : "has", " layout ",
                              tensor.layout());
}

// Refuses a tensor whose storage was freed or shrunk, as FSDP and offloading do between uses.
void check_storage(const char* name, const Tensor& tensor);

// Checks the devices, dtypes, shapes and storage of one call's operands. Absent tensors pass.
class OperandCheck {
 public:
  OperandCheck(const char* name, const Tensor& input);

  OperandCheck& full_size(const char* name, const Tensor& tensor, c10::SymIntArrayRef shape);
  OperandCheck& parameter(const char* name, const Tensor& tensor, c10::SymIntArrayRef shape);
  OperandCheck& statistics(const Tensor& stats, c10::SymIntArrayRef shape);
  OperandCheck& result(const char* name, std::optional<ScalarType> dtype);

  Types types() const;
  ScalarType narrowest() const { return narrowest_; }

 private:
  void place(const char* name, const Tensor& tensor, c10::SymIntArrayRef shape) const;
  void admit(const char* name, ScalarType dtype);

  const char* input_name_;
  const Tensor& input_;
  const char* narrowest_name_;
  ScalarType narrowest_;
  bool any_full_size_float_ = false;
};

// The activation of that name in a table of core/activations.h.
template <typename Table>
Activation parse_activation(std::string_view name) {
  std::optional<Activation> found;
  Table::for_each([&](auto formula) {
    if (name == formula.name) found = formula.kind;
  });
  if (found) return *found;
  std::string known;
  Table::for_each([&](auto formula) {
    if (formula.kind != Activation::Identity) known += c10::str(" '", formula.name, "'");
  });
  TORCH_CHECK(false, "warpnorm: unknown activation '", name, "'; expected one of", known);
}

// Uninitialised memory on the device of `like`.
Tensor allocate(const Tensor& like, c10::SymIntArrayRef shape, ScalarType dtype,
                at::MemoryFormat format = at::MemoryFormat::Contiguous);
// The same, with the shape of `like` and its order of dimensions in memory.
Tensor allocate_like(const Tensor& like, ScalarType dtype);
// A contiguous gradient for `parameter`, if it is present and wanted.
Tensor allocate_gradient(const Tensor& parameter, bool wanted);

// Whether kernels have anything to do for this input. If not, `sums` over nothing are zeroed.
bool has_work(const Tensor& input, std::initializer_list<Tensor> sums = {});

inline at::MemoryFormat memory_format(const Tensor& tensor) {
  return tensor.suggest_memory_format(/*channels_last_strides_exact_match=*/true);
}

// How many of the last dimensions lie contiguously.
int64_t contiguous_dims(const Tensor& tensor);

// A tensor that already lies as a kernel expects.
Array array_of(const Tensor& tensor);

// Describes tensors of any layout to one kernel call. Those that kernels cannot address in place
// are copied, and the copies live as long as this does.
class Layouts {
 public:
  Array array(const Tensor& tensor, at::MemoryFormat format = at::MemoryFormat::Contiguous);
  // The last `dims` dimensions make a row.
  Rows rows(const Tensor& tensor, int64_t dims);

  // For tensors that the kernel writes. Call write_back() after it.
  Array writable_array(const Tensor& tensor);
  Rows writable_rows(const Tensor& tensor, int64_t dims);
  void write_back() const;

 private:
  c10::SmallVector<Tensor, 2> copies_;
  c10::SmallVector<std::pair<Tensor, Tensor>, 2> pending_;  // Destination and copy.
};

}  // namespace warpnorm::ops
