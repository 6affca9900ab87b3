#include "ops/nested.h"

#include <ATen/ops/_nested_get_jagged_dummy.h>
#include <ATen/ops/_nested_get_lengths.h>
#include <ATen/ops/_nested_get_max_seqlen.h>
#include <ATen/ops/_nested_get_min_seqlen.h>
#include <ATen/ops/_nested_get_offsets.h>
#include <ATen/ops/_nested_get_ragged_idx.h>
#include <ATen/ops/_nested_get_values.h>
#include <ATen/ops/_nested_tensor_from_tensor_list.h>
#include <ATen/ops/_nested_view_from_jagged.h>
#include <ATen/ops/cat.h>

namespace warpnorm::ops {
namespace {

// Applies the op to each component, and joins the lists of results.
Pair map_components(const Tensor& input, const Tensor& partner, const DenseOp& op,
                    const std::function<Tensor(at::TensorList)>& join) {
  std::vector<Tensor> firsts = input.unbind();
  std::vector<Tensor> seconds =
      partner.defined() ? partner.unbind() : std::vector<Tensor>(firsts.size());
  if (firsts.empty()) return {input.clone(), partner.defined() ? partner.clone() : partner};
  for (size_t i = 0; i < firsts.size(); ++i) {
    std::tie(firsts[i], seconds[i]) = op(firsts[i], seconds[i]);
  }
  return {join(firsts), seconds[0].defined() ? join(seconds) : Tensor()};
}

Tensor jagged_like(const Tensor& like, const Tensor& values) {
  if (!values.defined()) return {};
  return at::_nested_view_from_jagged(
      values, at::_nested_get_offsets(like), at::_nested_get_jagged_dummy(like),
      optional(at::_nested_get_lengths(like)), at::_nested_get_ragged_idx(like),
      optional(at::_nested_get_min_seqlen(like)), optional(at::_nested_get_max_seqlen(like)));
}

Pair map_jagged(const Tensor& input, const Tensor& partner, int64_t dims, const DenseOp& op) {
  const int64_t ragged = at::_nested_get_ragged_idx(input);
  const Tensor values = at::_nested_get_values(input);
  if (dims < input.dim() - ragged) {
    const auto [first, second] =
        op(values, partner.defined() ? at::_nested_get_values(partner) : partner);
    return {jagged_like(input, first), jagged_like(input, second)};
  }
  return map_components(input, partner, op, [&](at::TensorList parts) {
    const Tensor joined = at::cat(parts, ragged - 1);
    TORCH_CHECK(joined.sym_sizes() == values.sym_sizes(),
                "warpnorm: this op cannot span the ragged dimension of input of shape ",
                input.sym_sizes());
    return jagged_like(input, joined);
  });
}

}  // namespace

Pair map_nested(const Tensor& input, const char* partner_name, const Tensor& partner, int64_t dims,
                const DenseOp& op) {
  const bool jagged = input.layout() == at::kJagged;
  TORCH_CHECK(!partner.defined() || (partner.is_nested() && partner.layout() == input.layout() &&
                                     (jagged ? partner.sym_sizes() == input.sym_sizes()
                                             : partner.size(0) == input.size(0))),
              "warpnorm: ", partner_name, " must be a nested tensor of the same layout and shape");
  TORCH_CHECK(dims < input.dim(), "warpnorm: cannot span the batch dimension of a nested input");
  if (jagged) return map_jagged(input, partner, dims, op);
  return map_components(input, partner, op, [](at::TensorList parts) {
    return at::_nested_tensor_from_tensor_list(parts);
  });
}

}  // namespace warpnorm::ops
