// Ops that put their result in the place of their input, for a caller that needs neither that input
// again nor a gradient. Each returns whether it did. If not, nothing has changed, and the caller is
// to use the public op of the same name and parameters.
#include <c10/core/InferenceMode.h>

#include "ops/dispatch.h"
#include "ops/fused.h"
#include "ops/geometry.h"

namespace warpnorm::ops {
namespace {

// Whether every family would give its output these very strides.
bool has_an_outputs_strides(const Tensor& input) {
  const bool channels_last = input.suggest_memory_format() != at::MemoryFormat::Contiguous;
  int64_t stride = 1;
  for (int64_t place = input.dim() - 1; place >= 0; --place) {
    const bool moved = channels_last && place > 0;
    const int64_t d = !moved ? place : place == input.dim() - 1 ? 1 : place + 1;
    if (input.stride(d) != stride) return false;
    stride *= input.size(d);
  }
  return true;
}

// CUDA kernels assume that their inputs do not change, so this is for the CPU alone.
bool overwrite(Call call) {
  const Tensor& input = call.input();
  if (!input.is_cpu() || !is_unseen(call.operands) || needs_plain(call)) return false;
  if (records_gradient(call.operands) || input.requires_grad()) return false;
  if (input.is_inference() != c10::InferenceMode::is_enabled()) return false;
  if (input.scalar_type() != call.dtype || !has_an_outputs_strides(input)) return false;
  const auto overlaps = [&](const Tensor& other) {
    return other.defined() && other.is_alias_of(input);
  };
  if (std::any_of(call.operands.begin() + 1, call.operands.end(), overlaps)) return false;

  input.mutable_data_ptr();  // A copy-on-write tensor now gets memory of its own.
  call.overwrites = true;
  forward(call, /*keep_stats=*/false);
  input.unsafeGetTensorImpl()->bump_version();
  return true;
}

using Maybe = const OptionalTensor&;

bool batch_norm_over(const Tensor& input, const Tensor& mean, const Tensor& variance, Maybe weight,
                     Maybe bias, double eps, OptionalName activation, Maybe residual) {
  return overwrite(
      {.step = kStep<ChannelNorm>,
       .operands = {input, value(weight), value(bias), value(residual), mean, variance},
       .form = Form::Given,
       .size = channels_of(input),
       .activation = fused_activation(activation),
       .eps = eps,
       .dtype = input.scalar_type()});
}

bool group_norm_over(const Tensor& input, int64_t groups, Maybe weight, Maybe bias, double eps,
                     OptionalName activation) {
  Call call{.step = kStep<ChannelNorm>,
            .operands = {input, value(weight), value(bias)},
            .form = Form::Group,
            .size = groups,
            .activation = fused_activation(activation),
            .eps = eps};
  follow_autocast(call, "aten::group_norm");
  return call.input().is_same(input) && overwrite(std::move(call));
}

bool activation_over(const Tensor& input, Name kind, Maybe bias) {
  return overwrite(pointwise_call(kStep<BiasedActivation>, input, value(bias), Form::Apart, kind));
}

bool gated_activation_over(const Tensor& gate, const Tensor& up, Name kind) {
  return overwrite(pointwise_call(kStep<GatedActivation>, gate, up, Form::Apart, kind));
}

template <auto Function>
void define_overwriting(torch::Library& library, const char* schema) {
  library.def(schema);
  implement_composite(library, name_in(schema), kernel_of<Function>);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpnorm, library) {
  define_overwriting<batch_norm_over>(
      library,
      "_batch_norm_over(Tensor(a!) input, Tensor running_mean, Tensor running_var, "
      "Tensor? weight=None, Tensor? bias=None, float eps=1e-05, str? activation=None, "
      "Tensor? residual=None) -> bool");
  define_overwriting<group_norm_over>(
      library,
      "_group_norm_over(Tensor(a!) input, int num_groups, Tensor? weight=None, Tensor? bias=None, "
      "float eps=1e-05, str? activation=None) -> bool");
  define_overwriting<activation_over>(
      library, "_activation_over(Tensor(a!) input, str kind, Tensor? bias=None) -> bool");
  define_overwriting<gated_activation_over>(
      library, "_gated_activation_over(Tensor(a!) gate, Tensor up, str kind) -> bool");
}

}  // namespace warpnorm::ops
