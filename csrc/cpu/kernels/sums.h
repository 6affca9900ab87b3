// Reductions along a row or a channel. Their order is fixed by its length alone.
#pragma once

#include "core/statistics.h"
#include "cpu/kernels/loops.h"

namespace warpnorm::cpu::WARPNORM_ISA {

// What one vector adds to the Totals.
template <typename V>
struct Terms {
  V term, factor;
};

template <typename V>
WARPNORM_INLINE void add(Totals<V>& totals, Terms<V> terms) {
  totals.template add<Math<Lane<V>>>(terms.term, terms.factor);
}

// No accumulator narrower than double takes more than about this many additions.
inline constexpr int64_t kSumDepth = 32;
// Independent accumulators, enough to hide an addition's latency.
inline constexpr int64_t kChains = 4;

// Lane by lane, the sums of the Terms that f(i, lanes) gives over [begin, end).
template <typename Acc>
WARPNORM_INLINE Totals<Vec<Acc>> sum_block(int64_t begin, int64_t end, const auto& f) {
  constexpr int64_t kStep = kLanes<Acc>;
  Totals<Vec<Acc>> a{}, b{}, c{}, d{};
  int64_t i = begin;
  for (; i + kChains * kStep <= end; i += kChains * kStep) {
    add(a, f(i, Full{}));
    add(b, f(i + kStep, Full{}));
    add(c, f(i + 2 * kStep, Full{}));
    add(d, f(i + 3 * kStep, Full{}));
  }
  for (; i + kStep <= end; i += kStep) add(a, f(i, Full{}));
  if (i < end) {
    const Part tail{end - i};
    const auto terms = f(i, tail);
    add(b, {covered(terms.term, tail), covered(terms.factor, tail)});
  }
  a += b;
  c += d;
  a += c;
  return a;
}

// Vectors whose lanes add up to `scale` times the sums of the Terms that f(i, lanes) gives, over
// `runs` runs of `length` elements, `stride` apart from `begin` on.
template <typename Acc>
WARPNORM_INLINE Totals<Vec<Acc>> sum_runs(int64_t begin, int64_t length, int64_t runs,
                                          int64_t stride, Acc scale, const auto& f) {
  constexpr int64_t kBlock = kSumDepth * kChains * kLanes<Acc>;
  Totals<Vec<Acc>> recent{};
  Totals<double> earlier{};
  int64_t blocks = 0;
  for (int64_t run = 0; run < runs; ++run, begin += stride) {
    for (int64_t i = begin; i < begin + length; i += kBlock) {
      recent += sum_block<Acc>(i, std::min(begin + length, i + kBlock), f);
      if (__builtin_expect(++blocks % kSumDepth == 0, 0)) {
        earlier += {sum_lanes(recent.terms), sum_lanes(recent.products)};
        recent = Totals<Vec<Acc>>{};
      }
    }
  }
  recent = recent * scale;
  if (blocks >= kSumDepth) [[unlikely]] {
    recent += {Vec<Acc>{Acc(earlier.terms * scale)}, Vec<Acc>{Acc(earlier.products * scale)}};
  }
  // A copy, or `recent` would be the caller's variable, which GCC keeps in memory if it is const.
  return {recent.terms, recent.products};
}

// Adds `count` vectors' lanes up in place, into the first. It may write one vector further.
template <typename Acc, int Left = kLanes<Acc>>
WARPNORM_INLINE void fold(Vec<Acc>* terms, Vec<Acc>* products, int64_t count) {
  terms[count] = products[count] = Vec<Acc>{};
  count = (count + 1) >> 1;
  for (int64_t k = 0; k < count; ++k) {
    terms[k] = add_pairs<Left>(terms[2 * k], terms[2 * k + 1]);
    products[k] = add_pairs<Left>(products[2 * k], products[2 * k + 1]);
  }
  if constexpr (Left > 2) fold<Acc, Left / 2>(terms, products, count);
}

// Lane k holds the totals of the lanes of sums_of(k), for k below count <= kLanes; the rest are
// zero. Sharing the shuffles costs three operations a total, where one alone would take twelve.
template <typename Acc>
WARPNORM_INLINE Totals<Vec<Acc>> total_each(int64_t count, const auto& sums_of) {
  Vec<Acc> terms[kLanes<Acc> + 1], products[kLanes<Acc> + 1];
  for (int64_t k = 0; k < count; ++k) {
    const auto sums = sums_of(k);
    terms[k] = sums.terms;
    products[k] = sums.products;
  }
  fold<Acc>(terms, products, count);
  return {terms[0], products[0]};
}

// Whether any lane of a comparison's result is true.
WARPNORM_INLINE bool any(auto mask) {
  const auto words = bit_cast<Vec<uint64_t>>(mask);
  uint64_t bits = 0;
  for (int i = 0; i < kVectorBytes / 8; ++i) bits |= words[i];
  return bits != 0;
}

}  // namespace warpnorm::cpu::WARPNORM_ISA
