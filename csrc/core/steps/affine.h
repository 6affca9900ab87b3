// xhat * (weight + weight_offset) + bias, which most steps start their output from.
#pragma once

#include "core/step.h"

namespace warpnorm {

// Options. Without a weight the offset is zero. RMSNorm can round xhat before it is scaled.
inline constexpr int kWeightOffset = 0, kRoundBeforeScale = 1;

struct Weight : Operand<1, Extent::Column> {
  static constexpr const char* name = "weight";
  static constexpr double absent = 1;

  template <typename M>
  static WARPNORM_INLINE ValueOf<M> adjust(ValueOf<M> stored, const Arguments& args) {
    return stored + option<M>(args, kWeightOffset);
  }
};

// Only a centred norm has one.
struct Bias : Operand<2, Extent::Column> {
  static constexpr const char* name = "bias";
};

template <typename W = Weight>
struct Affine : RowStep {
  template <typename At>
  static WARPNORM_INLINE ValueAt<At> finish(const At& at, ValueAt<At> xhat) {
    if constexpr (At::kCentered) {
      return At::Math::fma(xhat, at.read(W{}), at.read(Bias{}));
    } else {
      if (at.args.options[kRoundBeforeScale].nonzero) xhat = at.round_to_half(xhat);
      return xhat * at.read(W{});
    }
  }

  // Rounding counts as the identity.
  template <typename At>
  static WARPNORM_INLINE ValueAt<At> finish_backward(const At& at, ValueAt<At> xhat,
                                                     ValueAt<At> grad) {
    at.gradient(W{}, grad, xhat);
    if constexpr (At::kCentered) at.gradient(Bias{}, grad);
    return grad * at.read(W{});
  }
};

// Whether every Column operand is there, in the input's type, and needs no adjusting.
WARPNORM_INLINE bool has_direct_columns(const RowArguments& args) {
  const auto direct = [&](int slot) {
    return args.reads[slot].data && args.reads[slot].dtype == args.types.narrowest;
  };
  return direct(Weight::slot) && (!args.centered || direct(Bias::slot)) &&
         !args.options[kWeightOffset].nonzero;
}

struct ChannelsFirstNorm : Affine<> {
  static constexpr const char* name = "channels_first";
  static constexpr Family family = Family::ChannelsFirst;
  using Operands = List<Input, Weight, Bias>;
  using Saved = Operands;
};

}  // namespace warpnorm
