// A direct call from Python for each public op, made from its schema. It takes every argument by
// position, and skips the parsing that torch.ops does, which takes longer than the kernel for a
// single row. python/warpnorm/ops supplies the defaults.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

#include <deque>

namespace {

using c10::IValue;
using c10::TypeKind;

// Each reader gives None for an object that it cannot take.
template <typename T>
IValue read(PyObject* object) {
  pybind11::detail::make_caster<T> caster;
  // Without conversion, an integer is whatever has __index__, such as NumPy's, and never a float.
  const bool converts = !std::is_same_v<T, int64_t>;
  return caster.load(object, converts) ? IValue(pybind11::detail::cast_op<T>(std::move(caster)))
                                       : IValue();
}

IValue read_tensor(PyObject* object) {
  return THPVariable_Check(object) ? IValue(THPVariable_Unpack(object)) : IValue();
}

IValue read_tensor_or_none(PyObject* object) {
  return object == Py_None ? IValue(at::Tensor()) : read_tensor(object);
}

IValue read_dtype(PyObject* object) {
  return THPDtype_Check(object) ? IValue(reinterpret_cast<THPDtype*>(object)->scalar_type)
                                : IValue();
}

IValue read_shape(PyObject* object) {
  if (!PySequence_Check(object) || PyUnicode_Check(object) || PyBytes_Check(object)) return {};
  const auto sizes = pybind11::reinterpret_steal<pybind11::object>(PySequence_Fast(object, ""));
  if (!sizes) {
    PyErr_Clear();
    return {};
  }
  c10::List<int64_t> shape;
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(sizes.ptr()); ++i) {
    const IValue size = read<int64_t>(PySequence_Fast_GET_ITEM(sizes.ptr(), i));
    if (size.isNone()) return {};
    shape.push_back(size.toInt());
  }
  return shape;
}

struct Parameter {
  IValue (*read)(PyObject*);
  const char* expected;  // In Python's words.
  bool optional = false;
};

Parameter parameter_of(const c10::TypePtr& type, const std::string& name) {
  switch (type->kind()) {
    case TypeKind::OptionalType: {
      const Parameter inner = parameter_of(type->containedType(0), name);
      return {inner.read, inner.expected, true};
    }
    case TypeKind::TensorType:  // The add_ norms take None where their schemas say Tensor.
      return {name == "residual" ? read_tensor_or_none : read_tensor, "Tensor"};
    case TypeKind::ListType:
      return {read_shape, "a sequence of ints"};
    case TypeKind::ScalarTypeType:
      return {read_dtype, "torch.dtype"};
    case TypeKind::StringType:
      return {read<std::string>, "str"};
    case TypeKind::FloatType:
      return {read<double>, "float"};
    case TypeKind::BoolType:
      return {read<bool>, "bool"};
    case TypeKind::IntType:
    case TypeKind::SymIntType:
      return {read<int64_t>, "int"};
    default:
      TORCH_CHECK(false, "warpnorm: no binding takes ", name, " of type ", type->str());
  }
}

// A function in Python's own calling convention, which is quicker to enter than pybind's.
struct Binding {
  c10::OperatorHandle op;
  std::string name;
  std::vector<Parameter> parameters;
  PyMethodDef definition;

  [[noreturn]] void refuse(size_t index, PyObject* object) const {
    const Parameter& parameter = parameters[index];
    std::string found = Py_TYPE(object)->tp_name;
    if (parameter.read == read_shape && (PyTuple_Check(object) || PyList_Check(object))) {
      found = pybind11::repr(object);
    } else if (parameter.read == read<int64_t> && PyLong_Check(object)) {
      found = "one of more than 64 bits";
    }
    C10_THROW_ERROR(TypeError, c10::str("warpnorm: ", name, "(): argument '",
                                        op.schema().arguments()[index].name(), "' must be ",
                                        parameter.expected, ", not ", found));
  }
};

// Results are moved, since a second reference in C++ would have torch take one in Python too.
PyObject* as_python(torch::jit::Stack& results) {
  if (results[0].isList()) results = results[0].toListRef().vec();
  const auto wrap = [&](size_t i) { return THPVariable_Wrap(std::move(results[i]).toTensor()); };
  if (results.size() == 1) return wrap(0);
  pybind11::tuple tuple(results.size());
  for (size_t i = 0; i < results.size(); ++i)
    tuple[i] = pybind11::reinterpret_steal<pybind11::object>(wrap(i));
  return tuple.release().ptr();
}

PyObject* invoke(PyObject* capsule, PyObject* const* objects, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  const auto& binding = *static_cast<const Binding*>(PyCapsule_GetPointer(capsule, nullptr));
  const std::vector<Parameter>& parameters = binding.parameters;
  TORCH_CHECK_TYPE(count == std::ssize(parameters), "warpnorm: expected ", parameters.size(),
                   " arguments");
  torch::jit::Stack stack(count);
  // The call drops its arguments. If those were C++'s last references, each would take the GIL.
  c10::SmallVector<at::Tensor, 6> held;
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (parameters[i].optional && objects[i] == Py_None) continue;
    const IValue& argument = stack[i] = parameters[i].read(objects[i]);
    if (argument.isNone()) binding.refuse(i, objects[i]);
    if (argument.isTensor()) held.push_back(argument.toTensor());
  }
  {
    // Without the GIL. pybind's guard would look up its own state each time.
    const std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> released(PyEval_SaveThread(),
                                                                            PyEval_RestoreThread);
    binding.op.callBoxed(stack);
  }
  return as_python(stack);
  END_HANDLE_TH_ERRORS
}

void add_binding(pybind11::module_& module, const c10::OperatorHandle& op,
                 const std::string& name) {
  static std::deque<Binding> bindings;  // Python keeps pointers to these.
  Binding& binding = bindings.emplace_back(Binding{op, name, {}, {}});
  for (const c10::Argument& argument : op.schema().arguments()) {
    binding.parameters.push_back(parameter_of(argument.real_type(), argument.name()));
  }
  const auto entry = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(invoke));
  binding.definition = {binding.name.c_str(), entry, METH_FASTCALL, nullptr};
  module.attr(name.c_str()) = pybind11::reinterpret_steal<pybind11::object>(
      PyCFunction_New(&binding.definition, pybind11::capsule(&binding).ptr()));
}

// torch.jit.is_tracing, at a fraction of its cost: every call asks.
PyObject* is_tracing(PyObject* /*module*/, PyObject* /*unused*/) {
  return PyBool_FromLong(c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer));
}

}  // namespace

// libwarpnorm has been loaded, and has registered its ops.
PYBIND11_MODULE(_C, module) {
  static PyMethodDef helpers[] = {{"is_tracing", is_tracing, METH_NOARGS, nullptr}, {}};
  PyModule_AddFunctions(module.ptr(), helpers);
  constexpr std::string_view kPrefix = "warpnorm::";
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& op : dispatcher.getAllOpNames()) {
    if (!op.name.starts_with(kPrefix) || op.name[kPrefix.size()] == '_') continue;
    add_binding(module, dispatcher.findSchemaOrThrow(op.name.c_str(), ""),
                op.name.substr(kPrefix.size()));
  }
}
