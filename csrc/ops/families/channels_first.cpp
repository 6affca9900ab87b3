// Norms over dimension 1, for contiguous input.
#include "ops/allocation.h"
#include "ops/layouts.h"
#include "ops/plain.h"
#include "ops/runtime.h"

namespace warpnorm::ops {
namespace {

class ChannelsFirstGeometry final : public Geometry {
  c10::SymIntArrayRef check(const Call& call) const override {
    channels_of(call.input());
    check_centering(call);
    return call.input().sym_sizes().slice(1, 1);
  }

  c10::SymDimVector stats_shape(const Call& call) const override {
    c10::SymDimVector shape(call.input().sym_sizes());
    shape[1] = row_stats_size(call.centered());
    return shape;
  }

  Tensor allocate_element(const Call& call, ScalarType dtype) const override {
    return allocate(call.input(), call.input().sym_sizes(), dtype);
  }

  void launch(const Call& call, const Launch& launch) const override {
    const Tensor& input = call.input();
    ChannelsFirstArguments args;
    args.samples = input.size(0);
    args.channels = input.size(1);
    args.positions = input.numel() / (args.samples * args.channels);
    args.inverse_channels = 1 / static_cast<double>(args.channels);
    args.centered = call.centered();
    Layouts layouts;
    const auto read = [&](const Tensor& tensor, Extent) { return layouts.array(tensor); };
    layouts.describe(args, call, launch, read, array_of);
    run_kernel(&Kernels::channels_first, launch.backward, args, input);
  }

  // With the channels last, it is a norm over rows.
  Results plain(const Call& call, Types types, bool /*summed*/) const override {
    Call rows = call;
    rows.step = kStep<RowNorm>;
    rows.size = 1;
    rows.operands[kInput] = call.input().movedim(1, -1);
    return {row_geometry().plain(rows, types, false).output.movedim(-1, 1)};
  }
};

}  // namespace

const Geometry& channels_first_geometry() {
  static const ChannelsFirstGeometry geometry;
  return geometry;
}

}  // namespace warpnorm::ops
