// A thread's share of one tile of a row: up to MaxPacks packs, a team's width apart, so that the
// team's accesses are adjacent.
#pragma once

#include "cuda/formats.cuh"

namespace warpnorm::cuda {

template <typename F>
WARPNORM_DEVICE Array advanced(Array array, int64_t elements) {
  return {static_cast<char*>(array.data) + elements * F::bytes(array.dtype), array.dtype};
}

// One row of an operand. Find every operand's row before reading any: the divisions in
// Rows::offset are subroutine calls, ahead of which the compiler waits for all pending loads.
template <typename F>
WARPNORM_DEVICE Array row_of(const Rows& rows, int64_t row) {
  return advanced<F>({rows.data, rows.dtype}, rows.offset(row));
}

template <typename F>
WARPNORM_DEVICE Array row_of(const Array& array, int64_t row, int64_t width) {
  return advanced<F>(array, row * width);
}

template <typename F, int MaxPacks>
class Tile {
 public:
  using Raws = typename F::Raw[MaxPacks];

  // Tile `index` of a row.
  WARPNORM_DEVICE Tile(const TilePlan& plan, int64_t index, int64_t width) {
    const int span = plan.packs * blockDim.x * F::kSize;
    const int64_t rest = width - index * span;
    first_ = index * span + own();
    extent_ = static_cast<int>(rest < 0 ? 0 : rest < span ? rest : span) - own();
  }

  // The tile of a row that has just one.
  static WARPNORM_DEVICE Tile only(int64_t width) {
    return {own(), static_cast<int>(width - own())};
  }

  // A team with no row has no packs, but still joins the reductions.
  WARPNORM_DEVICE Tile when(bool has_row) const { return {first_, has_row ? extent_ : 0}; }

  WARPNORM_DEVICE bool has(int pack) const { return static_cast<int>(offset(pack)) < extent_; }
  WARPNORM_DEVICE int64_t column(int pack) const { return first_ + offset(pack); }

  // Calls visit(pack) for each pack that lies inside the row. An unaligned pack is many loads and
  // much code already, and stays in a loop.
  template <typename Visit>
  WARPNORM_DEVICE void for_each(Visit&& visit) const {
#pragma unroll(F::kAligned ? MaxPacks : 1)
    for (int pack = 0; pack < MaxPacks; ++pack) {
      if (!has(pack)) return;
      visit(pack);
    }
  }

  // P is another format for the same columns, such as a parameter's.
  template <typename P = F>
  WARPNORM_DEVICE void read(Array row, typename P::Raw (&raws)[MaxPacks]) const {
    const Array tile = advanced<P>(row, first_);
    unrolled<MaxPacks>([&](int pack) {
      if (has(pack)) raws[pack] = P::read(tile, offset(pack));
    });
  }

  template <typename P>
  WARPNORM_DEVICE void read_or(typename P::Acc absent, Array row,
                               typename P::Raw (&raws)[MaxPacks]) const {
    row.data ? read<P>(row, raws) : fill<P>(absent, row.dtype, raws);
  }

  template <typename P>
  static WARPNORM_DEVICE void fill(typename P::Acc value, DType dtype,
                                   typename P::Raw (&raws)[MaxPacks]) {
    unrolled<MaxPacks>([&](int pack) { raws[pack] = P::narrow(P::Math::splat(value), dtype); });
  }

  WARPNORM_DEVICE void write(Array row, int pack, const typename F::Values& values) const {
    write_values<F>(advanced<F>(row, first_), offset(pack), values);
  }

 private:
  WARPNORM_DEVICE Tile(int64_t first, int extent) : first_(first), extent_(extent) {}

  static WARPNORM_DEVICE unsigned own() { return threadIdx.x * F::kSize; }
  // From a thread's first pack. In 32 bits, it joins an address in one instruction.
  static WARPNORM_DEVICE unsigned offset(int pack) { return pack * blockDim.x * F::kSize; }

  int64_t first_;  // The column of the first pack.
  int extent_;     // From there to the end of the tile.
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

}  // namespace warpnorm::cuda
