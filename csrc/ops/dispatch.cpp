#include "ops/dispatch.h"

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

namespace warpnorm::ops {

void pass_lazy_views(torch::Library& library, const std::string& name) {
  for (const auto key : {c10::DispatchKey::Negative, c10::DispatchKey::Conjugate}) {
    library.impl(name.c_str(), torch::dispatch(key, torch::CppFunction::makeFallthrough()));
  }
}

torch::CppFunction not_differentiable() {
  return torch::autograd::autogradNotImplementedFallback();
}

bool transforms_active() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

bool is_dual_or_batched(const Tensor& tensor) {
  return tensor.defined() &&
         (tensor.key_set().has(c10::DispatchKey::Batched) || tensor._fw_grad(0).defined());
}

variable_list differentiate(const std::function<Tensor(const variable_list&)>& plain,
                            variable_list inputs, c10::ArrayRef<bool> wanted,
                            const Tensor& grad_output) {
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode recording(true);
  variable_list targets, result(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    // A view of its own keeps each gradient partial when inputs coincide or depend on each other.
    if (wanted[i]) inputs[i] = targets.emplace_back(inputs[i].view_as(inputs[i]));
  }
  if (targets.empty()) return result;
  const variable_list grads =
      torch::autograd::grad({plain(inputs)}, targets, {grad_output}, create_graph, create_graph);
  for (size_t i = 0, next = 0; i < inputs.size(); ++i) {
    if (wanted[i]) result[i] = grads[next++];
  }
  return result;
}

ScalarType autocast_dtype(const char* aten_name, const Tensor& input) {
  // Wherever torch gives one of its norms an autocast rule, the rule is to return float.
  const c10::DispatchKey key =
      (input.key_set() & c10::autocast_dispatch_keyset).highestPriorityTypeId();
  const bool widens =
      key != c10::DispatchKey::Undefined && !c10::impl::tls_is_dispatch_key_excluded(key) &&
      c10::Dispatcher::singleton().findSchemaOrThrow(aten_name, "").hasKernelForDispatchKey(key);
  return widens ? accumulator_type(input.scalar_type()) : input.scalar_type();
}

}  // namespace warpnorm::ops
