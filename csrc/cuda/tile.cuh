// A thread's share of one tile of a row: up to MaxPacks packs, a team's width apart, so that the
// team's accesses are adjacent.
#pragma once

#include "cuda/formats.cuh"

namespace warpnorm::cuda {

// One row of an operand. Find every operand's row before reading any: the divisions in
// Rows::offset are subroutine calls, ahead of which the compiler waits for all pending loads.
WARPNORM_DEVICE Array row_of(const Rows& rows, int64_t row) {
  return {static_cast<char*>(rows.data) + rows.offset(row) * size_of(rows.dtype), rows.dtype};
}

WARPNORM_DEVICE Array row_of(const Array& array, int64_t row, int64_t width) {
  return {static_cast<char*>(array.data) + row * width * size_of(array.dtype), array.dtype};
}

template <typename F, int MaxPacks>
class Tile {
 public:
  using Raws = typename F::Raw[MaxPacks];

  // A team with no row passes a width of zero. It has no packs, but still joins the reductions.
  WARPNORM_DEVICE Tile(const TilePlan& plan, int64_t index, int64_t width) {
    const int span = plan.packs * step();
    const int64_t rest = width - index * span;
    first_ = index * span + threadIdx.x * F::kSize;
    extent_ = static_cast<int>(rest < 0      ? 0
                               : rest < span ? rest
                                             : span) -
              static_cast<int>(threadIdx.x) * F::kSize;
  }

  WARPNORM_DEVICE bool has(int pack) const { return pack * step() < extent_; }
  WARPNORM_DEVICE int64_t column(int pack) const { return first_ + pack * step(); }

  // Calls visit(pack) for each pack that lies inside the row.
  template <typename Visit>
  WARPNORM_DEVICE void for_each(Visit&& visit) const {
    unrolled<MaxPacks>([&](int pack) {
      if (has(pack)) visit(pack);
    });
  }

  WARPNORM_DEVICE void read(Array row, Raws& raws) const {
    for_each([&](int pack) { raws[pack] = F::read(row, column(pack)); });
  }

 private:
  static WARPNORM_DEVICE int step() { return blockDim.x * F::kSize; }

  int64_t first_;
  int extent_;
};

// Which tile a block has, and its place among the blocks that share out that tile's rows.
struct TileBlock {
  int64_t tile;
  int64_t row_block;

  WARPNORM_DEVICE TileBlock(const TilePlan& plan, int64_t block) {
    // The usual cases need no division.
    row_block = plan.tiles == 1 ? block : plan.row_blocks == 1 ? 0 : block / plan.tiles;
    tile = block - row_block * plan.tiles;
  }
};

// weight + weight_offset for one pack, or ones.
template <typename F>
WARPNORM_DEVICE typename F::Values row_scale(const RowNorm& args, int64_t column) {
  typename F::Values scale;
  if (args.weight.data) {
    const auto offset = static_cast<typename F::Acc>(args.weight_offset);
    scale = F::parameter(args.weight, column);
    unrolled<F::kSize>([&](int i) { scale[i] += offset; });
  } else {
    unrolled<F::kSize>([&](int i) { scale[i] = 1; });
  }
  return scale;
}

}  // namespace warpnorm::cuda
