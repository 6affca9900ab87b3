// Direct calls from Python to the C++ API. They skip the boxing that torch.ops does, which takes
// longer than the kernel for a single row. python/warpnorm/functional.py supplies the defaults.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>
#include <warpnorm/warpnorm.h>

#include <deque>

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
  Argument(const c10::FunctionSchema& schema, size_t index, pybind11::handle object) {
    if (caster_.load(object, /*convert=*/!kIntegral)) return;
    std::string found = Py_TYPE(object.ptr())->tp_name;
    if (kShape && (PyTuple_Check(object.ptr()) || PyList_Check(object.ptr()))) {
      found = pybind11::repr(object);
    } else if (kIntegral && !kShape && PyLong_Check(object.ptr())) {
      found = "one of more than 64 bits";
    }
    TORCH_CHECK_TYPE(false, "warpnorm: ", schema.name().substr(schema.name().rfind(':') + 1),
                     "(): argument '", schema.arguments()[index].name(), "' must be ", kExpected<T>,
                     ", not ", found);
  }

  Stored& get() { return pybind11::detail::cast_op<Stored&>(caster_); }

 private:
  pybind11::detail::make_caster<Stored> caster_;
};

// A function in Python's own calling convention, which is quicker to enter than pybind's.
struct Binding {
  PyMethodDef definition;
  Py_ssize_t arity;
  std::function<pybind11::object(PyObject* const*)> call;
};

PyObject* invoke(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  const auto& binding = *static_cast<const Binding*>(PyCapsule_GetPointer(capsule, nullptr));
  TORCH_CHECK_TYPE(count == binding.arity, "warpnorm: expected ", binding.arity, " arguments");
  pybind11::detail::loader_life_support temporaries;
  return binding.call(arguments).release().ptr();
  END_HANDLE_TH_ERRORS
}

const c10::FunctionSchema& schema_of(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(("warpnorm::" + name).c_str(), "").schema();
}

// The parameters take their names from the op's schema.
template <typename Result, typename... Parameters>
void bind(pybind11::module_& module, const char* name, Result (*function)(Parameters...)) {
  const auto* schema = &schema_of(name);
  const auto without_gil = [=](Parameters... values) {
    const pybind11::gil_scoped_release released;
    return function(values...);
  };
  const auto call = [=]<size_t... I>(std::index_sequence<I...>) {
    return [=](PyObject* const* objects) {
      return pybind11::cast(
          without_gil(Argument<std::decay_t<Parameters>>(*schema, I, objects[I]).get()...));
    };
  }(std::index_sequence_for<Parameters...>());
  static std::deque<Binding> bindings;  // Python keeps pointers to these.
  const auto entry = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(invoke));
  Binding& binding = bindings.emplace_back(
      Binding{{name, entry, METH_FASTCALL, nullptr}, sizeof...(Parameters), call});
  module.attr(name) = pybind11::reinterpret_steal<pybind11::object>(
      PyCFunction_New(&binding.definition, pybind11::capsule(&binding).ptr()));
}

// torch.jit.is_tracing, at a fraction of its cost: every call asks.
PyObject* is_tracing(PyObject* /*module*/, PyObject* /*unused*/) {
  return PyBool_FromLong(c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer));
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  using namespace warpnorm;
  static PyMethodDef helpers[] = {{"is_tracing", is_tracing, METH_NOARGS, nullptr}, {}};
  PyModule_AddFunctions(module.ptr(), helpers);
  bind(module, "layer_norm", layer_norm);
  bind(module, "rms_norm", rms_norm);
  bind(module, "add_layer_norm", add_layer_norm);
  bind(module, "add_rms_norm", add_rms_norm);
  bind(module, "gated_rms_norm", gated_rms_norm);
  bind(module, "modulated_layer_norm", modulated_layer_norm);
  bind(module, "modulated_rms_norm", modulated_rms_norm);
  bind(module, "quantized_rms_norm", quantized_rms_norm);
  bind(module, "channels_first_layer_norm", channels_first_layer_norm);
  bind(module, "channels_first_rms_norm", channels_first_rms_norm);
  bind(module, "group_norm", group_norm);
  bind(module, "batch_norm", batch_norm);
  bind(module, "instance_norm", instance_norm);
  bind(module, "weight_norm", weight_norm);
  bind(module, "relu", relu);
  bind(module, "gelu", gelu);
  bind(module, "silu", silu);
  bind(module, "activation", activation);
  bind(module, "gated_activation", gated_activation);
  bind(module, "swiglu", swiglu);
  bind(module, "geglu", geglu);
}
