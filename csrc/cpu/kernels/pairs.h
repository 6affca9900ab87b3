// Memory in which two sequences alternate: element i of each lies at 2 * i and 2 * i + 1.
#pragma once

#include "cpu/kernels/loops.h"

namespace warpnorm::cpu::WARPNORM_ISA {

template <int First>
constexpr int every_other(int lane) {
  return First + 2 * lane;
}

template <int First, int Lanes>
constexpr int alternating(int lane) {
  return First + lane / 2 + lane % 2 * Lanes;
}

// Calls f(half, lanes) for the one or two vectors that hold `lanes` pairs.
template <typename Acc>
WARPNORM_INLINE void for_each_half(auto lanes, const auto& f) {
  const int64_t rest = 2 * count_of<Acc>(lanes) - kLanes<Acc>;
  if (rest < 0) return f(0, Part{rest + kLanes<Acc>});
  f(0, Full{});
  if (rest == kLanes<Acc>) return f(1, Full{});
  if (rest > 0) f(1, Part{rest});
}

template <typename T, typename Acc = AccOf<T>>
WARPNORM_INLINE std::pair<Vec<Acc>, Vec<Acc>> load_pairs(Span<T> from, int64_t i, auto lanes) {
  Vec<Acc> halves[2] = {};
  for_each_half<Acc>(lanes, [&](int half, auto part) {
    halves[half] = from.load(2 * i + half * kLanes<Acc>, part);
  });
  return {pick<every_other<0>>(halves[0], halves[1]), pick<every_other<1>>(halves[0], halves[1])};
}

template <typename T, typename Acc = AccOf<T>>
WARPNORM_INLINE void store_pairs(Span<T> to, int64_t i, Vec<AccOf<T>> a, Vec<AccOf<T>> b,
                                 auto lanes) {
  const Vec<Acc> halves[] = {pick<alternating<0, kLanes<Acc>>>(a, b),
                             pick<alternating<kLanes<Acc> / 2, kLanes<Acc>>>(a, b)};
  for_each_half<Acc>(lanes, [&](int half, auto part) {
    to.store(2 * i + half * kLanes<Acc>, halves[half], part);
  });
}

}  // namespace warpnorm::cpu::WARPNORM_ISA
