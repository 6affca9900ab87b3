// The loops that kernels are made of: over vectors, over sums, and over threads.
#pragma once

#include <algorithm>

#include "core/backend.h"
#include "core/moments.h"
#include "cpu/kernels/span.h"

// Marks a function that holds a hot loop: everything it calls is inlined into it.
#define WARPNORM_KERNEL __attribute__((flatten, noinline))

namespace warpnorm::cpu::WARPNORM_ISA {

// Below this many elements, waking another thread costs more than it saves.
inline constexpr int64_t kThreadGrain = 16384;

// Calls f(begin, end) on a partition of `count` items of `elements` elements each.
template <typename F>
void parallel_for(Runtime& runtime, int64_t count, int64_t elements, const F& f) {
  const int64_t grain = ceil_div(kThreadGrain, elements);
  if (count <= grain) return f(int64_t{0}, count);
  runtime.parallel_for(
      count, grain,
      [](const void* closure, int64_t begin, int64_t end) {
        (*static_cast<const F*>(closure))(begin, end);
      },
      &f);
}

// Calls f(i, lanes) for each vector of [0, length).
template <typename Acc, typename F>
WARPNORM_INLINE void sweep(int64_t length, const F& f) {
  int64_t i = 0;
  for (; i + kLanes<Acc> <= length; i += kLanes<Acc>) f(i, Full{});
  if (i < length) f(i, Part{length - i});
}

// Every reduction here is of two terms, u and u * v: a mean and a variance in forward, a
// gradient's sum and its projection in backward.
template <typename V>
struct Terms {
  V u, v;
};

template <typename V>
struct Sums {
  V u{}, uv{};

  WARPNORM_INLINE void add(Terms<V> terms) {
    u += terms.u;
    uv = fma(terms.u, terms.v, uv);
  }
  WARPNORM_INLINE void operator+=(const Sums& other) {
    u += other.u;
    uv += other.uv;
  }
};

// Sums the Terms that f(run, i, lanes) gives for `runs` runs of `length` elements. The order is
// fixed by the sizes, and no accumulator narrower than double takes more than kDepth additions.
template <typename Acc, typename F>
WARPNORM_INLINE Sums<double> sum_terms(int64_t runs, int64_t length, const F& f) {
  constexpr int64_t kDepth = 32, kStep = kLanes<Acc>, kChains = 4;
  Sums<double> total;
  Sums<Vec<Acc>> recent;
  const auto flush = [&] {
    total += {sum_lanes<Acc>(recent.u), sum_lanes<Acc>(recent.uv)};
    recent = {};
  };
  for (int64_t run = 0, blocks = 0; run < runs; ++run) {
    for (int64_t i = 0; i < length; ++blocks) {
      if (blocks % kDepth == kDepth - 1) flush();
      const int64_t end = std::min(length, i + kDepth * kChains * kStep);
      Sums<Vec<Acc>> a, b, c, d;
      for (; i + kChains * kStep <= end; i += kChains * kStep) {
        a.add(f(run, i, Full{}));
        b.add(f(run, i + kStep, Full{}));
        c.add(f(run, i + 2 * kStep, Full{}));
        d.add(f(run, i + 3 * kStep, Full{}));
      }
      for (; i + kStep <= end; i += kStep) a.add(f(run, i, Full{}));
      if (i < end) {
        const Part tail{end - i};
        const auto terms = f(run, i, tail);
        b.add({covered(terms.u, tail), covered(terms.v, tail)});
        i = end;
      }
      a += b;
      c += d;
      a += c;
      recent += a;
    }
  }
  flush();
  return total;
}

// The moments about `pivot` of the values that load(run, i, lanes) gives, `share` being one over
// their number. Unless Centered, the mean is taken to be the pivot.
template <bool Centered = true, typename Acc, typename F>
WARPNORM_INLINE Moments<Acc> moments_about(Acc pivot, int64_t runs, int64_t length, double share,
                                           const F& load) {
  const auto sums = sum_terms<Acc>(runs, length, [&](int64_t run, int64_t i, auto lanes) {
    const auto d = load(run, i, lanes) - pivot;
    return Terms<Vec<Acc>>{d, d};
  });
  return Moments<Acc>::from_means(Centered ? Acc(sums.u * share) : 0, Acc(sums.uv * share));
}

// Moves `pivot` to the mean, as core/moments.h describes, for as long as `moments` cancel.
template <typename Acc, typename F>
WARPNORM_INLINE void settle(Acc& pivot, Moments<Acc>& moments, int64_t runs, int64_t length,
                            double share, const F& load) {
  for (int pass = 1; pass < kMaxPasses && __builtin_expect(moments.cancelled(), 0); ++pass) {
    pivot += moments.correction;
    moments = moments_about(pivot, runs, length, share, load);
  }
}

WARPNORM_INLINE float inverse_sqrt(float x) { return 1 / __builtin_sqrtf(x); }
WARPNORM_INLINE double inverse_sqrt(double x) { return 1 / __builtin_sqrt(x); }

}  // namespace warpnorm::cpu::WARPNORM_ISA
