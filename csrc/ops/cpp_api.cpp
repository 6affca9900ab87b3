// The functions of warpnorm.h. Each calls the op of its own name through the dispatcher.
#include <ATen/core/dispatch/Dispatcher.h>
#include <warpnorm/warpnorm.h>

#include "ops/tensors.h"

namespace warpnorm {
namespace {

using ops::OptionalTensor, ops::Pair, ops::ScalarType, ops::Tensor;
using Name = std::string_view;
using OptionalType = std::optional<ScalarType>;

// The dispatcher takes tensors by reference, and all else by value.
template <typename T>
using Parameter =
    std::conditional_t<std::is_same_v<T, Tensor> || std::is_same_v<T, OptionalTensor>, const T&, T>;

template <typename Result, typename... Parameters>
Result result_of(Result (*)(Parameters...));

// Self is the calling function, and `name` its __func__.
template <auto Self, typename... Values>
auto call_op(const char* name, const Values&... values) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow(c10::str("warpnorm::", name).c_str(), "")
                             .typed<decltype(result_of(Self))(Parameter<Values>...)>();
  return op.call(values...);
}

c10::SymIntArrayRef symbolic(at::IntArrayRef shape) { return c10::fromIntArrayRefSlow(shape); }

}  // namespace

Tensor layer_norm(const Tensor& input, at::IntArrayRef normalized_shape,
                  const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                  double weight_offset, OptionalType out_dtype) {
  return call_op<layer_norm>(__func__, input, symbolic(normalized_shape), weight, bias, eps,
                             weight_offset, out_dtype);
}

Tensor rms_norm(const Tensor& input, at::IntArrayRef normalized_shape, const OptionalTensor& weight,
                std::optional<double> eps, double weight_offset, bool round_before_scale,
                OptionalType out_dtype) {
  return call_op<rms_norm>(__func__, input, symbolic(normalized_shape), weight, eps, weight_offset,
                           round_before_scale, out_dtype);
}

Pair add_layer_norm(const Tensor& input, const OptionalTensor& residual,
                    at::IntArrayRef normalized_shape, const OptionalTensor& weight,
                    const OptionalTensor& bias, double eps, double weight_offset,
                    OptionalType out_dtype, double dropout) {
  return call_op<add_layer_norm>(__func__, input, ops::value(residual), symbolic(normalized_shape),
                                 weight, bias, eps, weight_offset, out_dtype, dropout);
}

Pair add_rms_norm(const Tensor& input, const OptionalTensor& residual,
                  at::IntArrayRef normalized_shape, const OptionalTensor& weight,
                  std::optional<double> eps, double weight_offset, bool round_before_scale,
                  OptionalType out_dtype, double dropout) {
  return call_op<add_rms_norm>(__func__, input, ops::value(residual), symbolic(normalized_shape),
                               weight, eps, weight_offset, round_before_scale, out_dtype, dropout);
}

Tensor gated_rms_norm(const Tensor& input, const Tensor& gate, at::IntArrayRef normalized_shape,
                      const OptionalTensor& weight, std::optional<double> eps, Name kind,
                      bool gate_first, int64_t groups, bool round_before_scale,
                      OptionalType out_dtype) {
  return call_op<gated_rms_norm>(__func__, input, gate, symbolic(normalized_shape), weight, eps,
                                 kind, gate_first, groups, round_before_scale, out_dtype);
}

Tensor modulated_layer_norm(const Tensor& input, const Tensor& scale, const OptionalTensor& shift,
                            const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                            OptionalType out_dtype) {
  return call_op<modulated_layer_norm>(__func__, input, scale, shift, weight, bias, eps, out_dtype);
}

Tensor modulated_rms_norm(const Tensor& input, const Tensor& scale, const OptionalTensor& shift,
                          const OptionalTensor& weight, std::optional<double> eps,
                          OptionalType out_dtype) {
  return call_op<modulated_rms_norm>(__func__, input, scale, shift, weight, eps, out_dtype);
}

std::vector<Tensor> quantized_rms_norm(const Tensor& input, at::IntArrayRef normalized_shape,
                                       const OptionalTensor& weight, std::optional<double> eps,
                                       const OptionalTensor& residual, double weight_offset,
                                       ScalarType dtype) {
  return call_op<quantized_rms_norm>(__func__, input, symbolic(normalized_shape), weight, eps,
                                     residual, weight_offset, dtype);
}

Tensor channels_first_layer_norm(const Tensor& input, const OptionalTensor& weight,
                                 const OptionalTensor& bias, double eps) {
  return call_op<channels_first_layer_norm>(__func__, input, weight, bias, eps);
}

Tensor channels_first_rms_norm(const Tensor& input, const OptionalTensor& weight,
                               std::optional<double> eps, bool eps_is_floor) {
  return call_op<channels_first_rms_norm>(__func__, input, weight, eps, eps_is_floor);
}

Tensor group_norm(const Tensor& input, int64_t num_groups, const OptionalTensor& weight,
                  const OptionalTensor& bias, double eps, std::optional<Name> activation) {
  return call_op<group_norm>(__func__, input, c10::SymInt(num_groups), weight, bias, eps,
                             activation);
}

Tensor batch_norm(const Tensor& input, const OptionalTensor& running_mean,
                  const OptionalTensor& running_var, const OptionalTensor& weight,
                  const OptionalTensor& bias, bool training, double momentum, double eps,
                  std::optional<Name> activation, const OptionalTensor& residual) {
  return call_op<batch_norm>(__func__, input, running_mean, running_var, weight, bias, training,
                             momentum, eps, activation, residual);
}

Tensor instance_norm(const Tensor& input, const OptionalTensor& running_mean,
                     const OptionalTensor& running_var, const OptionalTensor& weight,
                     const OptionalTensor& bias, bool use_input_stats, double momentum, double eps,
                     std::optional<Name> activation) {
  return call_op<instance_norm>(__func__, input, running_mean, running_var, weight, bias,
                                use_input_stats, momentum, eps, activation);
}

Tensor weight_norm(const Tensor& v, const Tensor& g, std::optional<int64_t> dim) {
  return call_op<weight_norm>(__func__, v, g, dim);
}

Tensor relu(const Tensor& input) { return call_op<relu>(__func__, input); }

Tensor gelu(const Tensor& input, Name approximate) {
  return call_op<gelu>(__func__, input, approximate);
}

Tensor silu(const Tensor& input) { return call_op<silu>(__func__, input); }

Tensor activation(const Tensor& input, Name kind, const OptionalTensor& bias) {
  return call_op<activation>(__func__, input, kind, bias);
}

Tensor gated_activation(const Tensor& gate, const OptionalTensor& up, Name kind,
                        std::optional<double> limit, double up_offset, bool interleaved) {
  return call_op<gated_activation>(__func__, gate, up, kind, limit, up_offset, interleaved);
}

Tensor swiglu(const Tensor& gate, const OptionalTensor& up) {
  return call_op<swiglu>(__func__, gate, up);
}

Tensor geglu(const Tensor& gate, const OptionalTensor& up, Name approximate) {
  return call_op<geglu>(__func__, gate, up, approximate);
}

}  // namespace warpnorm
