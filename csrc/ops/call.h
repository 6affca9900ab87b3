// One use of a step, forward or backward. Every public op comes down to one.
#pragma once

#include <torch/version.h>

#include "ops/declaration.h"
#include "ops/tensors.h"

namespace warpnorm::ops {

// The variants within a family: three for the norms over rows or positions, of which the last has
// no mean and takes eps for a floor; a Reduction each for channels; and for a gate whether `up` is
// a tensor apart, the input's second half, or every other element of it.
enum class Form : uint8_t {
  Centered,
  Uncentered,
  Floored,
  Group,
  Batch,
  Given,
  Length,
  Apart,
  Halves,
  Pairs
};

inline constexpr std::array<std::string_view, 10> kFormNames = {
    "centered", "uncentered", "floored", "group",  "batch",
    "given",    "length",     "apart",   "halves", "pairs"};

inline Form centering(bool centered) { return centered ? Form::Centered : Form::Uncentered; }

using Options = std::array<double, kOptions>;

struct RunningStats;

struct Call {
  int step = 0;
  // By the step's slots. In backward also kBranch, kGradOutput and kGradSummed, and kInput is what
  // was normalised: the sum, if there was one.
  std::array<Tensor, kReads> operands;
  Form form = Form::Centered;
  c10::SymInt size = 1;  // Rows: how many of the last dimensions make one. Channels: the groups.
  Activation activation = Activation::Identity;
  double eps = 0;
  Options options{};
  ScalarType dtype = at::kFloat;  // Of the output, or in backward of the input's gradient.
  // Those that the forward kernel is to update. No schema has them: see RunningStats::can_join.
  const RunningStats* running = nullptr;
  bool overwrites = false;  // Whether the input's memory takes the output: see overwriting.cpp.

  const Declaration& declaration() const { return kDeclarations[step]; }
  const Tensor& input() const { return operands[kInput]; }
  bool centered() const { return form == Form::Centered; }
  bool draws() const { return declaration().key >= 0 && operands[declaration().key].defined(); }
  bool scales() const { return declaration().scales && operands[BranchScale::slot].defined(); }
  bool shares_gradient() const { return declaration().shares_gradient && !scales(); }
  bool sums() const {
    return declaration().always_sums || std::ranges::any_of(declaration().addends, [&](int slot) {
             return slot != kInput && operands[slot].defined();
           });
  }
  ScalarType summed_dtype() const {
    ScalarType dtype = input().scalar_type();
    for (const int slot : declaration().addends) {
      const bool full_size = declaration().operands[slot].extent == Extent::Element;
      if (full_size && operands[slot].defined()) dtype = operands[slot].scalar_type();
    }
    return dtype;
  }
};

// Each may be absent but the output.
struct Results {
  Tensor output, summed, stats;
};

using Gradients = std::array<Tensor, kGradients>;
using Wanted = std::array<bool, kGradients>;

// Without a weight there is nothing to offset.
inline Options affine_options(const Tensor& weight, double offset, bool round_before_scale) {
  return {weight.defined() ? offset : 0, static_cast<double>(round_before_scale)};
}

// Whether torch's clamp has a slope at its very bound.
inline constexpr bool kClampSlopesAtBound = TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 14;

// The activation of that name in a table of formulas.
template <typename Table>
Activation parse_activation(std::string_view name) {
  std::optional<Activation> found;
  Table::for_each([&](auto formula) {
    if (name == formula.name) found = formula.kind;
  });
  if (found) return *found;
  std::string known;
  Table::for_each([&](auto formula) {
    if (formula.kind != Activation::Identity) known += c10::str(" '", formula.name, "'");
  });
  TORCH_CHECK(false, "warpnorm: unknown activation '", name, "'; expected one of", known);
}

inline Activation fused_activation(OptionalName name) {
  return name ? parse_activation<FusedActivations>(*name) : Activation::Identity;
}

inline Call pointwise_call(int step, const Tensor& input, const Tensor& partner, Form form,
                           std::string_view kind) {
  const bool promotes = partner.defined() && step != kStep<BiasedActivation>;
  return {.step = step,
          .operands = {input, partner},
          .form = form,
          .activation = parse_activation<PointwiseActivations>(kind),
          .dtype = promotes ? c10::promoteTypes(input.scalar_type(), partner.scalar_type())
                            : input.scalar_type()};
}

inline std::string_view name_of(Activation kind) {
  std::string_view name = formula::Identity::name;
  PointwiseActivations::visit(kind, [&](auto formula) { name = formula.name; });
  return name;
}

template <typename Table>
void check_activation(Activation kind) {
  bool listed = false;
  Table::visit(kind, [&](auto /*formula*/) { listed = true; });
  if (!listed) parse_activation<Table>(name_of(kind));
}

inline std::string_view name_of(Form form) { return kFormNames.at(static_cast<size_t>(form)); }

inline Form parse_form(std::string_view name) {
  const auto* found = std::ranges::find(kFormNames, name);
  TORCH_CHECK(found != kFormNames.end(), "warpnorm: unknown form '", name, "'");
  return static_cast<Form>(found - kFormNames.begin());
}

}  // namespace warpnorm::ops
