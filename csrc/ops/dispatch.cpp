#include "ops/dispatch.h"

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "ops/checks.h"
#include "ops/runtime.h"

namespace warpnorm::ops {

void pass_lazy_views(torch::Library& library, const std::string& name) {
  for (const auto key : {c10::DispatchKey::Negative, c10::DispatchKey::Conjugate}) {
    library.impl(name.c_str(), torch::dispatch(key, torch::CppFunction::makeFallthrough()));
  }
}

void implement_composite(torch::Library& library, const std::string& name, MakeKernel kernel) {
  for (const auto key : {c10::DispatchKey::CompositeImplicitAutograd,
                         c10::DispatchKey::FuncTorchDynamicLayerFrontMode}) {
    library.impl(name.c_str(), torch::dispatch(key, kernel()));
  }
  pass_lazy_views(library, name);
}

void define_public(torch::Library& library, const std::string& name,
                   std::initializer_list<Parameter> parameters, const std::string& result,
                   MakeKernel kernel) {
  std::string list;
  std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag};
  for (const Parameter& parameter : parameters) {
    list.append(list.empty() ? "" : ", ").append(parameter.schema);
    if (parameter.random) tags.push_back(at::Tag::nondeterministic_seeded);
  }
  library.def((name + "(" + list + ") -> " + result).c_str(), std::as_const(tags));
  implement_composite(library, name, kernel);
}

void define_private(torch::Library& library, const char* schema, MakeKernel kernel,
                    MakeKernel autograd) {
  std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag};
  const bool writes = std::string_view(schema).find('!') != std::string_view::npos;
  if (!writes) tags.push_back(at::Tag::flexible_layout);
  library.def(schema, std::as_const(tags));
  const std::string name = name_in(schema);
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::Meta, accelerator_key()}) {
    library.impl(name.c_str(), torch::dispatch(key, kernel()));
  }
  if (!autograd) autograd = torch::autograd::autogradNotImplementedFallback;
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Autograd, autograd()));
}

bool transforms_active() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

bool is_unseen(c10::ArrayRef<Tensor> tensors) {
  using Key = c10::DispatchKey;
  // The keys of an ordinary tensor, and of a thread that runs eagerly.
  constexpr c10::DispatchKeySet kUnseen =
      c10::DispatchKeySet{Key::CPU, Key::CUDA, Key::AutogradCPU, Key::AutogradCUDA} |
      c10::default_included_set | c10::autocast_dispatch_keyset;
  c10::DispatchKeySet keys = c10::impl::tls_local_dispatch_key_set().included_;
  for (const Tensor& tensor : tensors) {
    if (tensor.defined()) keys = keys | tensor.key_set();
  }
  return (keys | kUnseen) == kUnseen;
}

bool is_dual_or_batched(const Tensor& tensor) {
  return tensor.defined() &&
         (tensor.key_set().has(c10::DispatchKey::Batched) || tensor._fw_grad(0).defined());
}

bool needs_plain(c10::ArrayRef<Tensor> operands) {
  const Tensor& input = operands.front();
  // CUDA counts even in a build without it, so that the call gets as far as the advice to rebuild.
  const bool has_kernels = input.is_cpu() || input.is_cuda() || input.is_meta();
  return !has_kernels || transforms_active() || std::ranges::any_of(operands, is_dual_or_batched);
}

bool records_gradient(c10::ArrayRef<Tensor> tensors) {
  return at::GradMode::is_enabled() && std::ranges::any_of(tensors, [](const Tensor& tensor) {
           return tensor.defined() && tensor.requires_grad();
         });
}

void follow_autocast(Call& call, const char* aten_name, std::optional<ScalarType> out_dtype) {
  // Wherever torch gives one of its norms an autocast rule, the rule is to cast all to float.
  const ScalarType own = call.input().scalar_type();
  const c10::DispatchKey key =
      (call.input().key_set() & c10::autocast_dispatch_keyset).highestPriorityTypeId();
  const bool widens =
      key != c10::DispatchKey::Undefined && !c10::impl::tls_is_dispatch_key_excluded(key) &&
      c10::Dispatcher::singleton().findSchemaOrThrow(aten_name, "").hasKernelForDispatchKey(key);
  call.dtype = out_dtype.value_or(widens ? accumulator_type(own) : own);
  if (!widens) return;
  // Kernels read one half type in place: the first in play. Only the other needs the cast.
  ScalarType readable = call.dtype;
  for (int slot = 0; slot < kOperands; ++slot) {
    Tensor& operand = call.operands[slot];
    if (!operand.defined() || !is_half(operand.scalar_type())) continue;
    if (!is_half(readable)) readable = operand.scalar_type();
    if (operand.scalar_type() == readable) continue;
    check_storage(call.declaration().operands[slot].name, operand);
    operand = operand.to(at::kFloat);
  }
}

}  // namespace warpnorm::ops
