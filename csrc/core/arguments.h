// The arguments of each kernel. The op layer has checked them all, and no size is zero.
#pragma once

#include "core/activations.h"
#include "core/operands.h"

namespace warpnorm {

// Kernels are organised by the shape of their reduction.
enum class Family : uint8_t { Rows, ChannelsFirst, Channels, Pointwise, Rotary };

// A step numbers its operands from kInput up. Each may have a gradient.
inline constexpr int kInput = 0, kOperands = 7, kGradients = kOperands;
// Backward reads three more.
inline constexpr int kBranch = kOperands, kGradOutput = kBranch + 1, kGradSummed = kBranch + 2;
inline constexpr int kReads = kGradSummed + 1;
inline constexpr int kOutput = 0, kSummed = 1;
inline constexpr int kOptions = 4;

// In both accumulator types, which spares a GPU's threads all arithmetic in double.
struct Number {
  double wide = 0;
  float narrow = 0;
  bool nonzero = false;

  Number() = default;
  WARPNORM_INLINE Number(double value)
      : wide(value), narrow(static_cast<float>(value)), nonzero(value != 0) {}

  template <typename Acc>
  WARPNORM_INLINE Acc as() const {
    if constexpr (sizeof(Acc) == sizeof(float)) {
      return narrow;
    } else {
      return wide;
    }
  }
};

struct Arguments {
  int step = 0;  // Its place in core/steps.h.
  Types types;
  Activation activation = Activation::Identity;
  // A norm over rows or positions divides by sqrt(max(variance, floor) + eps). From floored_rstd
  // up, an rstd is the floor's.
  Number eps, floor, floored_rstd = INFINITY;
  Number options[kOptions];
  Rows reads[kReads];
  // In forward kOutput and kSummed. In backward the gradient of each operand, if it is wanted.
  Rows writes[kGradients];
  void* stats = nullptr;  // In the accumulator type. Forward writes them, and backward reads them.
};

// ---- Rows: a norm over each row ----

// A row saves the first of its Statistics, or all three if it is centred.
WARPNORM_INLINE constexpr int row_stats_size(bool centered) { return centered ? 3 : 1; }

// All that is written is contiguous, and stats are [rows][row_stats_size], optional in forward.
// A Sample operand is read as if it had a row for each row.
struct RowArguments : Arguments {
  int64_t rows = 0;
  int64_t width = 0;
  Number inverse_width;
  bool centered = false;  // LayerNorm rather than RMSNorm.
  // Rows are [any][samples][run]. If each is a sample of its own, they count as one, and the
  // gradient of a Sample operand is written like an Element's.
  bool sample_per_row = false;
  int64_t samples = 1;
  int64_t run = 1;

  WARPNORM_INLINE int64_t row_of_sample(int64_t sample, int64_t index) const {
    return samples == 1 ? index : (index / run * samples + sample) * run + index % run;
  }
  WARPNORM_INLINE bool sums_gradient(Extent extent) const {
    return extent == Extent::Column || (extent == Extent::Sample && !sample_per_row);
  }
};

// ---- ChannelsFirst: a norm over the channels of each position ----

// Element operands are [samples][channels][positions], and stats [samples][row_stats_size]
// [positions], optional in forward.
struct ChannelsFirstArguments : Arguments {
  int64_t samples = 0;
  int64_t channels = 0;
  int64_t positions = 0;
  Number inverse_channels;
  bool centered = false;
};

// ---- Channels: GroupNorm, InstanceNorm, BatchNorm and WeightNorm ----

enum class Reduction : uint8_t {
  Group,   // Mean and variance of each group of each sample: stats[samples][groups].
  Batch,   // Mean and variance of each channel over all samples: stats[channels].
  Given,   // As Batch, but read from operands, and so constant in backward.
  Length,  // As Batch, with no mean and rstd = 1 / sqrt(sum(x^2)).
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

// Element operands are [samples][channels][positions], or [samples][positions][channels] if
// channels_last. With one position the layout is always called channels_last, and a channels_last
// reduction over the batch always arrives as a single sample. The stats are GroupStats.
struct ChannelArguments : Arguments {
  int64_t samples = 0;
  int64_t channels = 0;
  int64_t positions = 0;
  int64_t groups = 0;  // Equal to channels unless the reduction is Group.
  bool channels_last = false;
  Reduction reduction = Reduction::Group;
  RunningUpdate running;  // If it has a mean, the forward of Reduction::Batch does this too.
};

// ---- Pointwise: activations, gated or not ----

// A dense tensor with no Column operand arrives as one long row.
struct PointwiseArguments : Arguments {
  int64_t rows = 0;
  int64_t width = 0;
  // The input and its gradient have rows of twice the width, and alternate with their partner's.
  bool paired = false;
};

// ---- Rotary: rotary embedding, alone or after an RMSNorm of each row ----

// All operands that have rows number them alike: their `sizes` are the same, and not zero. There
// are no stats. Backward is RotaryNorm's alone, and leaves out the gradients of cos and sin.
struct RotaryArguments : Arguments {
  int64_t rows = 0;
  int64_t width = 0;
  int64_t angles = 0;  // The width of cos and sin, which is even. At zero they have no data.
  Number inverse_width;
  bool interleaved = false;  // Whether a pair is neighbours, rather than half the angles apart.
  // The weight's gradient is [heads][width], and each head has an equal run of the rows.
  int64_t heads = 1;
};

}  // namespace warpnorm
