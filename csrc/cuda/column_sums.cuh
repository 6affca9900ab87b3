// Sums over rows, for the gradients of weights and biases, in a fixed order and with no atomics.
//
// Each thread keeps running sums of its own columns in shared memory, which leaves its registers
// to the row. At the end a block adds up its teams and writes one row of partial sums.
// finish_column_sums then adds up the blocks.
#pragma once

#include "core/backend.h"
#include "cuda/tile.cuh"

namespace warpnorm::cuda {

template <typename F, int MaxPacks>
class ColumnSums {
  using Acc = typename F::Acc;
  // Shared memory is [set][pack][chunk][thread]. Chunks of up to 16 bytes avoid bank conflicts.
  static constexpr int kChunkSize = F::kSize < 4 ? F::kSize : 4;
  static constexpr int kChunks = F::kSize / kChunkSize;
  using Chunk = Pack<Acc, kChunkSize>;

 public:
  WARPNORM_DEVICE ColumnSums(const TilePlan& plan, int set) : slots_(plan.packs * kChunks) {
    own_ = shared_memory<Chunk>(kScratchBytes) +
           (set * slots_ * threads() + threadIdx.y * blockDim.x + threadIdx.x);
  }

  WARPNORM_DEVICE void clear() {
#pragma unroll 1
    for (int slot = 0; slot < slots_; ++slot) own_[slot * threads()] = Chunk{};
  }

  // sum = update(i, sum), for each element i of a pack.
  template <typename Update>
  WARPNORM_DEVICE void accumulate(int pack, Update&& update) {
    unrolled<kChunks>([&](int chunk) {
      Chunk& slot = own_[(pack * kChunks + chunk) * threads()];
      Chunk sums = slot;
      unrolled<kChunkSize>([&](int i) { sums[i] = update(chunk * kChunkSize + i, sums[i]); });
      slot = sums;
    });
  }

  // Writes the block's totals to its row of partial sums. Every thread must call it.
  WARPNORM_DEVICE void write(const Tile<F, MaxPacks>& tile, Acc* partials) const {
    __syncthreads();  // Every team has finished its rows.
    const Chunk* first_team = own_ - threadIdx.y * blockDim.x;
    for (int slot = threadIdx.y; slot < slots_ && tile.has(slot / kChunks); slot += blockDim.y) {
      Chunk total{};
#pragma unroll 2
      for (unsigned team = 0; team < blockDim.y; ++team) {
        const Chunk sums = first_team[slot * threads() + team * blockDim.x];
        unrolled<kChunkSize>([&](int i) { total[i] += sums[i]; });
      }
      store(reinterpret_cast<Chunk*>(partials + tile.column(slot / kChunks)) + slot % kChunks,
            total);
    }
  }

 private:
  static WARPNORM_DEVICE int threads() { return blockDim.x * blockDim.y; }

  int slots_;
  Chunk* own_;
};

// Adds partials[set][row_blocks][width] into `first` and `second`. An absent one has no set.
template <typename Acc>
void finish_column_sums(const Acc* partials, int64_t row_blocks, int64_t width, Array first,
                        Array second, const Runtime& runtime);

}  // namespace warpnorm::cuda
