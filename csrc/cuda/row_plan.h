// The launch plans of the row kernels. `specialised` and `scales` are as in the RowStep.
#pragma once

#include "cuda/plan.h"

namespace warpnorm::cuda {

// Row backward holds up to 32 elements a thread, so that 512 threads cover a row of 16,384. Other
// steps have more operands to hold: up to six with a branch scale.
WARPNORM_INLINE constexpr int row_backward_packs(bool specialised, bool scales, int pack_size) {
  if (scales && pack_size > 1) return 2;
  return specialised && pack_size < 8 ? 8 : kTilePacks;
}

// A held row waits in registers with its Column operands. That takes 64 registers, but on some
// architectures 72 if there is a bias. With operands that are wider than the data it takes 96 or
// 128.
WARPNORM_INLINE constexpr int row_forward_threads(bool specialised, bool centered,
                                                  bool wide_columns) {
  if (!specialised) return 512;
  if (wide_columns) return centered ? 512 : 640;
  return centered ? 896 : kForwardThreads;
}

// Whether packs of a half type meet a float Column operand.
bool has_wide_columns(const RowArguments& args, const Packing& packing);
// `holds` is whether the step has a kernel that holds its row in registers.
TilePlan plan_row_forward(const RowArguments& args, bool specialised, bool holds,
                          const Device& device);
TilePlan plan_row_backward(const RowArguments& args, bool specialised, bool scales,
                           const Device& device);

}  // namespace warpnorm::cuda
