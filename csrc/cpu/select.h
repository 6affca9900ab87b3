// Chooses among the builds of the CPU kernels, one per instruction set.
#pragma once

#include <string>
#include <vector>

#include "core/backend.h"

namespace warpnorm::cpu {

struct KernelSet {
  std::string name;
  const Kernels* kernels;
  const Kernels* bfloat16;  // A build for BF16 instructions may have no others.
  const Kernels* float64;   // Only the baseline build has double kernels.
};

// The instruction sets that this processor can run, slowest first.
const std::vector<KernelSet>& instruction_sets();

// At first the best set within torch's CPU capability, so that ATEN_CPU_CAPABILITY governs both.
const KernelSet& selected();

// For tests. A name that is no instruction set is sought as the symbol warpnorm_kernels_<name>.
void select(const std::string& name);

}  // namespace warpnorm::cpu
