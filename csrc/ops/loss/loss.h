// Cross-entropy, alone or with the linear layer before it. It is no step, since a row's result is
// one number and its target an integer. So it has private ops and autograd nodes of its own.
//
//   kernels.cpp    checks, and the kernels on tensors
//   slices.cpp     the linear layer, a slice of rows at a time
//   plain.cpp      both in elementary ATen ops
//   autograd.cpp   the private ops and their derivatives
#pragma once

#include <ATen/TensorOperators.h>

#include <array>

#include "ops/tensors.h"

namespace warpnorm::ops::loss {

// All of a call but its logits. Its result is factor * each row's loss, or their sum.
struct Loss {
  Tensor target;
  // Absent for 1, a scalar, or one for each row unless summed. A gradient is that of the sum of the
  // result, so backward passes the incoming gradient as a factor.
  Tensor factor;
  bool summed = false;
  int64_t ignore_index = 0;
  double label_smoothing = 0;
  double scale = 1;
  std::optional<double> softcap;
};

// The logits are linear(input, weight, bias), with all three cast to `dtype`.
struct Head {
  Tensor input, weight, bias;
  ScalarType dtype = at::kFloat;
};

// Of the input, the weight and the bias.
using HeadWanted = std::array<bool, 3>;
using HeadGradients = std::array<Tensor, 3>;

void check(const Loss& loss, const Tensor& logits);
void check(const Loss& loss, const Head& head);
// On a GPU this waits for nothing, and fails as a device-side assertion.
void check_range(const Loss& loss, int64_t classes);

// These two write into tensors that are given. grad_logits may be the logits.
void launch_forward(const Loss& loss, const Tensor& logits, const Tensor& losses,
                    const Tensor& stats);
void launch_backward(const Loss& loss, const Tensor& logits, const Tensor& stats,
                     const Tensor& grad_logits);
Tensor reduced(const Loss& loss, const Tensor& losses);
Tensor allocate_result(const Loss& loss, const Tensor& input);

// The result, and the statistics of each row.
Pair forward(const Loss& loss, const Tensor& logits);
Tensor backward(const Loss& loss, const Tensor& logits, const Tensor& stats);
std::pair<Tensor, HeadGradients> in_slices(const Loss& loss, const Head& head, HeadWanted wanted);

Tensor plain(const Loss& loss, const Tensor& logits);
Tensor plain(const Loss& loss, const Head& head);

// Through the dispatcher, or by the plain definition where that cannot serve.
Tensor run(const Loss& loss, const Tensor& logits);
Tensor run(const Loss& loss, const Head& head);

}  // namespace warpnorm::ops::loss
