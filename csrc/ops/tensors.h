// The op layer's words for tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <tuple>

#include "core/operands.h"

namespace warpnorm::ops {

using at::ScalarType;
using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using OptionalType = std::optional<ScalarType>;
using Name = std::string_view;
using OptionalName = std::optional<Name>;
using Shape = c10::SymIntArrayRef;
using Pair = std::tuple<Tensor, Tensor>;

// Within this layer, an absent tensor is an undefined one.
inline const Tensor
    kAbsent;  // NOLINT(bugprone-throwing-static-initialization): it allocates nothing

C10_ALWAYS_INLINE const Tensor& value(const OptionalTensor& tensor) {
  return tensor ? *tensor : kAbsent;
}

template <typename T>
C10_ALWAYS_INLINE OptionalTensor optional(T&& tensor) {
  return tensor.defined() ? OptionalTensor(std::forward<T>(tensor)) : std::nullopt;
}

inline ScalarType accumulator_type(ScalarType dtype) {
  return dtype == at::kDouble ? at::kDouble : at::kFloat;
}

inline bool is_half(ScalarType dtype) { return dtype == at::kBFloat16 || dtype == at::kHalf; }

inline DType dtype_of(ScalarType dtype) {
  // In the order of DType.
  constexpr std::array kTypes = {at::kFloat,         at::kBFloat16, at::kHalf, at::kDouble,
                                 at::kFloat8_e4m3fn, at::kChar,     at::kLong};
  return static_cast<DType>(std::ranges::find(kTypes, dtype) - kTypes.begin());
}

inline bool is_dense(const Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested();
}

// Autograd may hand a dense result a sparse gradient, as a sparse embedding or gather makes.
inline Tensor densified(const Tensor& grad) {
  return !grad.defined() || is_dense(grad) ? grad : grad.to_dense();
}

inline at::MemoryFormat memory_format(const Tensor& tensor) {
  return tensor.suggest_memory_format(/*channels_last_strides_exact_match=*/true);
}

}  // namespace warpnorm::ops
