// Counter-based random numbers. An element's depends only on the key, its row and its column, so
// any thread of any backend can make it, and backward can make it again.
//
// W is a 32-bit unsigned integer, a vector of them, or a tensor that acts as one.
#pragma once

#include "core/operands.h"

namespace warpnorm {

// A bijection in which every bit of the result depends on every bit of x: MurmurHash3's finaliser.
template <typename W>
WARPNORM_INLINE W scramble(W x) {
  x = (x ^ (x >> 16U)) * 0x85ebca6bU;
  x = (x ^ (x >> 13U)) * 0xc2b2ae35U;
  return x ^ (x >> 16U);
}

// A row's own 64-bit key.
template <typename W>
struct RowKey {
  W first{}, second{};

  static WARPNORM_INLINE RowKey of(W key_low, W key_high, W row) {
    return {scramble(scramble(row ^ key_low) + key_high),
            scramble(scramble(row + key_high) ^ key_low)};
  }

  // 24 bits, which kUniformUnit scales exactly into [0, 1).
  template <typename Columns>
  WARPNORM_INLINE Columns draw(Columns column) const {
    return scramble(scramble(column + first) ^ second) >> 8U;
  }
};

inline constexpr double kUniformUnit = 0x1p-24;

WARPNORM_INLINE RowKey<uint32_t> row_key(uint64_t key, int64_t row) {
  return RowKey<uint32_t>::of(key, key >> 32U, row);
}

}  // namespace warpnorm
