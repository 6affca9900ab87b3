// How an op meets the dispatcher, autograd and autocast.
//
// A public op checks its arguments and calls a private, fused one, whose backward is a private op
// too. Where that cannot serve (torch.func, forward-mode AD, derivatives of a gradient, a device
// without kernels), a plain definition in elementary ATen ops takes its place.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <array>

#include "ops/launch.h"
#include "ops/operands.h"

namespace warpnorm::ops {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// A handle that calls, through the dispatcher, the op of that name with Kernel's signature.
template <auto& Kernel>
const auto& handle(const char* name) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow(name, "")
                             .typed<std::remove_reference_t<decltype(Kernel)>>();
  return op;
}

inline std::string name_in(const std::string& schema) { return schema.substr(0, schema.find('(')); }

// Hands negated and conjugated views to the op as they are. torch's fallback would resolve them,
// but it takes an argument that is written for the op's result: it corrupts that one, or aborts.
void pass_lazy_views(torch::Library& library, const std::string& name);

template <typename Function>
void define_public(torch::Library& library, const char* schema, Function function) {
  library.def(schema, {at::Tag::pt2_compliant_tag});
  for (const auto key : {c10::DispatchKey::CompositeImplicitAutograd,
                         c10::DispatchKey::FuncTorchDynamicLayerFrontMode}) {
    library.impl(name_in(schema).c_str(), torch::dispatch(key, Function(function)));
  }
  pass_lazy_views(library, name_in(schema));
}

// One function serves every device. On the meta device it stops after allocating. A result that can
// be absent is declared `Tensor?`, or compilers will count on it.
template <typename Function>
void define_private(torch::Library& library, const char* schema, Function function,
                    torch::CppFunction autograd) {
  library.def(schema, {at::Tag::pt2_compliant_tag});
  const std::string name = name_in(schema);
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::Meta, accelerator_key()}) {
    library.impl(name.c_str(), torch::dispatch(key, Function(function)));
  }
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Autograd, std::move(autograd)));
}

// The autograd kernel of an op that has no derivative of its own.
torch::CppFunction not_differentiable();

bool transforms_active();
bool is_dual_or_batched(const Tensor& tensor);

bool transformed(const auto&... tensors) {
  return transforms_active() || (is_dual_or_batched(tensors) || ...);
}

// CUDA counts even in a build without it, so that the call gets as far as the advice to rebuild.
inline bool has_kernels(const Tensor& input) {
  return input.is_cpu() || input.is_cuda() || input.is_meta();
}

bool needs_plain(const Tensor& input, const auto&... others) {
  return transformed(input, others...) || !has_kernels(input);
}

// Autograd may hand a dense result a sparse gradient, as a sparse embedding or gather makes.
inline Tensor densified(const Tensor& grad) {
  return !grad.defined() || is_dense(grad) ? grad : grad.to_dense();
}

// A fused op would drop a tangent without a word.
void refuse_transformed(const auto&... tensors) {
  TORCH_CHECK_NOT_IMPLEMENTED(!(is_dual_or_batched(tensors) || ...),
                              "warpnorm: forward-mode AD needs the public ops, not private ones");
}

bool records_gradient(const auto&... tensors) {
  return at::GradMode::is_enabled() && ((tensors.defined() && tensors.requires_grad()) || ...);
}

// Which of a Function's leading tensor arguments need a gradient. Autograd skips absent ones when
// it numbers them.
template <size_t N>
std::array<bool, N> gradients_wanted(const AutogradContext& context, std::array<bool, N> present) {
  size_t edge = 0;
  for (bool& wanted : present) wanted = wanted && context.needs_input_grad(edge++);
  return present;
}

// The gradients of plain(inputs), themselves differentiable if gradient mode is on.
variable_list differentiate(const std::function<Tensor(const variable_list&)>& plain,
                            variable_list inputs, c10::ArrayRef<bool> wanted,
                            const Tensor& grad_output);

// The dtype that torch's own op of that name returns for `input` under the current autocast.
ScalarType autocast_dtype(const char* aten_name, const Tensor& input);

}  // namespace warpnorm::ops
