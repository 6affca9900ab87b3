// How an op meets the dispatcher, torch.func and autocast.
//
// A public op checks its arguments and calls a private, fused one, whose backward is a private op
// too. Where that cannot serve (torch.func, forward-mode AD, derivatives of a gradient, a device
// without kernels), a plain definition in elementary ATen ops takes its place.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "ops/call.h"

namespace warpnorm::ops {

// A handle that calls, through the dispatcher, the op of that name with Kernel's signature.
template <auto Kernel>
const auto& handle(const char* name) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow(name, "")
                             .typed<std::remove_pointer_t<decltype(Kernel)>>();
  return op;
}

// torch takes over each CppFunction, so registering under several keys needs a maker of them.
using MakeKernel = torch::CppFunction();

template <auto Function>
torch::CppFunction kernel_of() {
  return torch::CppFunction(TORCH_FN(Function));
}

inline std::string name_in(const std::string& schema) { return schema.substr(0, schema.find('(')); }

struct Parameter {
  std::string schema;
  bool random;
};

// The kernel gets each call as it was made, ahead of autograd and torch.func.
void implement_composite(torch::Library& library, const std::string& name, MakeKernel kernel);
// For WARPNORM_OP, of public/op.h.
void define_public(torch::Library& library, const std::string& name,
                   std::initializer_list<Parameter> parameters, const std::string& result,
                   MakeKernel kernel);
// Without an autograd kernel, the op has no derivative of its own. A result that can be absent is
// declared `Tensor?`, or compilers will count on it. Unless the op writes to an operand, Inductor
// passes whatever layout it has: the kernel must take any strides, and lay out its results on the
// meta device as on any other.
void define_private(torch::Library& library, const char* schema, MakeKernel kernel,
                    MakeKernel autograd = nullptr);

template <auto... Functions>
void define_private(torch::Library& library, const char* schema) {
  define_private(library, schema, kernel_of<Functions>...);
}

// Hands negated and conjugated views to the op as they are. torch's fallback would resolve them,
// but it takes an argument that is written for the op's result: it corrupts that one, or aborts.
void pass_lazy_views(torch::Library& library, const std::string& name);

bool transforms_active();
// Whether no mode, tracer or subclass would see an op on these.
bool is_unseen(c10::ArrayRef<Tensor> tensors);
bool is_dual_or_batched(const Tensor& tensor);
// The first operand is the input.
bool needs_plain(c10::ArrayRef<Tensor> operands);
inline bool needs_plain(const Call& call) { return needs_plain(call.operands); }
bool records_gradient(c10::ArrayRef<Tensor> tensors);

// Gives a norm's call its dtype: `out_dtype`, or else what torch's op of that name would return.
// Where autocast has a rule for that op, it also takes a mix of half types as that op does.
void follow_autocast(Call& call, const char* aten_name, std::optional<ScalarType> out_dtype = {});

}  // namespace warpnorm::ops
