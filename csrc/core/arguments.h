// The arguments of each kernel. The op layer has checked them all, and no size is zero.
#pragma once

#include "core/activations.h"
#include "core/operands.h"

namespace warpnorm {

// ---- Rows: LayerNorm and RMSNorm, with an optional residual ----

// A row's saved statistics, in the accumulator type, such that
//   xhat = ((x - pivot) - correction) * rstd.
// The mean is pivot + correction. Kept apart, the two resolve a deviation of 1 at a mean of 1e6.
// LayerNorm saves {rstd, pivot, correction} and RMSNorm {rstd}.
WARPNORM_INLINE constexpr int row_stats_size(bool centered) { return centered ? 3 : 1; }

// output = xhat * (weight + weight_offset) + bias. Without a weight the scale is 1.
struct RowNorm {
  Types types;
  int64_t rows = 0;
  int64_t width = 0;
  bool centered = false;  // LayerNorm rather than RMSNorm. Only LayerNorm can have a bias.
  Array weight;           // Optional.
  double weight_offset = 0;
  void* stats = nullptr;  // [rows][row_stats_size]. Optional in forward.
};

struct RowForward : RowNorm {
  Rows input;
  Rows residual;  // Optional.
  Array bias;     // Optional.
  Array output;
  Array summed;  // input + residual, present with residual. The norm sees it as stored.
  double eps = 0;
  bool round_before_scale = false;  // RMSNorm only: round xhat to types.narrowest, a half type.
};

// With g = grad_output * scale, and mean(g) left out for RMSNorm:
//   grad_input = rstd * ((g - mean(g)) - xhat * mean(g * xhat)) + grad_summed
// Rounding before the scale counts as the identity.
struct RowBackward : RowNorm {
  Rows input;  // What was normalised: `summed`, if there was a residual.
  Rows grad_output;
  Rows grad_summed;   // Optional.
  Array grad_input;   // Optional.
  Array grad_cast;    // Optional, only with grad_input: the same values in another type.
  Array grad_weight;  // Optional.
  Array grad_bias;    // Optional.
};

// ---- Channels: GroupNorm, InstanceNorm, BatchNorm and WeightNorm ----

// One group's saved statistics. The first three are as for a row; the variance is biased.
template <typename Acc>
struct GroupStats {
  Acc rstd, pivot, correction, variance;
};

enum class Reduction : uint8_t {
  Group,   // Mean and variance of each group of each sample: stats[samples][groups].
  Batch,   // Mean and variance of each channel over all samples: stats[channels].
  Given,   // As Batch, but read from `mean` and `variance`, and so constant in backward.
  Length,  // As Batch, with no mean and rstd = 1 / sqrt(sum(x^2)).
};

// output = activation(xhat * weight + bias), with a weight and a bias for each channel.
// Full-size operands are [samples][channels][positions], or [samples][positions][channels] if
// channels_last. With one position the layout is always called channels_last, and a
// channels_last reduction over the batch always arrives as a single sample.
struct ChannelNorm {
  Types types;
  int64_t samples = 0;
  int64_t channels = 0;
  int64_t positions = 0;
  int64_t groups = 0;  // Equal to channels unless the reduction is Group.
  bool channels_last = false;
  Reduction reduction = Reduction::Group;
  Activation activation = Activation::Identity;  // One of FusedActivations.
  Array input;
  Array weight;           // Optional.
  Array bias;             // Optional.
  void* stats = nullptr;  // GroupStats. Forward writes them for every reduction.
};

struct ChannelForward : ChannelNorm {
  Array mean, variance;  // For Reduction::Given.
  Array output;
  double eps = 0;
};

// With g = activation'(xhat * weight + bias) * grad_output * weight, over each group:
//   Group, Batch: grad_input = rstd * ((g - mean(g)) - xhat * mean(g * xhat))
//   Length:       grad_input = rstd * (g - xhat * sum(g * xhat))
//   Given:        grad_input = rstd * g
struct ChannelBackward : ChannelNorm {
  Array grad_output;
  Array grad_input;   // Optional.
  Array grad_weight;  // Optional.
  Array grad_bias;    // Optional.
};

// running = (1 - momentum) * running + momentum * (the statistic, averaged over samples).
struct RunningUpdate {
  Types types;
  int64_t samples = 0;
  int64_t channels = 0;
  const void* stats = nullptr;  // GroupStats[samples][channels].
  Array mean, variance;
  double momentum = 0;
  double unbias = 1;  // The factor n / (n - 1) on the variance.
};

// ---- Pointwise: plain and gated activations ----

// output = activation(input + bias), or activation(input) * up. Never both bias and up.
// A dense tensor with no bias arrives as one long row.
struct Pointwise {
  Types types;
  int64_t rows = 0;
  int64_t width = 0;
  Activation activation = Activation::Relu;  // One of PointwiseActivations.
  Rows input;
  Rows up;     // Optional.
  Array bias;  // Optional.
};

struct PointwiseForward : Pointwise {
  Rows output;
};

struct PointwiseBackward : Pointwise {
  Rows grad_output;
  Rows grad_input;
  Rows grad_up;     // Present with up.
  Array grad_bias;  // Optional: column sums of grad_input, taken before it is rounded.
};

}  // namespace warpnorm
