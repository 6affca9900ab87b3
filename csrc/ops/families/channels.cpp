// Norms with a parameter for each channel of [batch, channels, ...], in `size` groups.
#include "ops/allocation.h"
#include "ops/checks.h"
#include "ops/layouts.h"
#include "ops/plain.h"
#include "ops/running_stats.h"
#include "ops/runtime.h"

namespace warpnorm::ops {
namespace {

class ChannelGeometry final : public Geometry {
  c10::SymIntArrayRef check(const Call& call) const override {
    const Tensor& input = call.input();
    const c10::SymInt channels = channels_of(input);
    check_form(call, Form::Group, Form::Length);
    check_activation<FusedActivations>(call.activation);
    TORCH_CHECK(call.size == channels ||
                    (call.form == Form::Group && call.size > 0 && channels % call.size == 0),
                "warpnorm: cannot split the ", channels, " channels of input of shape ",
                input.sym_sizes(), " into ", call.size, " groups");
    const auto given = [&](int slot) { return call.operands[slot].defined(); };
    TORCH_CHECK(call.form != Form::Given || given(kGradOutput) ||
                    (given(GivenMean::slot) && given(GivenVariance::slot)),
                "warpnorm: running_mean and running_var must be given in evaluation mode");
    TORCH_CHECK(call.form != Form::Group || !given(Shortcut::slot),
                "warpnorm: a group norm takes no residual");
    return input.sym_sizes().slice(1, 1);
  }

  c10::SymDimVector stats_shape(const Call& call) const override {
    return {call.form == Form::Group ? call.input().sym_size(0) : 1, call.size,
            int64_t{kStatsFields}};
  }

  Tensor allocate_element(const Call& call, ScalarType dtype) const override {
    const Tensor& input = call.input();
    return allocate(input, input.sym_sizes(), dtype, input.suggest_memory_format());
  }

  void launch(const Call& call, const Launch& launch) const override {
    const Tensor& input = call.input();
    const at::MemoryFormat format = input.suggest_memory_format();
    ChannelArguments args;
    args.samples = input.size(0);
    args.channels = input.size(1);
    args.positions = input.numel() / (args.samples * args.channels);
    args.groups = call.size.expect_int();
    args.reduction =
        static_cast<Reduction>(static_cast<int>(call.form) - static_cast<int>(Form::Group));
    // With one channel both layouts are the same, and the contiguous kernels are the quicker.
    args.channels_last =
        args.positions == 1 || (format != at::MemoryFormat::Contiguous && args.channels > 1);
    if (args.channels_last && args.reduction != Reduction::Group) {
      args.positions *= std::exchange(args.samples, 1);
    }
    Layouts layouts;
    const auto read = [&](const Tensor& tensor, Extent) { return layouts.array(tensor, format); };
    layouts.describe(args, call, launch, read, array_of);
    if (call.running) {
      args.running = call.running->describe(layouts, launch.stats);
      args.running.types = args.types;  // Which have chosen the kernels.
    }
    run_kernel(&Kernels::channels, launch.backward, args, input);
    layouts.write_back();
  }

  Results plain(const Call& call, Types /*types*/, bool /*summed*/) const override {
    return {plain_channel_norm(call).output};
  }
};

}  // namespace

const Geometry& channel_geometry() {
  static const ChannelGeometry geometry;
  return geometry;
}

c10::SymInt channels_of(const Tensor& input) {
  check_dense("input", input);
  TORCH_CHECK(input.dim() >= 2,
              "warpnorm: expected input of shape [batch, channels, ...], but got ",
              input.sym_sizes());
  return input.sym_size(1);
}

c10::SymInt positions_of(const Tensor& input) {
  c10::SymInt positions = 1;
  for (int64_t d = 2; d < input.dim(); ++d) positions *= input.sym_size(d);
  return positions;
}

PlainChannelNorm plain_channel_norm(const Call& call) {
  // The dimensions of [samples, groups, group size] that a statistic of the whole batch reduces.
  constexpr std::array<int64_t, 2> kBatchDims{0, 2};
  const Tensor& input = call.input();
  const c10::SymInt samples = input.sym_size(0), channels = input.sym_size(1);
  const c10::SymInt positions = positions_of(input);
  const c10::SymInt group_size = channels == 0 ? 0 : channels / call.size * positions;
  const Tensor x = plain::widen(input).reshape_symint({samples, call.size, group_size});
  const auto column = [&](int slot) { return plain::widen(call.operands[slot]).unsqueeze(-1); };

  plain::Normalised found;
  if (call.form == Form::Given) {
    found.xhat = (x - column(GivenMean::slot)) / (column(GivenVariance::slot) + call.eps).sqrt();
  } else if (call.form == Form::Group) {
    found = plain::normalise(x, {2}, true, call.eps);
  } else if (call.form == Form::Batch) {
    found = plain::normalise(x, kBatchDims, true, call.eps);
  } else {
    found.xhat = plain::unit_length(x, kBatchDims);
  }
  const Tensor xhat = found.xhat.reshape_symint({samples, channels, positions});
  Tensor z = call.operands[Weight::slot].defined() ? xhat * column(Weight::slot) : xhat;
  if (call.operands[Bias::slot].defined()) z = z + column(Bias::slot);
  if (call.activation != Activation::Identity && call.form != Form::Given) {
    z = z * (xhat.detach() * 0 + 1);  // Without statistics the slope is NaN, not a ramp's 1.
  }
  z = z.reshape_symint(input.sym_sizes());
  plain::with_at(call, {}, [&](auto& at) { z = ChannelNorm::finish(at, call.activation, z); });
  return {z.to(call.dtype), found.mean, found.variance};
}

}  // namespace warpnorm::ops
