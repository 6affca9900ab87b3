// Rotary embedding, y = x * cos + turn(x) * sin, alone or after an RMSNorm.
//
// A team takes one tile of a row, which for any real head is all of it: a few lanes of a warp,
// whose sums are shuffles. A thread holds up to two couples of packs, each with both columns of its
// pairs, and issues every load before it waits for one. The pack's size divides the width and half
// the angles. In backward the teams are persistent, and sum the weight's gradient in shared memory.
#include "core/statistics.h"
#include "core/steps.h"
#include "cuda/column_sums.cuh"
#include "cuda/cuda_kernels.h"
#include "cuda/launch.cuh"
#include "cuda/rotary_plan.h"
#include "cuda/team.cuh"

namespace warpnorm::cuda {
namespace {

// Where one row lies. All operands number their rows alike, so it is divided out once.
class Place {
 public:
  WARPNORM_DEVICE Place(const RotaryPlan& plan, int64_t row) {
    const int64_t rest = plan.inner.divide(row);
    inner_ = row - rest * plan.inner;
    outer_ = plan.middle.divide(rest);
    middle_ = rest - outer_ * plan.middle;
  }

  template <typename F>
  WARPNORM_DEVICE Array in(const Rows& rows) const {
    return advanced<F>(
        rows, inner_ * rows.strides[0] + middle_ * rows.strides[1] + outer_ * rows.strides[2]);
  }

 private:
  int64_t inner_, middle_, outer_;
};

// A thread's columns in one tile. Packs 2k and 2k + 1 are its couple k. They lie half the angles
// apart if they turn by halves, and otherwise side by side, where the last may have no partner.
template <typename F>
class CoupleTile {
 public:
  // A team with no row has no packs, but still joins the reductions. Columns are found afresh for
  // each tile, since backward has no registers to keep them from row to row.
  WARPNORM_DEVICE CoupleTile(const RotaryArguments& args, int index, bool has_row = true)
      : width_(has_row ? static_cast<int>(args.width) : 0),
        half_(has_row ? static_cast<int>(args.angles) >> 1 : 0),
        apart_(args.interleaved ? 0 : half_),
        first_((index * kTileCouples * blockDim.x + afresh(threadIdx.x)) * F::kSize) {}

  WARPNORM_DEVICE bool has(int pack) const { return pack < kTilePacks && column(pack) < width_; }
  WARPNORM_DEVICE bool turns(int pack) const { return start(pack) < half_; }
  WARPNORM_DEVICE unsigned column(int pack) const {
    const unsigned side = pack % 2;
    return start(pack) < apart_ ? start(pack) + side * half_ : 2 * start(pack) + side * F::kSize;
  }

  template <typename Visit>
  WARPNORM_DEVICE void for_each(Visit&& visit) const {
    unrolled<kTilePacks>([&](int pack) {
      if (has(pack)) visit(pack);
    });
  }

 private:
  // Half the columns of the row's earlier couples.
  WARPNORM_DEVICE unsigned start(int pack) const {
    return first_ + pack / 2 * blockDim.x * F::kSize;
  }

  unsigned width_, half_;
  unsigned apart_;  // The couples that start below this have a pack in each half.
  unsigned first_;
};

// One operand's packs in a tile, as they are stored.
template <typename F, typename Operand>
class Fetched {
 public:
  WARPNORM_DEVICE void fetch(const RotaryArguments& args, const Place& place,
                             const CoupleTile<F>& tile) {
    const Rows& rows = args.reads[Operand::slot];
    if (!Operand::required && !rows.data) {
      return Tile<F, kTilePacks>::template fill<F>(Operand::absent, rows.dtype, raws_);
    }
    const Array row = place.in<F>(rows);
    unrolled<kTilePacks>([&](int pack) {
      const bool wanted = Operand::extent == Extent::Angle ? tile.turns(pack) : tile.has(pack);
      raws_[pack] = wanted ? F::read(row, tile.column(pack)) : typename F::Raw{};
    });
  }

  // With `Again`, a later pass will read the same pack, and must widen it anew.
  template <bool Again = false>
  WARPNORM_DEVICE typename F::Values read(const Arguments& args, int pack) const {
    const auto raw = Again ? afresh(raws_[pack]) : raws_[pack];
    return Operand::template adjust<typename F::Math>(
        F::widen(raw, args.reads[Operand::slot].dtype), args);
  }

 private:
  typename F::Raw raws_[kTilePacks];
};

template <typename F>
class Angles {
  static constexpr int kSize = F::kSize;
  using Values = typename F::Values;
  using M = PackMath<typename F::Acc, 2 * kSize>;
  using Couple = typename M::Value;

 public:
  WARPNORM_DEVICE void fetch(const RotaryArguments& args, const Place& place,
                             const CoupleTile<F>& tile) {
    cos_.fetch(args, place, tile);
    sin_.fetch(args, place, tile);
  }

  // Turns the values that get(pack) gives, and hands them to put(pack, values). That includes packs
  // that the tile lacks, which were fetched as zeros.
  template <bool Transposed, typename Get, typename Put>
  WARPNORM_DEVICE void turn(const RotaryArguments& args, const CoupleTile<F>& tile, Get&& get,
                            Put&& put) const {
    unrolled<kTileCouples>([&](int couple) {
      const auto joined = [&](const auto& read) {
        const Values first = read(2 * couple), second = read(2 * couple + 1);
        return pack_of<2 * kSize>([&](int i) { return (i < kSize ? first : second)[i % kSize]; });
      };
      Couple x = joined(get);
      // The columns of a pair lie Distance apart within the couple.
      const auto with = [&]<int Distance>() {
        const auto turn = [](const Couple& v) {
          return pack_of<2 * kSize>(
              [&](int i) { return i & Distance ? v[i ^ Distance] : -v[i ^ Distance]; });
        };
        const Couple cos = joined([&](int pack) { return cos_.template read<true>(args, pack); });
        const Couple sin = joined([&](int pack) { return sin_.template read<true>(args, pack); });
        x = Transposed ? Rotary::transposed<M>(x, cos, sin, turn)
                       : Rotary::forward<M>(x, cos, sin, turn);
      };
      if (tile.turns(2 * couple)) {
        args.interleaved ? with.template operator()<1>() : with.template operator()<kSize>();
      }
      unrolled<2>([&](int side) {
        put(2 * couple + side, pack_of<kSize>([&](int i) { return x[side * kSize + i]; }));
      });
    });
  }

 private:
  Fetched<F, Cos> cos_;
  Fetched<F, Sin> sin_;
};

template <typename F>
WARPNORM_DEVICE auto writer(const RotaryArguments& args, const Place& place,
                            const CoupleTile<F>& tile) {
  return [&, row = place.in<F>(args.writes[kOutput])](int pack, const typename F::Values& values) {
    if (tile.has(pack)) write_values<F>(row, tile.column(pack), values);
  };
}

template <typename F>
__global__ void __launch_bounds__(kBlockThreads, kBackwardThreads / kBlockThreads)
    rotary_kernel(int64_t first_block, RotaryArguments args, RotaryPlan plan) {
  const TileBlock block(plan, first_block + blockIdx.x);
  const int64_t row = block.row_block * blockDim.y + threadIdx.y;
  if (row >= args.rows) return;

  const Place place(plan, row);
  const CoupleTile<F> tile(args, block.tile);
  Fetched<F, Input> input;
  Angles<F> angles;
  input.fetch(args, place, tile);
  angles.fetch(args, place, tile);
  const auto get = [&](int pack) { return input.template read<true>(args, pack); };
  if (args.options[kTransposed].nonzero) {
    angles.template turn<true>(args, tile, get, writer(args, place, tile));
  } else {
    angles.template turn<false>(args, tile, get, writer(args, place, tile));
  }
}

// ---- With a norm ----

// The `at` of core/step.h, for one pack of the weight.
template <typename F>
struct WeightAt {
  using Math = typename F::Math;
  using Values = typename F::Values;
  static constexpr bool kCentered = false;

  const Arguments& args;
  const Fetched<F, HeadWeight>& weight;
  int pack;
  ColumnSums<F>* sums = nullptr;  // Null where no gradient is reported.

  WARPNORM_DEVICE Values read(HeadWeight) const { return weight.template read<true>(args, pack); }
  WARPNORM_DEVICE void gradient(HeadWeight, const Values& grad, const Values& xhat) const {
    if (sums) sums->add(HeadWeight::slot, pack, grad, xhat);
  }
  WARPNORM_DEVICE Values round_to_half(const Values& x) const {
    return F::widen(F::narrow(x, args.types.narrowest), args.types.narrowest);
  }
};

// Calls visit(index) for each tile of a row, and for the block's own last, which so stays in
// registers. Every block of a row of several tiles reads all of it: no real head is that wide.
template <typename Visit>
WARPNORM_DEVICE void for_each_tile(const RotaryPlan& plan, int own, Visit&& visit) {
  int index = own;
#pragma unroll 1
  do {
    index = index + 1 == static_cast<int>(plan.tiles) ? 0 : index + 1;
    visit(index);
  } while (index != own);
}

template <typename Acc, int N>
WARPNORM_DEVICE Acc add_products(Acc sum, const Pack<Acc, N>& a, const Pack<Acc, N>& b) {
  unrolled<N>([&](int i) { sum = Math<Acc>::fma(a[i], b[i], sum); });
  return sum;
}

template <typename Acc>
WARPNORM_DEVICE Acc rstd_of(Acc squares, const RotaryArguments& args) {
  const Acc mean_square = nan_if_infinite(squares * args.inverse_width.as<Acc>());
  return Math<Acc>::inverse_sqrt(denominator<Acc>(mean_square, args));
}

template <typename F, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(kBlockThreads, kBackwardThreads / kBlockThreads)
    rotary_norm_kernel(int64_t first_block, RotaryArguments args, RotaryPlan plan) {
  using M = typename F::Math;
  const TileBlock block(plan, first_block + blockIdx.x);
  const int64_t row = block.row_block * blockDim.y + threadIdx.y;
  const Place place(plan, row);
  Fetched<F, Input> input;
  Fetched<F, HeadWeight> weight;
  Angles<F> angles;
  CompensatedSum<Acc> squares;
  for_each_tile(plan, block.tile, [&](int index) {
    const CoupleTile<F> tile(args, index, row < args.rows);
    input.fetch(args, place, tile);
    weight.fetch(args, place, tile);
    angles.fetch(args, place, tile);
    Acc sum = 0;
    unrolled<kTilePacks>([&](int pack) {
      const auto x = input.template read<true>(args, pack);
      sum = add_products(sum, x, x);
    });
    squares.add(sum);
  });
  const Statistics<typename F::Values> stats{
      M::splat(rstd_of(detail::sum(Team<Acc>(), squares.total), args))};

  const CoupleTile<F> tile(args, block.tile, row < args.rows);
  const auto normed = [&](int pack) {
    const auto xhat = normalise<M, false>(input.read(args, pack), stats);
    return RotaryNorm::finish(WeightAt<F>{args, weight, pack}, xhat);
  };
  angles.template turn<false>(args, tile, normed, writer(args, place, tile));
}

template <typename F, typename Acc = typename F::Acc>
__global__ void __launch_bounds__(kBlockThreads, kBackwardThreads / kBlockThreads)
    rotary_norm_backward_kernel(int64_t first_block, RotaryArguments args, RotaryPlan plan,
                                Acc* partials) {
  using M = typename F::Math;
  using Values = typename F::Values;
  const TileBlock block(plan, first_block + blockIdx.x);
  const int64_t head = plan.head_blocks.divide(block.row_block);
  ColumnSums<F> sums(plan, RotaryNorm::Operands{});
  int half = 0;  // Of the scratch.

  // The whole block makes the same number of turns, because a wide row's reduction has a barrier.
  for (int64_t first = (block.row_block - head * plan.sample_blocks) * blockDim.y;
       first < plan.sample_rows; first += plan.sample_blocks * blockDim.y) {
    const bool exists = first + threadIdx.y < plan.sample_rows;
    const Place place(plan, head * plan.sample_rows + first + threadIdx.y);
    Fetched<F, Input> input;
    Fetched<F, HeadWeight> weight;
    Values grads[kTilePacks];  // The output's gradient, turned back.
    CompensatedSum<Acc> squares, products;
    for_each_tile(plan, block.tile, [&](int index) {
      const CoupleTile<F> tile(args, index, exists);
      Fetched<F, GradOutput> grad;
      Angles<F> angles;
      grad.fetch(args, place, tile);
      angles.fetch(args, place, tile);
      input.fetch(args, place, tile);
      angles.template turn<true>(
          args, tile, [&](int pack) { return grad.read(args, pack); },
          [&](int pack, const Values& values) { grads[pack] = values; });
      weight.fetch(args, place, tile);  // Only now are there registers for it.
      Acc square = 0, product = 0;
      unrolled<kTilePacks>([&](int pack) {
        const Values x = input.template read<true>(args, pack);
        const Values g =
            RotaryNorm::finish_backward(WeightAt<F>{args, weight, pack}, x, grads[pack]);
        square = add_products(square, x, x);
        product = add_products(product, g, x);
      });
      squares.add(square);
      products.add(product);
    });
    Acc totals[] = {squares.total, products.total};
    Team<Acc>(half ^= 1).sum(totals);
    const Acc rstd = rstd_of(totals[0], args);
    const Statistics<Values> stats{M::splat(rstd)};
    const Totals<Values> means{{}, M::splat(totals[1] * args.inverse_width.as<Acc>() * rstd)};

    const CoupleTile<F> tile(args, block.tile, exists);
    const auto write = writer(args, place, tile);
    tile.for_each([&](int pack) {
      const Values xhat = normalise<M, false>(input.read(args, pack), stats);
      const Values g =
          RotaryNorm::finish_backward(WeightAt<F>{args, weight, pack, &sums}, xhat, grads[pack]);
      if (args.writes[kInput].data) write(pack, project<M, false>(g, xhat, means) * stats.rstd);
    });
  }
  sums.write(RotaryNorm::Operands{}, CoupleTile<F>(args, block.tile), partials, block.row_block,
             args.width);
}

}  // namespace

void rotary_forward(const RotaryArguments& args, Runtime& runtime) {
  const RotaryPlan plan = plan_rotary_forward(args, device_of(runtime));
  visit_step<Family::Rotary>(args.step, [&]<typename Step>(Step) {
    visit_format(plan.packing, [&]<typename F>(F) {
      if constexpr (std::is_same_v<Step, RotaryNorm>) {
        launch<rotary_norm_kernel<F>>(plan.launch, runtime, args, plan);
      } else {
        launch<rotary_kernel<F>>(plan.launch, runtime, args, plan);
      }
    });
  });
}

void rotary_backward(const RotaryArguments& args, Runtime& runtime) {
  const RotaryPlan plan = plan_rotary_backward(args, device_of(runtime));
  visit_format(plan.packing, [&]<typename F>(F) {
    auto* partials =
        scratch<typename F::Acc>(runtime, plan.sets.count * plan.row_blocks * args.width);
    launch<rotary_norm_backward_kernel<F>>(plan.launch, runtime, args, plan, partials);
    finish_column_sums(args, plan.sets, partials, plan.row_blocks, args.width, runtime, args.heads);
  });
}

}  // namespace warpnorm::cuda
