// Direct calls from Python to the C++ API. They skip the boxing that torch.ops does, which takes
// longer than the kernel for a single row. python/warpnorm/functional.py supplies the defaults.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>
#include <warpnorm/warpnorm.h>

namespace {

template <typename Function, typename... Names>
void bind(pybind11::module_& module, const char* name, Function* function, Names... arguments) {
  module.def(name, torch::wrap_pybind_function_no_gil(std::move(function)),
             pybind11::arg(arguments)...);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  using namespace warpnorm;
  bind(module, "layer_norm", layer_norm, "input", "normalized_shape", "weight", "bias", "eps",
       "weight_offset", "out_dtype");
  bind(module, "add_layer_norm", add_layer_norm, "input", "residual", "normalized_shape", "weight",
       "bias", "eps", "weight_offset", "out_dtype");
  bind(module, "rms_norm", rms_norm, "input", "normalized_shape", "weight", "eps", "weight_offset",
       "round_before_scale", "out_dtype");
  bind(module, "add_rms_norm", add_rms_norm, "input", "residual", "normalized_shape", "weight",
       "eps", "weight_offset", "round_before_scale", "out_dtype");
  bind(module, "group_norm", group_norm, "input", "num_groups", "weight", "bias", "eps",
       "activation");
  bind(module, "batch_norm", batch_norm, "input", "running_mean", "running_var", "weight", "bias",
       "training", "momentum", "eps", "activation");
  bind(module, "instance_norm", instance_norm, "input", "running_mean", "running_var", "weight",
       "bias", "use_input_stats", "momentum", "eps", "activation");
  bind(module, "weight_norm", weight_norm, "v", "g", "dim");
  bind(module, "relu", relu, "input");
  bind(module, "gelu", gelu, "input", "approximate");
  bind(module, "silu", silu, "input");
  bind(module, "activation", activation, "input", "kind", "bias");
  bind(module, "gated_activation", gated_activation, "gate", "up", "kind");
  bind(module, "swiglu", swiglu, "gate", "up");
  bind(module, "geglu", geglu, "gate", "up", "approximate");
}
