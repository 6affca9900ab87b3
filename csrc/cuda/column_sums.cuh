// Sums over rows, for the gradients that rows share, in a fixed order and with no atomics.
//
// Each thread keeps running sums of its own columns in shared memory, which leaves its registers
// to the row. At the end a block adds up its teams and writes one row of partial sums.
// finish_column_sums then adds up the blocks.
#pragma once

#include "core/backend.h"
#include "core/step.h"
#include "cuda/tile.cuh"

namespace warpnorm::cuda {

// A value in shared memory for each column of a thread's tile. Such sets of values are numbered by
// `slot`. The layout is [slot / 32][pack][chunk][slot % 32], so a thread's chunks lie at constant
// offsets, and chunks of up to 16 bytes avoid bank conflicts.
template <typename F>
class SharedColumns {
 public:
  static constexpr int kChunkSize = F::kSize < 4 ? F::kSize : 4;
  static constexpr int kChunks = F::kSize / kChunkSize;
  using Chunk = Pack<typename F::Acc, kChunkSize>;

  WARPNORM_DEVICE SharedColumns(const TilePlan& plan, unsigned slot)
      : first_(shared_memory<Chunk>(kScratchBytes) +
               (slot / kWarp * plan.packs * kChunks * kWarp + slot % kWarp)) {}

  WARPNORM_DEVICE Chunk& chunk(int index) const { return first_[index * kWarp]; }

  WARPNORM_DEVICE typename F::Values get(int pack) const {
    typename F::Values values;
    unrolled<kChunks>([&](int part) {
      const Chunk some = chunk(pack * kChunks + part);
      unrolled<kChunkSize>([&](int i) { values[part * kChunkSize + i] = some[i]; });
    });
    return values;
  }

  WARPNORM_DEVICE void set(int pack, const typename F::Values& values) {
    unrolled<kChunks>([&](int part) {
      Chunk some;
      unrolled<kChunkSize>([&](int i) { some[i] = values[part * kChunkSize + i]; });
      chunk(pack * kChunks + part) = some;
    });
  }

 private:
  Chunk* first_;
};

// Calls visit(slot, set) for each of these operands whose gradient is being summed.
template <typename... Operands, typename Visit>
WARPNORM_DEVICE void for_each_shared_gradient(List<Operands...> operands, const GradientSets& sets,
                                              Visit&& visit) {
  operands.for_each([&]<typename Operand>(Operand) {
    if constexpr (Operand::extent == Extent::Column || Operand::extent == Extent::Sample) {
      if (sets.of[Operand::slot] >= 0) visit(Operand::slot, sets.of[Operand::slot]);
    }
  });
}

template <typename F>
class ColumnSums {
  using Acc = typename F::Acc;
  using Values = typename F::Values;
  using Columns = SharedColumns<F>;
  using Chunk = typename Columns::Chunk;
  static constexpr int kChunks = Columns::kChunks;

 public:
  template <typename Operands>
  WARPNORM_DEVICE ColumnSums(const TilePlan& plan, Operands operands) : plan_(plan) {
    for_each_shared_gradient(operands, plan.sets, [&](int, int set) {
#pragma unroll 1
      for (int pack = 0; pack < plan.packs; ++pack) of_team(set, threadIdx.y).set(pack, {});
    });
  }

  // Adds term, or term * factor, to one pack of an operand's gradient, if that is wanted.
  template <typename... Factor>
  WARPNORM_DEVICE void add(int slot, int pack, const Values& term, const Factor&... factor) {
    if (plan_.sets.of[slot] < 0) return;
    Columns own = of_team(plan_.sets.of[slot], threadIdx.y);
    if constexpr (sizeof...(factor) == 0) {
      own.set(pack, own.get(pack) + term);
    } else {
      own.set(pack, F::Math::fma(term, factor..., own.get(pack)));
    }
  }

  // Writes the block's totals to partials[set][row_block]. Every thread must call it. `tile` says
  // which packs the thread `has`, and the `column` of each.
  template <typename Operands, typename AnyTile>
  WARPNORM_DEVICE void write(Operands operands, const AnyTile& tile, Acc* partials,
                             int64_t row_block, int64_t width) const {
    for_each_shared_gradient(operands, plan_.sets, [&](int, int set) {
      Acc* row = partials + (set * plan_.row_blocks + row_block) * width;
      __syncthreads();  // Every team has finished its rows.
#pragma unroll 1
      for (int index = threadIdx.y; tile.has(index / kChunks); index += blockDim.y) {
        Chunk total{};
#pragma unroll 2
        for (unsigned team = 0; team < blockDim.y; ++team) {
          total = total + Chunk(of_team(set, team).chunk(index));
        }
        store(reinterpret_cast<Chunk*>(row + tile.column(index / kChunks)) + index % kChunks,
              total);
      }
    });
  }

 private:
  WARPNORM_DEVICE Columns of_team(int set, unsigned team) const {
    return {plan_, plan_.weight_slots + (set * blockDim.y + team) * blockDim.x + threadIdx.x};
  }

  const TilePlan& plan_;
};

// Adds up partials[set][row_blocks][width] into each gradient that has a set. The blocks are shared
// equally among the samples, for which a Sample operand's gradient has a row each.
template <typename Acc>
void finish_column_sums(const Arguments& args, const GradientSets& sets, const Acc* partials,
                        int64_t row_blocks, int64_t width, const Runtime& runtime,
                        int64_t samples = 1);

}  // namespace warpnorm::cuda
