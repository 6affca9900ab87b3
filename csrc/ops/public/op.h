// The one declaration of a public op:
//
//   WARPNORM_OP(Tensor, gelu, (Tensor, input), (Name, approximate, "none")) { return ...; }
//
// That is its result, its name, and each parameter as (type, name) or (type, name, default in a
// schema's words). It gives the schema `gelu(Tensor input, str approximate="none") -> Tensor`, the
// body that the dispatcher runs, and the function of warpnorm.h, which calls the dispatcher.
// bindings.cpp makes the Python binding from the schema. Use it in the namespace warpnorm.
#pragma once

#include <warpnorm/warpnorm.h>

#include "ops/dispatch.h"

namespace warpnorm::ops {

// Types that say more than their C++ ones.
template <typename T>
struct FirstKeyword {};  // In Python, it and all after it are passed by name.
template <char AliasSet>
struct Written {};       // An optional tensor that the op writes to.
struct TensorOrNone {};  // None arrives as an undefined tensor.
struct Chance {};        // A probability. It marks the op as random, so that no compiler folds it.

// A type's words in a schema, and how it is passed to the body and to the function of warpnorm.h.
template <typename Body, typename Api = Body>
struct Passing {
  using InBody = Body;
  using InApi = Api;
  std::string schema;
  bool random = false;
};

template <typename T>
using Of = std::type_identity<T>;

inline Passing<const Tensor&> passing(Of<Tensor>) { return {"Tensor"}; }
inline Passing<const OptionalTensor&> passing(Of<OptionalTensor>) { return {"Tensor?"}; }
inline Passing<const Tensor&, const OptionalTensor&> passing(Of<TensorOrNone>) {
  return {"Tensor"};
}
inline Passing<Shape, at::IntArrayRef> passing(Of<Shape>) { return {"SymInt[]"}; }
inline Passing<c10::SymInt, int64_t> passing(Of<c10::SymInt>) { return {"SymInt"}; }
inline Passing<int64_t> passing(Of<int64_t>) { return {"int"}; }
inline Passing<double> passing(Of<double>) { return {"float"}; }
inline Passing<double> passing(Of<Chance>) { return {"float", true}; }
inline Passing<bool> passing(Of<bool>) { return {"bool"}; }
inline Passing<Name> passing(Of<Name>) { return {"str"}; }
inline Passing<ScalarType> passing(Of<ScalarType>) { return {"ScalarType"}; }
inline Passing<Pair> passing(Of<Pair>) { return {"(Tensor, Tensor)"}; }
inline Passing<std::vector<Tensor>> passing(Of<std::vector<Tensor>>) { return {"Tensor[]"}; }

template <typename T>
Passing<std::optional<T>> passing(Of<std::optional<T>>) {
  return {passing(Of<T>()).schema + "?"};
}
template <char AliasSet>
Passing<const OptionalTensor&> passing(Of<Written<AliasSet>>) {
  return {std::string("Tensor(") + AliasSet + "!)?"};
}
template <typename T>
auto passing(Of<FirstKeyword<T>>) {
  auto inner = passing(Of<T>());
  inner.schema.insert(0, "*, ");
  return inner;
}

template <typename T>
using InBody = typename decltype(passing(Of<T>()))::InBody;
template <typename T>
using InApi = typename decltype(passing(Of<T>()))::InApi;

template <typename T>
InBody<T> to_body(InApi<T> given) {
  if constexpr (std::is_same_v<T, TensorOrNone>) {
    return value(given);
  } else if constexpr (std::is_same_v<T, Shape>) {
    return c10::fromIntArrayRefSlow(given);
  } else {
    return given;  // NOLINT(bugprone-return-const-ref-from-parameter): it outlives the call
  }
}

template <typename T>
Parameter parameter(const char* text) {
  const auto type = passing(Of<T>());
  return {type.schema + " " + text, type.random};
}

}  // namespace warpnorm::ops

namespace warpnorm {
using namespace ops;
}

// WARPNORM_MAP(f, (a, b), (c)) is f(a, b), f(c). Each rescan lets it take one more step.
#define WARPNORM_MAP(f, ...) WARPNORM_RESCAN_16(WARPNORM_MAP_FIRST(f, __VA_ARGS__))
#define WARPNORM_MAP_FIRST(f, first, ...) \
  f first __VA_OPT__(, WARPNORM_MAP_REST WARPNORM_LATER(f, __VA_ARGS__))
#define WARPNORM_MAP_REST() WARPNORM_MAP_FIRST
#define WARPNORM_LATER ()
#define WARPNORM_RESCAN_16(...) \
  WARPNORM_RESCAN_4(WARPNORM_RESCAN_4(WARPNORM_RESCAN_4(WARPNORM_RESCAN_4(__VA_ARGS__))))
#define WARPNORM_RESCAN_4(...) WARPNORM_RESCAN(WARPNORM_RESCAN(WARPNORM_RESCAN(__VA_ARGS__)))
#define WARPNORM_RESCAN(...) __VA_ARGS__

// NOLINTBEGIN(bugprone-macro-parentheses): these take types
#define WARPNORM_IN_BODY(Type, name, ...) InBody<Type> name
#define WARPNORM_IN_API(Type, name, ...) InApi<Type> name
#define WARPNORM_TO_BODY(Type, name, ...) to_body<Type>(name)
#define WARPNORM_IN_SCHEMA(Type, name, ...) parameter<Type>(#name __VA_OPT__("=") #__VA_ARGS__)

// Within a body, another op's name is that op's body, which skips the dispatcher.
#define WARPNORM_OP(Result, name, ...)                                                        \
  namespace body {                                                                            \
  static Result name(WARPNORM_MAP(WARPNORM_IN_BODY, __VA_ARGS__));                            \
  }                                                                                           \
  Result name(WARPNORM_MAP(WARPNORM_IN_API, __VA_ARGS__)) {                                   \
    return handle<body::name>("warpnorm::" #name)                                             \
        .call(WARPNORM_MAP(WARPNORM_TO_BODY, __VA_ARGS__));                                   \
  }                                                                                           \
  using Declared_##name = decltype(name); /* Ambiguous if warpnorm.h has other parameters. */ \
  TORCH_LIBRARY_FRAGMENT(warpnorm, library) {                                                 \
    define_public(library, #name, {WARPNORM_MAP(WARPNORM_IN_SCHEMA, __VA_ARGS__)},            \
                  passing(Of<Result>()).schema, kernel_of<body::name>);                       \
  }                                                                                           \
  Result body::name(WARPNORM_MAP(WARPNORM_IN_BODY, __VA_ARGS__))
// NOLINTEND(bugprone-macro-parentheses)
