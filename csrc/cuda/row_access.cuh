// How a step's formulas reach the operands of one row: the `at` of core/step.h.
#pragma once

#include "core/random.h"
#include "core/statistics.h"
#include "core/steps.h"
#include "cuda/tile.cuh"

namespace warpnorm::cuda {

template <typename Operand>
inline constexpr bool kHasRows =
    Operand::extent == Extent::Element || Operand::extent == Extent::Sample;

template <typename Operand>
WARPNORM_DEVICE bool is_given(const Arguments& args, Operand) {
  return Operand::required || args.reads[Operand::slot].data;
}

// Where one row lies in each operand. It need not exist. The compiler drops what goes unused.
template <typename F>
struct Row {
  int64_t index;
  Array reads[kReads];

  template <typename... Operands>
  WARPNORM_DEVICE Row(const RowArguments& args, int64_t index, Operands... operands)
      : index(index) {
    (find(args, operands), ...);
  }

 private:
  template <typename... Operands>
  WARPNORM_DEVICE void find(const RowArguments& args, List<Operands...>) {
    (find(args, Operands{}), ...);
  }
  template <typename Operand>
  WARPNORM_DEVICE void find(const RowArguments& args, Operand operand) {
    if constexpr (kHasRows<Operand>) {
      const Rows& rows = args.reads[Operand::slot];
      reads[Operand::slot].dtype = rows.dtype;
      if (is_given(args, operand)) reads[Operand::slot] = row_of<F>(rows, index);
    }
  }
};

// A thread's share of one tile of a row. Aligned packs are fetched first, so that their loads are
// all in flight at once. Others, and those of a Column, are read where they are used.
template <typename F, int Packs>
struct RowPacks {
  typename F::Raw raws[kReads][Packs] = {};

  template <typename Operand>
  WARPNORM_DEVICE void fetch(const RowArguments& args, const Row<F>& row,
                             const Tile<F, Packs>& tile, Operand operand) {
    if constexpr (F::kAligned && kHasRows<Operand>) {
      const Array& from = row.reads[Operand::slot];
      if (is_given(args, operand)) return tile.read(from, raws[Operand::slot]);
      tile.template fill<F>(Operand::absent, from.dtype, raws[Operand::slot]);
    }
  }

  // All of a step's operands but the input.
  template <typename Step>
  WARPNORM_DEVICE void fetch_others(const RowArguments& args, const Row<F>& row,
                                    const Tile<F, Packs>& tile) {
    Step::Operands::for_each([&]<typename Operand>(Operand operand) {
      if constexpr (Operand::slot != kInput) fetch(args, row, tile, operand);
    });
  }

  // With `Again`, a later pass will read the same pack, and must widen it anew.
  template <bool Again = false, typename Operand>
  WARPNORM_DEVICE typename F::Values read(const RowArguments& args, const Row<F>& row,
                                          const Tile<F, Packs>& tile, int pack,
                                          Operand operand) const {
    const Array& from = row.reads[Operand::slot];
    if constexpr (F::kAligned && kHasRows<Operand>) {
      const auto& raw = raws[Operand::slot][pack];
      return F::widen(Again ? afresh(raw) : raw, from.dtype);
    } else if (!is_given(args, operand)) {
      return F::Math::splat(Operand::absent);
    } else if constexpr (kHasRows<Operand>) {
      return F::widen(F::read(from, tile.column(pack)), from.dtype);
    } else {
      return Operand::template adjust<typename F::Math>(
          F::parameter(args.reads[Operand::slot], tile.column(pack)), args);
    }
  }
};

struct IgnoreGradient {
  template <typename... Ignored>
  WARPNORM_DEVICE void operator()(const Ignored&...) const {}
};

// One pack of a row. Each kernel says how it reads an operand, and what it does with a gradient.
template <typename F, bool Centered, typename Read, typename Gradient>
struct RowAt {
  using Math = typename F::Math;
  using Values = typename F::Values;
  static constexpr bool kCentered = Centered, kMixed = F::kMixed;

  const RowArguments& args;
  int64_t row, column;
  Read read;
  Gradient gradient;

  template <typename Operand>
  WARPNORM_DEVICE bool has(Operand operand) const {
    return is_given(args, operand);
  }
  WARPNORM_DEVICE Values round_to_half(const Values& x) const {
    return F::widen(F::narrow(x, args.types.narrowest), args.types.narrowest);
  }
  template <typename Key>
  WARPNORM_DEVICE Values uniform(Key) const {
    using Acc = typename F::Acc;
    const uint64_t key = load(static_cast<const uint64_t*>(args.reads[Key::slot].data));
    const uint64_t first = row * args.width + column;  // A multiple of the pack's size.
    return pack_of<F::kSize>([&](int i) {
      const uint32_t bits =
          random_bits<uint32_t, uint32_t>(uint32_t(first) + i, first >> 32U, key, key >> 32U);
      return static_cast<Acc>(bits) * Acc{kUniformUnit};
    });
  }
};

template <bool Centered, typename F, int Packs, typename Read, typename Gradient = IgnoreGradient>
WARPNORM_DEVICE RowAt<F, Centered, Read, Gradient> at(const RowArguments& args, int64_t row,
                                                      const Tile<F, Packs>& tile, int pack,
                                                      Read read, Gradient gradient = {}) {
  return {args, row, tile.column(pack), read, gradient};
}

// xhat for one pack.
template <typename F, bool Centered>
WARPNORM_DEVICE typename F::Values normalise_pack(const typename F::Values& x,
                                                  const Statistics<typename F::Acc>& stats) {
  using M = Math<typename F::Acc>;
  return pack_of<F::kSize>([&](int i) { return normalise<M, Centered>(x[i], stats); });
}

}  // namespace warpnorm::cuda
