// Counter-based random numbers. An element's depends only on the key and its index, so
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

// 24 bits, which kUniformUnit scales exactly into [0, 1), from the halves of an index and of a key.
template <typename W, typename Key>
WARPNORM_INLINE W random_bits(W index_low, W index_high, Key key_low, Key key_high) {
  return scramble(scramble(index_low ^ key_low) + (index_high + key_high)) >> 8U;
}

inline constexpr double kUniformUnit = 0x1p-24;

}  // namespace warpnorm
