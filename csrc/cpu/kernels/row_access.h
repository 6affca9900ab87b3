// How a step's formulas reach the operands of one row: the `at` of core/step.h.
#pragma once

#include "core/random.h"
#include "core/statistics.h"
#include "core/steps.h"
#include "cpu/kernels/loops.h"

namespace warpnorm::cpu::WARPNORM_ISA {

// What one build of a row kernel knows. With DirectColumns, has_direct_columns() holds and the
// input's gradient is wanted, so the loops need not ask.
template <typename T, typename S, bool Centered, bool DirectColumns>
struct RowVariant {
  using Storage = T;
  using Step = S;
  using Acc = AccOf<T>;
  static constexpr bool kCentered = Centered, kDirectColumns = DirectColumns;

  // A step that scales asks a dozen questions for each vector. The usual answers should not jump.
  static WARPNORM_INLINE bool usually(bool answer) {
    return Step::kScales ? __builtin_expect(answer, true) : answer;
  }
};

// Calls f with the RowVariant for a call.
template <typename F>
void visit_variant(const RowArguments& args, bool direct_columns, const F& f) {
  visit_step<Family::Rows>(args.step, [&]<typename Step>(Step) {
    visit_storage<Step::kSpecialised>(args.types, [&]<typename T>() {
      const auto with = [&]<bool Direct>() {
        if constexpr (Step::kMayCenter) {
          if (args.centered) return f(RowVariant<T, Step, true, Direct>{});
        }
        f(RowVariant<T, Step, false, Direct>{});
      };
      if constexpr (kTuned && Step::kSpecialised && !kIsMixed<T>) {
        if (direct_columns) return with.template operator()<true>();
      }
      with.template operator()<false>();
    });
  });
}

// Rows go a tile at a time, which stays in the L1 cache, and whose statistics share a vector.
template <typename Acc>
int64_t tile_rows(int64_t width, int64_t fewest) {
  constexpr int64_t kTileElements = 4096;
  return std::clamp(kTileElements / width / fewest * fewest, fewest, kLanes<Acc>);
}

// In elements. Prefetching a whole tile ahead would overfill the L1 cache.
inline constexpr int64_t kReadAhead = 256, kWriteAhead = 128;

// Where one row lies in each operand. As long as none is copied, the compiler keeps what a pass
// uses in registers and drops the rest.
template <typename Variant>
struct Row {
  using T = typename Variant::Storage;
  using Column = std::conditional_t<Variant::kDirectColumns, Span<T>, typename Span<T>::Parameter>;

  Span<T> reads[kReads], writes[kGradients];
  Column columns[kOperands];
  uint64_t key = 0, first_index = 0;

  // Once it is `summed`, the stored sum stands in for the input.
  Row(const RowArguments& args, int64_t row, bool summed = false) {
    const auto open = [&]<typename Operand>(Operand) {
      const Rows& operand = args.reads[Operand::slot];
      if constexpr (Operand::extent == Extent::Column) {
        columns[Operand::slot] = Column(operand);
      } else if constexpr (Operand::extent != Extent::Key) {
        reads[Operand::slot] = row_of<T>(operand, row);
      } else if (operand.data) {
        key = *static_cast<const uint64_t*>(operand.data);
        first_index = row * args.width;
      }
    };
    Variant::Step::Operands::for_each(open);
    List<Branch, GradOutput, GradSummed>::for_each(open);
#pragma GCC unroll 8
    for (int slot = 0; slot < kGradients; ++slot) {
      writes[slot] = Span<T>(args.writes[slot], row * args.width);
    }
    if (summed) reads[kInput] = writes[kSummed];
  }
  Row(const Row&) = delete;

  // Asks for column i of each Element among `Operands`, `rows` rows further on. GCC deletes a call
  // that only prefetches, so these must be inlined before it looks.
  template <typename Operands>
  WARPNORM_INLINE void prefetch(const RowArguments& args, int64_t rows, int64_t i) const {
    Operands::for_each([&]<typename Operand>(Operand) __attribute__((always_inline)) {
      const Rows& operand = args.reads[Operand::slot];
      if (Operand::extent != Extent::Element || !(Operand::required || operand.data)) return;
      reads[Operand::slot].prefetch(i + rows * operand.strides[0]);
    });
  }
};

// One vector of a row. Without `Sums`, which gather the gradients that rows share, it reports none.
template <typename Variant, typename Lanes, typename Sums = std::nullptr_t>
struct RowAt {
  using Acc = typename Variant::Acc;
  using Math = VectorMath<Acc>;
  using V = Vec<Acc>;
  static constexpr bool kCentered = Variant::kCentered;
  static constexpr bool kMixed = kIsMixed<typename Variant::Storage>;

  const RowArguments& args;
  const Row<Variant>& row;
  int64_t i;
  Lanes lanes;
  Sums sums{};

  template <typename Operand>
  bool has(Operand /*operand*/) const {
    const bool given = Operand::required || args.reads[Operand::slot].data;
    constexpr bool kHasRows =
        Operand::extent == Extent::Element || Operand::extent == Extent::Sample;
    return kHasRows ? Variant::usually(given) : given;
  }

  template <typename Operand>
  V read(Operand operand) const {
    if constexpr (Operand::extent != Extent::Column) {
      return has(operand) ? row.reads[Operand::slot].load(i, lanes) : Math::splat(Operand::absent);
    } else if constexpr (Variant::kDirectColumns) {
      return row.columns[Operand::slot].load(i, lanes);
    } else {
      if (!has(operand)) return Math::splat(Operand::absent);
      return Operand::template adjust<Math>(row.columns[Operand::slot].load(i, lanes), args);
    }
  }

  template <typename Operand, typename... Factor>
  void gradient(Operand /*operand*/, V term, Factor... factor) const {
    if constexpr (!std::is_null_pointer_v<Sums>) {
      if (Variant::usually(args.sums_gradient(Operand::extent))) {
        V& sum = sums[Operand::slot];
        if constexpr (sizeof...(factor) == 0) {
          sum += term;
        } else {
          sum = fma(term, factor..., sum);
        }
      } else if ((Variant::kDirectColumns && Operand::required) ||
                 Variant::usually(args.writes[Operand::slot].data)) {
        row.writes[Operand::slot].store(i, (term * ... * factor), lanes);
      }
    }
  }

  V round_to_half(V x) const { return Span<typename Variant::Storage>::round_to_half(x); }

  V uniform(auto /*key*/) const {
    using Indices = Vec<uint32_t, kLanes<Acc> * 4>;
    using Integers = Vec<int32_t, kLanes<Acc> * 4>;
    static constexpr uint32_t kIndex[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const uint64_t first = row.first_index + i;
    const Indices low = load_lanes<Indices>(kIndex, Full{}) + uint32_t(first);
    const Indices high = uint32_t(first >> 32U) - bit_cast<Indices>(low < uint32_t(first));
    const Indices bits = random_bits(low, high, uint32_t(row.key), uint32_t(row.key >> 32U));
    return __builtin_convertvector(bit_cast<Integers>(bits), V) * Acc(kUniformUnit);
  }
};

template <typename Variant, typename Lanes, typename Sums = std::nullptr_t>
RowAt<Variant, Lanes, Sums> at(const RowArguments& args, const Row<Variant>& row, int64_t i,
                               Lanes lanes, Sums sums = {}) {
  return {args, row, i, lanes, sums};
}

}  // namespace warpnorm::cpu::WARPNORM_ISA
