// Activations, gated or not. A team takes one tile of one row. For a Column's gradient the teams
// are persistent, and go on to further rows of the same tile.
#include "core/steps.h"
#include "cuda/column_sums.cuh"
#include "cuda/cuda_kernels.h"
#include "cuda/launch.cuh"
#include "cuda/pointwise_plan.h"

namespace warpnorm::cuda {
namespace {

// A thread's share of one tile of the input and its partner, or of their gradients.
template <typename F, typename Step>
class Couples {
  using Partner = typename Step::Partner;
  using Couple = PointwiseGradients<typename F::Values>;
  using RowTile = Tile<F, kTilePacks>;
  static constexpr bool kColumn = Partner::extent == Extent::Column;
  static constexpr int kSize = F::kSize;

 public:
  WARPNORM_DEVICE Couples(const PointwiseArguments& args, const Rows* operands, int64_t row,
                          const RowTile& tile)
      : tile_(tile),
        paired_(!Step::kSpecialised && args.paired),
        input_(row_of<F>(operands[kInput], row)),
        partner_(kColumn ? Array(operands[kPartner]) : row_of<F>(operands[kPartner], row)) {}

  WARPNORM_DEVICE void fetch() {
    if (!paired_) {
      tile_.read(input_, inputs_);
      if constexpr (!kColumn) tile_.read(partner_, partners_);
      return;
    }
    tile_.for_each([&](int pack) {
      inputs_[pack] = F::read(input_, 2 * tile_.column(pack));
      partners_[pack] = F::read(input_, 2 * tile_.column(pack) + kSize);
    });
  }

  WARPNORM_DEVICE Couple read(int pack) const {
    const auto first = F::widen(inputs_[pack], input_.dtype);
    if constexpr (kColumn) {
      return {first, parameter_or<F>(Partner::absent, partner_, tile_.column(pack))};
    }
    if (!paired_) return {first, F::widen(partners_[pack], partner_.dtype)};
    const auto second = F::widen(partners_[pack], input_.dtype);
    const auto element = [&](int i) { return i < kSize ? first[i % kSize] : second[i % kSize]; };
    return {pack_of<kSize>([&](int i) { return element(2 * i); }),
            pack_of<kSize>([&](int i) { return element(2 * i + 1); })};
  }

  // A Column's gradient is left to be summed.
  WARPNORM_DEVICE void write(int pack, const Couple& values) const {
    if (!paired_) {
      tile_.write(input_, pack, values.input);
      if constexpr (!kColumn) tile_.write(partner_, pack, values.partner);
      return;
    }
    const auto element = [&](int i) { return i % 2 ? values.partner[i / 2] : values.input[i / 2]; };
    unrolled<2>([&](int half) {
      write_values<F>(input_, 2 * tile_.column(pack) + half * kSize,
                      pack_of<kSize>([&](int i) { return element(half * kSize + i); }));
    });
  }

 private:
  const RowTile& tile_;
  bool paired_;
  Array input_, partner_;
  typename RowTile::Raws inputs_ = {}, partners_;
};

// Calls visit(formula, pack) for each pack of a tile.
template <typename F, typename Visit>
WARPNORM_DEVICE void for_each_pack(const PointwiseArguments& args, const Tile<F, kTilePacks>& tile,
                                   Visit&& visit) {
  visit_formula(PointwiseActivations{}, args.activation,
                [&](auto formula) { tile.for_each([&](int pack) { visit(formula, pack); }); });
}

template <typename F, typename Step>
__global__ void __launch_bounds__(kBlockThreads,
                                  (Step::kSpecialised ? kForwardThreads : kBackwardThreads) /
                                      kBlockThreads)
    pointwise_forward_kernel(int64_t first_block, PointwiseArguments args, TilePlan plan) {
  const TileBlock block(plan, first_block + blockIdx.x);
  const int64_t row = block.row_block * blockDim.y + threadIdx.y;
  if (row >= args.rows) return;

  const Tile<F, kTilePacks> tile(plan, block.tile, args.width);
  Couples<F, Step> operands(args, args.reads, row, tile);
  operands.fetch();

  const Array output = row_of<F>(args.writes[kOutput], row);
  for_each_pack(args, tile, [&](auto formula, int pack) {
    const auto [input, partner] = operands.read(pack);
    tile.write(output, pack,
               Step::template forward<typename F::Math>(args, formula, input, partner));
  });
}

template <typename F, typename Step>
__global__ void __launch_bounds__(kBlockThreads, kBackwardThreads / kBlockThreads)
    pointwise_backward_kernel(int64_t first_block, PointwiseArguments args, TilePlan plan,
                              typename F::Acc* partials) {
  constexpr bool kShared = Step::Partner::extent == Extent::Column;
  const TileBlock block(plan, first_block + blockIdx.x);
  const Tile<F, kTilePacks> tile(plan, block.tile, args.width);
  ColumnSums<F> sums(plan, typename Step::Operands{});

  for (int64_t row = block.row_block * blockDim.y + threadIdx.y; row < args.rows;
       row += plan.row_blocks * blockDim.y) {
    Couples<F, Step> operands(args, args.reads, row, tile);
    const Array grad_output = row_of<F>(args.reads[kGradOutput], row);
    typename F::Raw grads[kTilePacks] = {};
    operands.fetch();
    tile.read(grad_output, grads);

    const Couples<F, Step> gradients(args, args.writes, row, tile);
    for_each_pack(args, tile, [&](auto formula, int pack) {
      const auto [input, partner] = operands.read(pack);
      const auto values = Step::template backward<typename F::Math>(
          args, formula, input, partner, F::widen(grads[pack], grad_output.dtype));
      gradients.write(pack, values);
      if constexpr (kShared) sums.add(kPartner, pack, values.partner);
    });
    if constexpr (!kShared) return;
  }
  sums.write(typename Step::Operands{}, tile, partials, block.row_block, args.width);
}

void launch_forward(const PointwiseArguments& args, Runtime& runtime) {
  const TilePlan plan = plan_pointwise(args, device_of(runtime));
  visit_step<Family::Pointwise>(args.step, [&]<typename Step>(Step) {
    visit_format(plan.packing, [&]<typename F>(F) {
      launch<pointwise_forward_kernel<F, Step>>(plan.launch, runtime, args, plan);
    });
  });
}

void launch_backward(const PointwiseArguments& args, Runtime& runtime) {
  const TilePlan plan = plan_pointwise(args, device_of(runtime));
  visit_step<Family::Pointwise>(args.step, [&]<typename Step>(Step) {
    visit_format(plan.packing, [&]<typename F>(F) {
      auto* partials =
          scratch<typename F::Acc>(runtime, plan.sets.count * plan.row_blocks * args.width);
      launch<pointwise_backward_kernel<F, Step>>(plan.launch, runtime, args, plan, partials);
      finish_column_sums(args, plan.sets, partials, plan.row_blocks, args.width, runtime);
    });
  });
}

// A dense tensor arrives as one long row, whose strides mean nothing and whose length may be odd.
// It runs as whole packs, and then a tail of single elements.
void launch_body_and_tail(PointwiseArguments args, Runtime& runtime, decltype(launch_forward) run) {
  constexpr int64_t kWidestPack = 8, kWorthASecondLaunch = 1 << 16;
  const auto for_each_operand = [&](const auto& f) {
    std::ranges::for_each(args.reads, f);
    std::ranges::for_each(args.writes, f);
  };
  if (args.rows == 1) for_each_operand([](Rows& rows) { rows = Rows{Array(rows)}; });
  const int64_t tail = args.width % kWidestPack, body = args.width - tail;
  const Array& partner = args.reads[kPartner];
  const bool flat =
      args.rows == 1 && !args.paired && !(partner.data && partner.extent == Extent::Column);
  if (!flat || tail == 0 || body < kWorthASecondLaunch) return run(args, runtime);
  args.width = body;
  run(args, runtime);
  for_each_operand([&](Rows& rows) {
    if (rows.data) rows.data = static_cast<char*>(rows.data) + body * size_of(rows.dtype);
  });
  args.width = tail;
  run(args, runtime);
}

}  // namespace

void pointwise_forward(const PointwiseArguments& args, Runtime& runtime) {
  launch_body_and_tail(args, runtime, launch_forward);
}

void pointwise_backward(const PointwiseArguments& args, Runtime& runtime) {
  launch_body_and_tail(args, runtime, launch_backward);
}

}  // namespace warpnorm::cuda
