// The update of BatchNorm's and InstanceNorm's running statistics, in place.
#pragma once

#include "ops/geometry.h"

namespace warpnorm::ops {

struct RunningStats {
  const Tensor &mean, &variance;
  double momentum;
  c10::SymInt count;  // The number of values behind each variance.

  // From a kernel's saved statistics, or from the plain definition's.
  void update(const Tensor& stats) const;
  void update(const PlainChannelNorm& norm) const;
};

}  // namespace warpnorm::ops
