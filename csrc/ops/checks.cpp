#include "ops/checks.h"

#include <ATen/functorch/BatchedTensorImpl.h>

#include "ops/dispatch.h"
#include "ops/geometry.h"

namespace warpnorm::ops {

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

void OperandCheck::place(const char* name, const Tensor& tensor) const {
  check_dense(name, tensor);
  check_storage(name, tensor);
  TORCH_CHECK(tensor.device() == input_.device(), "warpnorm: ", name, " is on ", tensor.device(),
              ", but ", input_name_, " is on ", input_.device());
}

void OperandCheck::expect_shape(const char* name, const Tensor& tensor,
                                c10::SymIntArrayRef shape) const {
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

OperandCheck& OperandCheck::operand(const char* name, Extent extent, const Tensor& tensor,
                                    c10::SymIntArrayRef shape) {
  if (!tensor.defined()) return *this;
  place(name, tensor);
  if (extent == Extent::Key) {
    TORCH_CHECK(tensor.scalar_type() == at::kLong && tensor.sym_numel() == 1, "warpnorm: ", name,
                " must be one Long");
    return *this;
  }
  if (extent == Extent::Sample || extent == Extent::Angle) {
    bool fits = tensor.dim() >= std::ssize(shape) && tensor.dim() <= input_.dim();
    // An Angle's last dimension is for its Geometry to check.
    for (int64_t d = extent == Extent::Angle ? -2 : -1; fits && d >= -tensor.dim(); --d) {
      fits = tensor.sym_size(d) == input_.sym_size(d) ||
             (-d > std::ssize(shape) && tensor.sym_size(d) == 1);
    }
    TORCH_CHECK(fits, "warpnorm: expected ", name, " to ",
                shape.empty() ? "" : c10::str("end in ", shape, " and "), "broadcast to ",
                input_name_, " of shape ", input_.sym_sizes(), ", but got ", tensor.sym_sizes());
  } else {
    expect_shape(name, tensor, shape);
  }
  if (extent != Extent::Column) return result(name, tensor.scalar_type());
  admit(name, tensor.scalar_type());
  return *this;
}

OperandCheck& OperandCheck::statistics(const Tensor& stats, c10::SymIntArrayRef shape) {
  const ScalarType expected = accumulator_type(narrowest_);
  TORCH_CHECK(stats.defined() && stats.scalar_type() == expected, "warpnorm: stats must be ",
              expected, ", but is ", stats.scalar_type());
  place("stats", stats);
  expect_shape("stats", stats, shape);
  return *this;
}

OperandCheck& OperandCheck::result(const char* name, ScalarType dtype) {
  admit(name, dtype);
  any_full_size_float_ |= dtype == at::kFloat;
  return *this;
}

Types OperandCheck::types() const {
  return {dtype_of(narrowest_), any_full_size_float_ && narrowest_ != at::kFloat};
}

namespace {

OperandCheck check_operands(const Call& call) {
  const Declaration& step = call.declaration();
  OperandCheck check(step.operands[kInput].name, call.input());
  const c10::SymIntArrayRef column = geometry_of(call).check(call);
  const Tensor* sample = nullptr;
  for (int slot = kInput + 1; slot < kOperands; ++slot) {
    const auto& [name, extent, required, differentiable, saved] = step.operands[slot];
    const Tensor& operand = call.operands[slot];
    TORCH_CHECK(operand.defined() || !required, "warpnorm: ", name, " must be a tensor");
    if (!operand.defined()) continue;
    TORCH_CHECK(name, "warpnorm: ", step.name, " has no operand number ", slot);
    TORCH_CHECK(differentiable || !records_gradient(operand), "warpnorm: ", name,
                " cannot require a gradient");
    const Shape shared = extent == Extent::Angle ? Shape() : column;
    check.operand(name, extent, operand,
                  extent == Extent::Element ? call.input().sym_sizes() : shared);
    if (extent != Extent::Sample) continue;
    TORCH_CHECK(!sample || sample->sym_sizes() == operand.sym_sizes(), "warpnorm: expected ", name,
                " of shape ", sample->sym_sizes(), ", but got ", operand.sym_sizes());
    sample = &operand;
  }
  return check;
}

}  // namespace

Types check_forward(const Call& call) {
  OperandCheck check = check_operands(call);
  if (!call.declaration().quantizes) return check.result("out_dtype", call.dtype).types();
  TORCH_CHECK(call.dtype == at::kFloat8_e4m3fn || call.dtype == at::kChar,
              "warpnorm: dtype must be torch.float8_e4m3fn or torch.int8, but is ", call.dtype);
  TORCH_CHECK_NOT_IMPLEMENTED(call.input().scalar_type() != at::kDouble,
                              "warpnorm: input must be Float, BFloat16 or Half to be quantised, "
                              "but is Double");
  const auto dual = [](const Tensor& each) { return each.defined() && each._fw_grad(0).defined(); };
  TORCH_CHECK(!records_gradient(call.operands) && std::ranges::none_of(call.operands, dual),
              "warpnorm: quantized_rms_norm has no gradient, but an operand requires one; call it "
              "under torch.no_grad()");
  return check.types();
}

Types check_backward(const Call& call, const Tensor& stats) {
  OperandCheck check = check_operands(call);
  const Geometry& geometry = geometry_of(call);
  const c10::SymDimVector shape = geometry.output_shape(call);
  TORCH_CHECK(!call.declaration().quantizes, "warpnorm: quantized_rms_norm has no gradient");
  TORCH_CHECK(call.operands[kGradOutput].defined(), "warpnorm: grad_output must be a tensor");
  check.operand("grad_output", Extent::Element, call.operands[kGradOutput], shape)
      .operand("grad_summed", Extent::Element, call.operands[kGradSummed], shape)
      .operand("branch", Extent::Element, call.operands[kBranch], shape)
      .result("the input's gradient", call.dtype);
  if (call.declaration().has_stats()) {
    check.statistics(stats, geometry.stats_shape(call));
  }
  return check.types();
}

}  // namespace warpnorm::ops
