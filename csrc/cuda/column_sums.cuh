// Sums over rows, for the gradients of weights and biases, in a fixed order and with no atomics.
//
// Each thread keeps running sums of its own columns in shared memory, which leaves its registers
// to the row. At the end a block adds up its teams and writes one row of partial sums.
// finish_column_sums then adds up the blocks.
#pragma once

#include "core/backend.h"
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

template <typename F, int MaxPacks>
class ColumnSums {
  using Acc = typename F::Acc;
  using Columns = SharedColumns<F>;
  using Chunk = typename Columns::Chunk;
  static constexpr int kChunks = Columns::kChunks;

 public:
  WARPNORM_DEVICE ColumnSums(const TilePlan& plan, int set)
      : plan_(plan), set_(set), own_(of_team(threadIdx.y)) {}

  WARPNORM_DEVICE void clear() {
#pragma unroll 1
    for (int pack = 0; pack < plan_.packs; ++pack) own_.set(pack, {});
  }

  // sum = update(i, sum), for each element i of a pack.
  template <typename Update>
  WARPNORM_DEVICE void accumulate(int pack, Update&& update) {
    auto sums = own_.get(pack);
    unrolled<F::kSize>([&](int i) { sums[i] = update(i, sums[i]); });
    own_.set(pack, sums);
  }

  // Writes the block's totals to its row of partial sums. Every thread must call it.
  WARPNORM_DEVICE void write(const Tile<F, MaxPacks>& tile, Acc* partials) const {
    __syncthreads();  // Every team has finished its rows.
#pragma unroll 1
    for (int index = threadIdx.y; tile.has(index / kChunks); index += blockDim.y) {
      Chunk total{};
#pragma unroll 2
      for (unsigned team = 0; team < blockDim.y; ++team) {
        const Chunk sums = of_team(team).chunk(index);
        unrolled<Columns::kChunkSize>([&](int i) { total[i] += sums[i]; });
      }
      store(reinterpret_cast<Chunk*>(partials + tile.column(index / kChunks)) + index % kChunks,
            total);
    }
  }

 private:
  WARPNORM_DEVICE Columns of_team(unsigned team) const {
    return {plan_, plan_.scale_slots + (set_ * blockDim.y + team) * blockDim.x + threadIdx.x};
  }

  const TilePlan& plan_;
  int set_;
  Columns own_;
};

// Adds partials[set][row_blocks][width] into `first` and `second`. An absent one has no set.
template <typename Acc>
void finish_column_sums(const Acc* partials, int64_t row_blocks, int64_t width, Array first,
                        Array second, const Runtime& runtime);

}  // namespace warpnorm::cuda
