// Reductions along a row or a channel. Their order is fixed by its length alone.
#pragma once

#include "cpu/kernels/loops.h"

namespace warpnorm::cpu::WARPNORM_ISA {

// Every reduction is of two terms, u and u * v: a mean and a variance in forward, a gradient's sum
// and its projection in backward.
template <typename V>
struct Terms {
  V u, v;
};

template <typename V>
struct Sums {
  V u, uv;

  WARPNORM_INLINE void add(Terms<V> terms) {
    u += terms.u;
    uv = fma(terms.u, terms.v, uv);
  }
  WARPNORM_INLINE void operator+=(const Sums& other) {
    u += other.u;
    uv += other.uv;
  }
};

// No accumulator narrower than double takes more than about this many additions.
inline constexpr int64_t kSumDepth = 32;
// Independent accumulators, enough to hide an addition's latency.
inline constexpr int64_t kChains = 4;

// Lane by lane, the sums of the Terms that f(i, lanes) gives over [begin, end).
template <typename Acc>
WARPNORM_INLINE Sums<Vec<Acc>> sum_block(int64_t begin, int64_t end, const auto& f) {
  constexpr int64_t kStep = kLanes<Acc>;
  Sums<Vec<Acc>> a{}, b{}, c{}, d{};
  int64_t i = begin;
  for (; i + kChains * kStep <= end; i += kChains * kStep) {
    a.add(f(i, Full{}));
    b.add(f(i + kStep, Full{}));
    c.add(f(i + 2 * kStep, Full{}));
    d.add(f(i + 3 * kStep, Full{}));
  }
  for (; i + kStep <= end; i += kStep) a.add(f(i, Full{}));
  if (i < end) {
    const Part tail{end - i};
    const auto terms = f(i, tail);
    b.add({covered(terms.u, tail), covered(terms.v, tail)});
  }
  a += b;
  c += d;
  a += c;
  return a;
}

// Vectors whose lanes add up to `scale` times the sums of the Terms that f(i, lanes) gives, over
// `runs` runs of `length` elements, `stride` apart from `begin` on.
template <typename Acc>
WARPNORM_INLINE Sums<Vec<Acc>> sum_runs(int64_t begin, int64_t length, int64_t runs, int64_t stride,
                                        Acc scale, const auto& f) {
  constexpr int64_t kBlock = kSumDepth * kChains * kLanes<Acc>;
  Sums<Vec<Acc>> recent{};
  Sums<double> earlier{};
  int64_t blocks = 0;
  for (int64_t run = 0; run < runs; ++run, begin += stride) {
    for (int64_t i = begin; i < begin + length; i += kBlock) {
      recent += sum_block<Acc>(i, std::min(begin + length, i + kBlock), f);
      if (__builtin_expect(++blocks % kSumDepth == 0, 0)) {
        earlier += {sum_lanes(recent.u), sum_lanes(recent.uv)};
        recent = Sums<Vec<Acc>>{};
      }
    }
  }
  recent = {recent.u * scale, recent.uv * scale};
  if (blocks >= kSumDepth) {
    recent += {Vec<Acc>{Acc(earlier.u * scale)}, Vec<Acc>{Acc(earlier.uv * scale)}};
  }
  return recent;
}

// Lane k holds the totals of the lanes of sums_of(k), for k below count <= kLanes; the rest are
// zero. Sharing the shuffles costs three operations a total, where one alone would take twelve.
template <typename Acc>
WARPNORM_INLINE Sums<Vec<Acc>> total_each(int64_t count, const auto& sums_of) {
  Vec<Acc> u[kLanes<Acc> + 1], uv[kLanes<Acc> + 1];
  for (int64_t k = 0; k < count; ++k) {
    const auto sums = sums_of(k);
    u[k] = sums.u;
    uv[k] = sums.uv;
  }
  for (int64_t lanes = kLanes<Acc>; lanes > 1; lanes /= 2) {
    u[count] = uv[count] = Vec<Acc>{};
    count = (count + 1) >> 1;
    for (int64_t k = 0; k < count; ++k) {
      u[k] = add_pairs(u[2 * k], u[2 * k + 1]);
      uv[k] = add_pairs(uv[2 * k], uv[2 * k + 1]);
    }
  }
  return {u[0], uv[0]};
}

// Whether any lane of a comparison's result is true.
WARPNORM_INLINE bool any(auto mask) {
  const auto words = bit_cast<Vec<uint64_t>>(mask);
  uint64_t bits = 0;
  for (int i = 0; i < kVectorBytes / 8; ++i) bits |= words[i];
  return bits != 0;
}

}  // namespace warpnorm::cpu::WARPNORM_ISA
