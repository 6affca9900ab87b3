// What a step is made of. A step is the arithmetic that one kernel does around its reduction: a
// struct in core/steps/ that holds its formulas, and lists its `Operands` and those of them that
// are `Saved` for backward.
//
// Formulas are generic over the policy M of activations.h, whose Value may also be a thread's pack
// of elements, or a whole tensor. For steps it provides as well
//   activate(formula, x), differentiate(formula, x, grad), and zero_if_less(a, b, value).
// A norm's formulas see the operands through `at`, which stands for one Value's elements:
//   at.read(Operand)              its values, adjusted, or its `absent` value
//   at.has(Operand)               whether it was given
//   at.gradient(Operand, a[, b])  reports a or a * b as these elements' share of its gradient
//   at.round_to_half(x)           to the call's half type, if it has one
//   at.uniform(Operand)           random numbers in [0, 1), from that key and the elements' index
//   at.args                       the call's Arguments
//   At::kCentered, At::kMixed     false if the norm is known to have no mean, or the call one type
#pragma once

#include "core/arguments.h"

namespace warpnorm {

template <typename... Items>
struct List {
  template <typename F>
  static WARPNORM_INLINE constexpr void for_each(F&& f) {
    (f(Items{}), ...);
  }
};

// An operand is a type. Each has its `name`, and overrides what else it needs to.
template <int Slot, Extent E>
struct Operand {
  static constexpr int slot = Slot;
  static constexpr Extent extent = E;
  static constexpr bool required = false;
  static constexpr bool differentiable = true;
  // Adding this changes no value, not even the sign of a zero.
  static constexpr double absent = -0.0;

  template <typename M>
  static WARPNORM_INLINE ValueOf<M> adjust(ValueOf<M> stored, const Arguments& /*args*/) {
    return stored;
  }
};

struct Input : Operand<kInput, Extent::Element> {
  static constexpr const char* name = "input";
  static constexpr bool required = true;
};
struct GradOutput : Operand<kGradOutput, Extent::Element> {
  static constexpr bool required = true;
};
struct GradSummed : Operand<kGradSummed, Extent::Element> {};
// The input as it was before the sum. Backward has it only for the gradient of a branch scale.
struct Branch : Operand<kBranch, Extent::Element> {};

// One of Arguments::options in every lane.
template <typename M>
WARPNORM_INLINE ValueOf<M> option(const Arguments& args, int index) {
  return M::splat(args.options[index].template as<typename M::Scalar>());
}

template <typename At>
using ValueAt = ValueOf<typename At::Math>;

// A step around a norm over rows, with the defaults that it may override. In forward:
//   summed = sum(at), if kSums and it is asked for. It is stored, and is the Input from then on,
//     in backward too.
//   output = finish(at, xhat), where xhat normalises source(at).
// In backward, finish_backward(at, xhat, grad_output) gives the gradient of xhat, and
// source_backward(at, grad) takes that of the source. Both report their operands' gradients.
struct RowStep {
  static constexpr Family family = Family::Rows;
  static constexpr bool kMayCenter = true;
  // Whether it can have a sum, and whether it has one even with only the input given.
  static constexpr bool kSums = false, kAlwaysSums = false;
  // The operands that sum() reads. The sum has the type of the last Element among them that is
  // given. One that is not saved gets a gradient of the sum's shape and type.
  using Addends = List<>;
  // Whether the BranchScale of branch_scale.h is among them.
  static constexpr bool kScales = false;
  // Whether, without a branch scale, they have the very gradient of the input.
  static constexpr bool kSharesGradient = false;
  // Whether each row of the output is scaled into bytes: see quantization.h.
  static constexpr bool kQuantizes = false;
  // Whether backends compile further variants of it, which trade build time for speed.
  static constexpr bool kSpecialised = false;

  template <typename At>
  static WARPNORM_INLINE ValueAt<At> source(const At& at) {
    return at.read(Input{});
  }
  template <typename At>
  static WARPNORM_INLINE void source_backward(const At& at, ValueAt<At> grad) {
    at.gradient(Input{}, grad);
  }
};

}  // namespace warpnorm
