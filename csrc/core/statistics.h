// A norm's statistics, and the two formulas that use them: normalising, and the input's gradient.
//
// V is a scalar, a vector or a pack. Where a formula needs a fused multiply-add, M supplies it.
#pragma once

#include "core/arguments.h"

namespace warpnorm {

using detail::kMaxPasses, detail::Moments, detail::nan_if_infinite, detail::variance_plus_eps;

// xhat = ((x - pivot) - correction) * rstd. The mean is pivot + correction. Kept apart, the two
// resolve a deviation of 1 at a mean of 1e6. A norm with no mean has zeros for both.
template <typename V>
struct Statistics {
  V rstd{}, pivot{}, correction{};
};

// What rstd is the inverse root of.
template <typename Acc, typename V>
WARPNORM_INLINE V denominator(V variance, const Arguments& args) {
  const V floor = args.floor.as<Acc>() - V{};
  return variance_plus_eps<Acc>(variance < floor ? floor : variance, args.eps.as<Acc>() - V{});
}

template <typename M, bool Centered>
WARPNORM_INLINE ValueOf<M> normalise(const ValueOf<M>& x, const Statistics<ValueOf<M>>& stats) {
  if constexpr (Centered) {
    return M::fma(x - stats.pivot, stats.rstd, -stats.correction * stats.rstd);
  } else {
    return x * stats.rstd;
  }
}

// Every reduction is of a term and of its product with a factor: of d and d * d in forward, and in
// backward of g, the gradient of xhat, and g * xhat. These hold their sums, or their means.
template <typename V>
struct Totals {
  V terms{}, products{};

  template <typename M>
  WARPNORM_INLINE void add(const V& term, const V& factor) {
    terms = terms + term;
    products = M::fma(term, factor, products);
  }
  WARPNORM_INLINE void operator+=(const Totals& other) {
    terms = terms + other.terms;
    products = products + other.products;
  }
  template <typename Factor>
  WARPNORM_INLINE Totals operator*(const Factor& factor) const {
    return {terms * factor, products * factor};
  }
};

// Kahan's compensated sum, whose error does not grow with the number of terms.
template <typename V>
struct CompensatedSum {
  V total{}, error{};

  WARPNORM_INLINE void add(const V& addend) {
    const V term = addend - error, sum = total + term;
    error = (sum - total) - term;
    total = sum;
  }
};

// mean(g * xhat), or zero where the floor holds: rstd is a constant there.
template <typename Acc, typename V>
WARPNORM_INLINE V unless_floored(V projection, V rstd, const Arguments& args) {
  return rstd >= args.floored_rstd.as<Acc>() ? V{} : projection;
}

// grad_input = rstd * ((g - mean(g)) - xhat * mean(g * xhat)), without mean(g) if not centred.
// This is the part in brackets.
template <typename M, bool Centered = true>
WARPNORM_INLINE ValueOf<M> project(const ValueOf<M>& g, const ValueOf<M>& xhat,
                                   const Totals<ValueOf<M>>& means) {
  if constexpr (Centered) {
    return M::fma(-xhat, means.products, g - means.terms);
  } else {
    return M::fma(-xhat, means.products, g);
  }
}

}  // namespace warpnorm
