// Checks of a call's devices, dtypes, shapes and storage.
#pragma once

#include "ops/call.h"

namespace warpnorm::ops {

// Refuses a sparse or nested tensor, whose sizes and strides cannot even be asked for.
inline void check_dense(const char* name, const Tensor& tensor) {
  TORCH_CHECK_NOT_IMPLEMENTED(is_dense(tensor), "warpnorm: ", name, " must be a dense tensor, but ",
                              tensor.is_nested() ? "is nested, with" : "has", " layout ",
                              tensor.layout());
}

// Refuses a tensor whose storage was freed or shrunk, as FSDP and offloading do between uses.
void check_storage(const char* name, const Tensor& tensor);

// Checks tensors against a first one. Absent tensors pass.
class OperandCheck {
 public:
  OperandCheck(const char* name, const Tensor& input);

  // `shape` is that of a Column, which a Sample ends in.
  OperandCheck& operand(const char* name, Extent extent, const Tensor& tensor,
                        c10::SymIntArrayRef shape);
  OperandCheck& statistics(const Tensor& stats, c10::SymIntArrayRef shape);
  OperandCheck& result(const char* name, ScalarType dtype);

  Types types() const;

 private:
  void place(const char* name, const Tensor& tensor) const;
  void expect_shape(const char* name, const Tensor& tensor, c10::SymIntArrayRef shape) const;
  void admit(const char* name, ScalarType dtype);

  const char* input_name_;
  const Tensor& input_;
  const char* narrowest_name_;
  ScalarType narrowest_;
  bool any_full_size_float_ = false;
};

// Everything that a kernel takes for granted.
Types check_forward(const Call& call);
Types check_backward(const Call& call, const Tensor& stats);

}  // namespace warpnorm::ops
