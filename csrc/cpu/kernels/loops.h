// The loops that kernels are made of: over vectors and over threads.
#pragma once

#include <algorithm>

#include "core/backend.h"
#include "cpu/kernels/span.h"

// Marks a function that holds a hot loop: everything it calls is inlined into it. GCC would stop at
// a callee that it has cloned or split, so the build turns those passes off.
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

// Calls store(i, compute(i, lanes), lanes) at i = begin, begin + step, ... below end. Several
// results are computed before any is stored, so that their long dependency chains interleave. GCC
// needs -fschedule-insns to mix them.
template <int Together>
WARPNORM_INLINE void interleave(int64_t begin, int64_t end, int64_t step, auto lanes,
                                const auto& compute, const auto& store) {
  int64_t i = begin;
  for (; kTuned && Together > 1 && i + (Together - 1) * step < end; i += Together * step) {
    decltype(compute(i, lanes)) results[Together];
#pragma GCC unroll 8
    for (int k = 0; k < Together; ++k) results[k] = compute(i + k * step, lanes);
#pragma GCC unroll 8
    for (int k = 0; k < Together; ++k) store(i + k * step, results[k], lanes);
  }
  for (; i < end; i += step) store(i, compute(i, lanes), lanes);
}

// The same for each vector of [begin, begin + length). Four vectors of results fit the registers.
template <typename Acc, int Together = 4>
WARPNORM_INLINE void transform(int64_t begin, int64_t length, const auto& compute,
                               const auto& store) {
  const Part tail{length & (kLanes<Acc> - 1)};
  const int64_t end = begin + length - tail.count;
  interleave<Together>(begin, end, kLanes<Acc>, Full{}, compute, store);
  if (tail.count != 0) store(end, compute(end, tail), tail);
}

}  // namespace warpnorm::cpu::WARPNORM_ISA
