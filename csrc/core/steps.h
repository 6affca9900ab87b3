// Every step. Listing one here has each backend compile it, and the op layer declare it.
#pragma once

#include "core/steps/branch_scale.h"
#include "core/steps/channel_norm.h"
#include "core/steps/dropout.h"
#include "core/steps/gate.h"
#include "core/steps/modulation.h"
#include "core/steps/pointwise.h"
#include "core/steps/quantization.h"
#include "core/steps/residual.h"
#include "core/steps/rotary.h"

namespace warpnorm {

using Steps = List<RowNorm, DropoutNorm, GateLastNorm, GateFirstNorm, ModulatedNorm, ScaledNorm,
                   ModulatedSumNorm, QuantizedNorm, ChannelsFirstNorm, ChannelNorm,
                   BiasedActivation, GatedActivation, ClampedActivation, Rotary, RotaryNorm>;

// Calls f with the step at that place in the list, which is of the given family.
template <Family Of, typename F, typename... All>
void visit_step(List<All...> /*steps*/, int place, const F& f) {
  const auto visit = [&]<typename Step>(Step step) {
    if constexpr (Step::family == Of) f(step);
  };
  ((place-- == 0 ? visit(All{}) : void()), ...);
}

template <Family Of, typename F>
void visit_step(int place, const F& f) {
  visit_step<Of>(Steps{}, place, f);
}

}  // namespace warpnorm
