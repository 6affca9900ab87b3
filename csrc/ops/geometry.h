// What differs between the families of kernels: their shapes, and how tensors are laid before them.
#pragma once

#include "ops/call.h"

namespace warpnorm::ops {

// What a checked call's kernel writes, by the slots of Arguments::writes.
struct Launch {
  bool backward;
  Types types;
  const Gradients& writes;
  const Tensor& stats;
};

class Geometry {
 public:
  // Checks the settings against the input, and returns the shape of a Column operand.
  virtual c10::SymIntArrayRef check(const Call& call) const = 0;
  virtual c10::SymDimVector stats_shape(const Call& call) const = 0;
  virtual c10::SymDimVector output_shape(const Call& call) const {
    return c10::SymDimVector(call.input().sym_sizes());
  }
  // Uninitialised memory of the input's shape, or the output's, laid out as the kernel writes it.
  virtual Tensor allocate_element(const Call& call, ScalarType dtype) const = 0;
  virtual Tensor allocate_output(const Call& call) const {
    return allocate_element(call, call.dtype);
  }
  virtual void launch(const Call& call, const Launch& launch) const = 0;
  // The same results from elementary ATen ops. With `summed`, the input is already the step's sum.
  virtual Results plain(const Call& call, Types types, bool summed) const = 0;

 protected:
  ~Geometry() = default;

  static void check_form(const Call& call, Form first, Form last) {
    TORCH_CHECK(call.form >= first && call.form <= last, "warpnorm: ", call.declaration().name,
                " has no form '", name_of(call.form), "'");
  }
  static void check_centering(const Call& call) {
    check_form(call, centering(call.declaration().may_center), Form::Floored);
    TORCH_CHECK(call.centered() || !call.operands[Bias::slot].defined(),
                "warpnorm: RMSNorm takes no bias");
  }
};

const Geometry& row_geometry();
const Geometry& channels_first_geometry();
const Geometry& channel_geometry();
const Geometry& pointwise_geometry();
const Geometry& rotary_geometry();

inline const Geometry& geometry_of(const Call& call) {
  constexpr std::array kByFamily = {row_geometry, channels_first_geometry, channel_geometry,
                                    pointwise_geometry, rotary_geometry};
  return kByFamily[static_cast<size_t>(call.declaration().family)]();
}

// A row step's source_backward on whole tensors, from the gradient of its sum.
Gradients plain_sum_backward(const Call& call, const Tensor& grad);

// The forward call whose output is the input's gradient in this backward call of Rotary.
Call transpose_of(Call call);

// A channel norm's plain output, with its mean and variance as [samples or 1, groups, 1].
struct PlainChannelNorm {
  Tensor output, mean, variance;
};
PlainChannelNorm plain_channel_norm(const Call& call);

// Of input of shape [batch, channels, ...].
c10::SymInt channels_of(const Tensor& input);
c10::SymInt positions_of(const Tensor& input);

// The fields of GroupStats, along the last dimension of a channel norm's stats.
enum StatsField : uint8_t { kRstd, kPivot, kCorrection, kVariance, kStatsFields };

}  // namespace warpnorm::ops
