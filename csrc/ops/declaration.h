// What each step of core/steps.h declares, as data. Checks, allocation, autograd and DTensor's
// rules all follow from it.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <string_view>

#include "core/steps.h"

namespace warpnorm::ops {

template <typename Operands>
inline constexpr auto kSlots = []<typename... All>(List<All...>) {
  return std::array<int, sizeof...(All)>{All::slot...};
}(Operands{});

struct Declaration {
  struct Slot {
    const char* name = nullptr;  // Null if the step has no such operand.
    Extent extent = Extent::Element;
    bool required = false, differentiable = false, saved = false;
  };

  std::string_view name;
  Family family = Family::Rows;
  std::array<Slot, kOperands> operands;
  std::span<const int> addends;  // Their slots.
  int key = -1;                  // The slot of its Extent::Key, if it has one.
  // As in RowStep.
  bool may_center = false, always_sums = false, scales = false, shares_gradient = false;
  bool quantizes = false;

  constexpr bool has_stats() const {
    return family != Family::Pointwise && family != Family::Rotary;
  }
  constexpr bool is_addend(int slot) const {
    return std::ranges::find(addends, slot) != addends.end();
  }
  // Whether backward knows of that operand only that it went into the sum.
  constexpr bool is_lost_in_sum(int slot) const { return !operands[slot].saved && is_addend(slot); }

  template <typename Step>
  static constexpr Declaration of() {
    Declaration result{Step::name, Step::family, {}, {}};
    Step::Operands::for_each([&]<typename Operand>(Operand) {
      static_assert(Operand::slot < kOperands);
      result.operands[Operand::slot] = {Operand::name, Operand::extent, Operand::required,
                                        Operand::differentiable};
      if (Operand::extent == Extent::Key) result.key = Operand::slot;
    });
    for (const int slot : kSlots<typename Step::Saved>) result.operands[slot].saved = true;
    if constexpr (std::is_base_of_v<RowStep, Step>) {
      static_assert(Step::kSums == !kSlots<typename Step::Addends>.empty());
      if constexpr (Step::kSums) result.addends = kSlots<typename Step::Addends>;
      result.may_center = Step::kMayCenter;
      result.always_sums = Step::kAlwaysSums;
      result.scales = Step::kScales;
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
