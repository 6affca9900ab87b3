// The update of BatchNorm's and InstanceNorm's running statistics, in place.
#pragma once

#include "ops/geometry.h"
#include "ops/layouts.h"

namespace warpnorm::ops {

struct RunningStats {
  const Tensor &mean, &variance;
  double momentum;
  c10::SymInt count;  // The number of values behind each variance.

  // From a kernel's saved statistics, or from the plain definition's.
  void update(const Tensor& stats) const;
  void update(const PlainChannelNorm& norm) const;

  // Whether the call's own kernel may update them instead, which saves a GPU one launch. `_fused`
  // declares no write, so this needs a call that no mode, tracer or subclass would see.
  bool can_join(const Call& call) const;
  // Checks them against `stats`, and describes them to a kernel. Call write_back() after it.
  RunningUpdate describe(Layouts& layouts, const Tensor& stats) const;
};

}  // namespace warpnorm::ops
