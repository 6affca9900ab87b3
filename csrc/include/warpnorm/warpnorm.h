// warpnorm's ops on at::Tensor, with autograd. Each takes the arguments and defaults of the Python
// function of the same name, and calls the dispatcher's warpnorm::<name>.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string_view>
#include <tuple>
#include <vector>

#define WARPNORM_API __attribute__((visibility("default")))

namespace warpnorm {

// ---- Norms over the last dimensions ----

WARPNORM_API at::Tensor layer_norm(const at::Tensor& input, at::IntArrayRef normalized_shape,
                                   const std::optional<at::Tensor>& weight = {},
                                   const std::optional<at::Tensor>& bias = {}, double eps = 1e-5,
                                   double weight_offset = 0,
                                   std::optional<at::ScalarType> out_dtype = {});

WARPNORM_API at::Tensor rms_norm(const at::Tensor& input, at::IntArrayRef normalized_shape,
                                 const std::optional<at::Tensor>& weight = {},
                                 std::optional<double> eps = {}, double weight_offset = 0,
                                 bool round_before_scale = false,
                                 std::optional<at::ScalarType> out_dtype = {});

// These return (normed, summed), where summed = dropout(input) * branch_scale + residual in
// residual's dtype, or without a residual in the input's. branch_scale broadcasts to the input.
WARPNORM_API std::tuple<at::Tensor, at::Tensor> add_layer_norm(
    const at::Tensor& input, const std::optional<at::Tensor>& residual,
    at::IntArrayRef normalized_shape, const std::optional<at::Tensor>& weight = {},
    const std::optional<at::Tensor>& bias = {}, double eps = 1e-5, double weight_offset = 0,
    std::optional<at::ScalarType> out_dtype = {}, double dropout = 0,
    const std::optional<at::Tensor>& branch_scale = {});

WARPNORM_API std::tuple<at::Tensor, at::Tensor> add_rms_norm(
    const at::Tensor& input, const std::optional<at::Tensor>& residual,
    at::IntArrayRef normalized_shape, const std::optional<at::Tensor>& weight = {},
    std::optional<double> eps = {}, double weight_offset = 0, bool round_before_scale = false,
    std::optional<at::ScalarType> out_dtype = {}, double dropout = 0,
    const std::optional<at::Tensor>& branch_scale = {});

// rms_norm(input) * kind(gate), or rms_norm(input * kind(gate)). `kind` is "silu" or "sigmoid".
WARPNORM_API at::Tensor gated_rms_norm(const at::Tensor& input, const at::Tensor& gate,
                                       at::IntArrayRef normalized_shape,
                                       const std::optional<at::Tensor>& weight = {},
                                       std::optional<double> eps = {},
                                       std::string_view kind = "silu", bool gate_first = false,
                                       int64_t groups = 1, bool round_before_scale = false,
                                       std::optional<at::ScalarType> out_dtype = {});

// norm(input) * (1 + scale) + shift, over the last dimension.
WARPNORM_API at::Tensor modulated_layer_norm(const at::Tensor& input, const at::Tensor& scale,
                                             const std::optional<at::Tensor>& shift = {},
                                             const std::optional<at::Tensor>& weight = {},
                                             const std::optional<at::Tensor>& bias = {},
                                             double eps = 1e-5,
                                             std::optional<at::ScalarType> out_dtype = {});

WARPNORM_API at::Tensor modulated_rms_norm(const at::Tensor& input, const at::Tensor& scale,
                                           const std::optional<at::Tensor>& shift = {},
                                           const std::optional<at::Tensor>& weight = {},
                                           std::optional<double> eps = {},
                                           std::optional<at::ScalarType> out_dtype = {});

// These return (the same of summed, summed), where summed = input * branch_scale + residual.
WARPNORM_API std::tuple<at::Tensor, at::Tensor> add_modulated_layer_norm(
    const at::Tensor& input, const std::optional<at::Tensor>& residual, const at::Tensor& scale,
    const std::optional<at::Tensor>& shift = {}, const std::optional<at::Tensor>& weight = {},
    const std::optional<at::Tensor>& bias = {}, double eps = 1e-5,
    const std::optional<at::Tensor>& branch_scale = {},
    std::optional<at::ScalarType> out_dtype = {});

WARPNORM_API std::tuple<at::Tensor, at::Tensor> add_modulated_rms_norm(
    const at::Tensor& input, const std::optional<at::Tensor>& residual, const at::Tensor& scale,
    const std::optional<at::Tensor>& shift = {}, const std::optional<at::Tensor>& weight = {},
    std::optional<double> eps = {}, const std::optional<at::Tensor>& branch_scale = {},
    std::optional<at::ScalarType> out_dtype = {});

// Returns {q, scale}, and summed third if there is a residual. It has no gradient.
WARPNORM_API std::vector<at::Tensor> quantized_rms_norm(
    const at::Tensor& input, at::IntArrayRef normalized_shape,
    const std::optional<at::Tensor>& weight = {}, std::optional<double> eps = {},
    const std::optional<at::Tensor>& residual = {}, double weight_offset = 0,
    at::ScalarType dtype = at::kFloat8_e4m3fn);

// ---- Rotary embedding ----

// x * cos + turn(x) * sin over the first cos.size(-1) columns. The rest pass through. `turn` maps
// their halves (a, b) to (-b, a), or if `interleaved` each two neighbours.
WARPNORM_API at::Tensor rotary(const at::Tensor& input, const at::Tensor& cos,
                               const at::Tensor& sin, bool interleaved = false,
                               std::optional<at::ScalarType> out_dtype = {});

// rotary(rms_norm(input)), over the last dimension. The weight may broadcast, to differ by head.
WARPNORM_API at::Tensor rotary_rms_norm(const at::Tensor& input, const at::Tensor& cos,
                                        const at::Tensor& sin,
                                        const std::optional<at::Tensor>& weight = {},
                                        std::optional<double> eps = {}, bool interleaved = false,
                                        double weight_offset = 0, bool round_before_scale = false,
                                        std::optional<at::ScalarType> out_dtype = {});

// ---- Norms over dimension 1 ----

WARPNORM_API at::Tensor channels_first_layer_norm(const at::Tensor& input,
                                                  const std::optional<at::Tensor>& weight = {},
                                                  const std::optional<at::Tensor>& bias = {},
                                                  double eps = 1e-5);

WARPNORM_API at::Tensor channels_first_rms_norm(const at::Tensor& input,
                                                const std::optional<at::Tensor>& weight = {},
                                                std::optional<double> eps = {},
                                                bool eps_is_floor = false);

// ---- Norms with a parameter per channel ----
// `activation` is "relu", "relu6", "gelu", "silu" or "hardswish".

WARPNORM_API at::Tensor group_norm(const at::Tensor& input, int64_t num_groups,
                                   const std::optional<at::Tensor>& weight = {},
                                   const std::optional<at::Tensor>& bias = {}, double eps = 1e-5,
                                   std::optional<std::string_view> activation = {});

WARPNORM_API at::Tensor batch_norm(const at::Tensor& input,
                                   const std::optional<at::Tensor>& running_mean,
                                   const std::optional<at::Tensor>& running_var,
                                   const std::optional<at::Tensor>& weight = {},
                                   const std::optional<at::Tensor>& bias = {},
                                   bool training = false, double momentum = 0.1, double eps = 1e-5,
                                   std::optional<std::string_view> activation = {},
                                   const std::optional<at::Tensor>& residual = {});

WARPNORM_API at::Tensor instance_norm(
    const at::Tensor& input, const std::optional<at::Tensor>& running_mean = {},
    const std::optional<at::Tensor>& running_var = {}, const std::optional<at::Tensor>& weight = {},
    const std::optional<at::Tensor>& bias = {}, bool use_input_stats = true, double momentum = 0.1,
    double eps = 1e-5, std::optional<std::string_view> activation = {});

// g * v / |v|, the length taken over all dimensions but `dim`; over all if it is absent or -1.
WARPNORM_API at::Tensor weight_norm(const at::Tensor& v, const at::Tensor& g,
                                    std::optional<int64_t> dim = 0);

// ---- Activations ----
// `kind` is "relu", "relu2", "relu6", "gelu", "gelu_tanh", "quick_gelu", "silu", "hardswish" or
// "sigmoid".

WARPNORM_API at::Tensor relu(const at::Tensor& input);
WARPNORM_API at::Tensor relu6(const at::Tensor& input);
WARPNORM_API at::Tensor gelu(const at::Tensor& input, std::string_view approximate = "none");
WARPNORM_API at::Tensor silu(const at::Tensor& input);
WARPNORM_API at::Tensor hardswish(const at::Tensor& input);

// kind(input + bias)
WARPNORM_API at::Tensor activation(const at::Tensor& input, std::string_view kind,
                                   const std::optional<at::Tensor>& bias = {});

// kind(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset). Without `up`, `gate` holds both
// along its last dimension, gate first: as halves, or if `interleaved` in turns.
WARPNORM_API at::Tensor gated_activation(const at::Tensor& gate,
                                         const std::optional<at::Tensor>& up, std::string_view kind,
                                         std::optional<double> limit = {}, double up_offset = 0,
                                         bool interleaved = false);
WARPNORM_API at::Tensor swiglu(const at::Tensor& gate, const std::optional<at::Tensor>& up = {});
WARPNORM_API at::Tensor geglu(const at::Tensor& gate, const std::optional<at::Tensor>& up = {},
                              std::string_view approximate = "none");

// ---- Losses ----
// `reduction` is "mean", "sum" or "none".

// Of input * scale, or of softcap * tanh(input * scale / softcap), for [rows, classes] logits.
WARPNORM_API at::Tensor cross_entropy(const at::Tensor& input, const at::Tensor& target,
                                      int64_t ignore_index = -100,
                                      std::string_view reduction = "mean",
                                      double label_smoothing = 0, double scale = 1,
                                      std::optional<double> softcap = {});

// The same of linear(input, weight, bias), which is made a slice of rows at a time.
WARPNORM_API at::Tensor linear_cross_entropy(const at::Tensor& input, const at::Tensor& weight,
                                             const at::Tensor& target,
                                             const std::optional<at::Tensor>& bias = {},
                                             int64_t ignore_index = -100,
                                             std::string_view reduction = "mean",
                                             double label_smoothing = 0, double scale = 1,
                                             std::optional<double> softcap = {});

}  // namespace warpnorm
