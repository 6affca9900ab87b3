// Direct calls from Python to the C++ API. They skip the boxing that torch.ops does, which takes
// longer than the kernel for a single row. python/warpnorm/functional.py supplies the defaults.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>
#include <warpnorm/warpnorm.h>

namespace {

// What a parameter takes, in Python's words.
template <typename T>
constexpr const char* kExpected = nullptr;
template <>
constexpr const char* kExpected<at::Tensor> = "Tensor";
template <>
constexpr const char* kExpected<at::IntArrayRef> = "a sequence of ints";
template <>
constexpr const char* kExpected<at::ScalarType> = "torch.dtype";
template <>
constexpr const char* kExpected<std::string_view> = "str";
template <>
constexpr const char* kExpected<double> = "float";
template <>
constexpr const char* kExpected<int64_t> = "int";
template <>
constexpr const char* kExpected<bool> = "bool";
template <typename T>
constexpr const char* kExpected<std::optional<T>> = kExpected<T>;

// One converted argument. pybind's own complaint names no parameter, and prints every tensor.
template <typename T>
class Argument {
  static constexpr bool kShape = std::is_same_v<T, at::IntArrayRef>;
  // Without conversion, an integer is whatever has __index__, such as NumPy's, and never a float.
  static constexpr bool kIntegral =
      kShape || std::is_same_v<T, int64_t> || std::is_same_v<T, std::optional<int64_t>>;
  using Stored = std::conditional_t<kShape, std::vector<int64_t>, T>;

 public:
  Argument(const char* function, const char* name, pybind11::handle object) {
    if (caster_.load(object, /*convert=*/!kIntegral)) return;
    std::string found = Py_TYPE(object.ptr())->tp_name;
    if (kShape && (PyTuple_Check(object.ptr()) || PyList_Check(object.ptr()))) {
      found = pybind11::repr(object);
    } else if (kIntegral && !kShape && PyLong_Check(object.ptr())) {
      found = "one of more than 64 bits";
    }
    throw pybind11::type_error(c10::str("warpnorm: ", function, "(): argument '", name,
                                        "' must be ", kExpected<T>, ", not ", found));
  }

  Stored& get() { return pybind11::detail::cast_op<Stored&>(caster_); }

 private:
  pybind11::detail::make_caster<Stored> caster_;
};

template <typename Result, typename... Parameters, typename... Names>
void bind(pybind11::module_& module, const char* name, Result (*function)(Parameters...),
          Names... names) {
  const auto call = torch::wrap_pybind_function_no_gil(std::move(function));
  module.def(name, [=](std::conditional_t<true, pybind11::handle, Parameters>... objects) {
    return call(Argument<std::decay_t<Parameters>>(name, names, objects).get()...);
  });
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
