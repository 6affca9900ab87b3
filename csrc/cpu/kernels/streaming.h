// Stores that pass the cache by. An ordinary store first reads its line from memory, which is a
// third of a norm's traffic, and wasted on an output that is too large to stay in the cache.
#pragma once

#include "cpu/kernels/loops.h"

namespace warpnorm::cpu::WARPNORM_ISA {

struct Streamed : Full {};

#ifdef __AVX2__
template <typename T>
inline constexpr bool kCanStream = std::is_same_v<T, float>;  // Half types are bound by arithmetic.

WARPNORM_INLINE void store_lanes(float* to, Floats v, Streamed) {
#ifdef __AVX512F__
  _mm512_stream_ps(to, v);
#else
  _mm256_stream_ps(to, v);
#endif
}

// Streamed stores are not ordered with others, so a task that made some ends with this.
WARPNORM_INLINE void finish_streaming() { _mm_sfence(); }
#else
template <typename T>
inline constexpr bool kCanStream = false;

WARPNORM_INLINE void finish_streaming() {}
#endif

// Whether a task streams its share of an output: `elements`, in whole cache lines from `rows`.
// The bound is on one thread's share, because many threads have many caches.
inline bool should_stream(const Rows& rows, int64_t width, int64_t elements) {
  constexpr int64_t kFewestElements = (8 << 20) / sizeof(float), kLineBytes = 64;
  return elements >= kFewestElements && rows.dtype == DType::Float32 &&
         (reinterpret_cast<uintptr_t>(rows.data) | width * sizeof(float)) % kLineBytes == 0;
}

// transform(), for a store to storage type T that may be streamed.
template <typename T, int Together>
WARPNORM_INLINE void transform_or_stream(bool streamed, int64_t length, const auto& compute,
                                         const auto& store) {
  if constexpr (kCanStream<T>) {
    if (streamed) return interleave<Together>(0, length, kLanes<T>, Streamed{}, compute, store);
  }
  transform<AccOf<T>, Together>(0, length, compute, store);
}

}  // namespace warpnorm::cpu::WARPNORM_ISA
