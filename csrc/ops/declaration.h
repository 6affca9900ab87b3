// What each step of core/steps.h declares, as data. Checks, allocation, autograd and DTensor's
// rules all follow from it.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

#include "core/steps.h"

namespace warpnorm::ops {

struct Declaration {
  struct Slot {
    const char* name = nullptr;  // Null if the step has no such operand.
    Extent extent = Extent::Element;
    bool required = false, saved = false, differentiable = false;
  };

  std::string_view name;
  Family family = Family::Rows;
  std::array<Slot, kOperands> operands;
  // As in RowStep.
  bool may_center = false, sums = false, always_sums = false, shares_gradient = false;
  bool quantizes = false;

  template <typename Step>
  static constexpr Declaration of() {
    Declaration result{Step::name, Step::family, {}};
    Step::Operands::for_each([&]<typename Operand>(Operand) {
      result.operands[Operand::slot] = {Operand::name, Operand::extent, Operand::required,
                                        Operand::saved, Operand::differentiable};
    });
    if constexpr (std::is_base_of_v<RowStep, Step>) {
      result.may_center = Step::kMayCenter;
      result.sums = Step::kSums;
      result.always_sums = Step::kAlwaysSums;
      result.shares_gradient = Step::kSharesGradient;
      result.quantizes = Step::kQuantizes;
    }
    return result;
  }
};

inline constexpr auto kDeclarations = []<typename... All>(List<All...>) {
  return std::array{Declaration::of<All>()...};
}(Steps{});

// The place of the step of that name, or the number of steps.
constexpr int place_of(std::string_view name) {
  return std::ranges::find(kDeclarations, name, &Declaration::name) - kDeclarations.begin();
}

template <typename Step>
inline constexpr int kStep = place_of(Step::name);

}  // namespace warpnorm::ops
