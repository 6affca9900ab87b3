// Division by a number that the host knows, as a product and a shift. A GPU has no instruction that
// divides, and the compiler waits for all pending loads before it calls its subroutine.
#pragma once

#include <bit>
#include <cstdint>

#include "core/operands.h"

namespace warpnorm::cuda {

// A positive number, which divides exactly any int64_t that is not negative.
class Divisor {
 public:
  Divisor() = default;
  Divisor(int64_t value)
      : value_(value),
        shift_(std::bit_width(static_cast<uint64_t>(value - 1))),
        factor_((__uint128_t{1} << (63 + shift_)) / value + 1) {}

  WARPNORM_INLINE operator int64_t() const { return value_; }

#ifdef __CUDACC__
  __device__ __forceinline__ int64_t divide(uint64_t number) const {
    return __umul64hi(2 * number, factor_) >> shift_;
  }
  __device__ __forceinline__ int64_t remainder(int64_t number) const {
    return number - divide(number) * value_;
  }
#endif

 private:
  int64_t value_ = 1;
  int shift_ = 0;
  uint64_t factor_ = (uint64_t{1} << 63) + 1;  // 2^(63 + shift) / value, from above.
};

}  // namespace warpnorm::cuda
