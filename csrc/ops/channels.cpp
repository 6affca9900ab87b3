// GroupNorm, InstanceNorm, BatchNorm and WeightNorm.
#include <ATen/MemoryOverlap.h>
#include <ATen/TensorOperators.h>
#include <warpnorm/warpnorm.h>

#include "ops/dispatch.h"
#include "ops/plain.h"

namespace warpnorm::ops {
namespace {

using OptionalName = std::optional<std::string_view>;

constexpr std::array<std::string_view, 4> kReductionNames = {"group", "batch", "given", "length"};

// The fields of GroupStats, along the last dimension of a stats tensor.
enum StatsField : uint8_t { kRstd, kPivot, kCorrection, kVariance, kStatsFields };

struct Options {
  Reduction reduction;
  c10::SymInt groups;
  double eps;
  std::string_view activation;
  ScalarType out_dtype;
};

// ---- Checks ----

Reduction parse_reduction(std::string_view name) {
  const auto* found = std::ranges::find(kReductionNames, name);
  TORCH_CHECK(found != kReductionNames.end(), "warpnorm: unknown reduction '", name, "'");
  return static_cast<Reduction>(found - kReductionNames.begin());
}

std::string_view name_of(Reduction reduction) {
  return kReductionNames.at(static_cast<size_t>(reduction));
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

OperandCheck check_norm(const Tensor& input, const Tensor& weight, const Tensor& bias,
                        const Options& options) {
  const c10::SymInt channels = channels_of(input);
  TORCH_CHECK(options.groups == channels || (options.reduction == Reduction::Group &&
                                             options.groups > 0 && channels % options.groups == 0),
              "warpnorm: cannot split the ", channels, " channels of input of shape ",
              input.sym_sizes(), " into ", options.groups, " groups");
  return OperandCheck("input", input)
      .parameter("weight", weight, channels)
      .parameter("bias", bias, channels)
      .result("out_dtype", options.out_dtype);
}

OperandCheck check_forward(const Tensor& input, const Tensor& weight, const Tensor& bias,
                           const Tensor& mean, const Tensor& variance, const Options& options) {
  TORCH_CHECK(options.reduction != Reduction::Given || (mean.defined() && variance.defined()),
              "warpnorm: running_mean and running_var must be given in evaluation mode");
  TORCH_CHECK(!records_gradient(mean, variance),
              "warpnorm: running_mean and running_var cannot require a gradient");
  return check_norm(input, weight, bias, options)
      .parameter("running_mean", mean, input.sym_size(1))
      .parameter("running_var", variance, input.sym_size(1));
}

c10::SymDimVector stats_shape(const Tensor& input, const Options& options) {
  return {options.reduction == Reduction::Group ? input.sym_size(0) : 1, options.groups,
          int64_t{kStatsFields}};
}

// ---- Fused kernels ----

ChannelNorm describe(const Tensor& input, const Tensor& weight, const Tensor& bias,
                     const Tensor& stats, const Options& options, Types types, Layouts& layouts) {
  const at::MemoryFormat format = input.suggest_memory_format();
  ChannelNorm args{types, input.size(0), input.size(1)};
  args.positions = input.numel() / (args.samples * args.channels);
  args.groups = options.groups.expect_int();
  args.reduction = options.reduction;
  args.activation = parse_activation<FusedActivations>(options.activation);
  // With one channel both layouts are the same, and the contiguous kernels are the quicker.
  args.channels_last =
      args.positions == 1 || (format != at::MemoryFormat::Contiguous && args.channels > 1);
  if (args.channels_last && options.reduction != Reduction::Group) {
    args.positions *= std::exchange(args.samples, 1);
  }
  args.input = layouts.array(input, format);
  args.weight = layouts.array(weight);
  args.bias = layouts.array(bias);
  args.stats = layouts.array(stats).data;
  return args;
}

// Returns (output, stats).
Pair channel_norm(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                  const OptionalTensor& mean, const OptionalTensor& variance,
                  std::string_view reduction, c10::SymInt groups, double eps,
                  std::string_view activation, ScalarType out_dtype) {
  const Options options{parse_reduction(reduction), std::move(groups), eps, activation, out_dtype};
  const Types types =
      check_forward(input, value(weight), value(bias), value(mean), value(variance), options)
          .types();
  const Tensor output =
      allocate(input, input.sym_sizes(), out_dtype, input.suggest_memory_format());
  const Tensor stats = allocate(input, stats_shape(input, options), accumulator_type(out_dtype));
  if (has_work(input, {stats})) {
    Layouts layouts;
    ChannelForward args{
        describe(input, value(weight), value(bias), stats, options, types, layouts)};
    args.mean = layouts.array(value(mean));
    args.variance = layouts.array(value(variance));
    args.output = array_of(output);
    args.eps = eps;
    launch(&Kernels::channel_forward, args, input);
  }
  return {output, stats};
}

// Returns the gradients (input, weight, bias). Those not wanted by output_mask are absent.
std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> channel_norm_backward(
    const Tensor& grad_output, const Tensor& input, const Tensor& stats,
    const OptionalTensor& weight, const OptionalTensor& bias, std::string_view reduction,
    c10::SymInt groups, std::string_view activation, std::array<bool, 3> output_mask) {
  const Options options{parse_reduction(reduction), std::move(groups), 0, activation,
                        grad_output.scalar_type()};
  const Types types = check_norm(input, value(weight), value(bias), options)
                          .full_size("grad_output", grad_output, input.sym_sizes())
                          .statistics(stats, stats_shape(input, options))
                          .types();
  const at::MemoryFormat format = input.suggest_memory_format();
  const Tensor grad_input =
      output_mask[0] ? allocate(input, input.sym_sizes(), input.scalar_type(), format) : Tensor();
  const Tensor grad_weight = allocate_gradient(value(weight), output_mask[1]);
  const Tensor grad_bias = allocate_gradient(value(bias), output_mask[2]);
  if (has_work(input, {grad_weight, grad_bias})) {
    Layouts layouts;
    ChannelBackward args{
        describe(input, value(weight), value(bias), stats, options, types, layouts)};
    args.grad_output = layouts.array(grad_output, format);
    args.grad_input = array_of(grad_input);
    args.grad_weight = array_of(grad_weight);
    args.grad_bias = array_of(grad_bias);
    launch(&Kernels::channel_backward, args, input);
  }
  return {optional(grad_input), optional(grad_weight), optional(grad_bias)};
}

// `count` is the number of values behind each variance.
void update_running_stats(const Tensor& mean, const Tensor& variance, const Tensor& stats,
                          // NOLINTNEXTLINE(performance-unnecessary-value-param): torch's convention
                          double momentum, c10::SymInt count) {
  TORCH_CHECK(variance.defined() && stats.dim() == 3 && count > 1,
              "warpnorm: cannot update running statistics from stats of shape ", stats.sym_sizes(),
              " over ", count, " values");
  const Types types =
      OperandCheck("running_mean", mean)
          .parameter("running_mean", mean, stats.sym_size(1))
          .parameter("running_var", variance, stats.sym_size(1))
          .statistics(stats, {stats.sym_size(0), stats.sym_size(1), int64_t{kStatsFields}})
          .types();
  if (!has_work(stats)) return;
  at::assert_no_internal_overlap(mean);
  at::assert_no_internal_overlap(variance);
  Layouts layouts;
  const Tensor resolved = stats.resolve_neg();
  const auto n = static_cast<double>(count.expect_int());
  const RunningUpdate args{types,
                           stats.size(0),
                           stats.size(1),
                           layouts.array(resolved).data,
                           layouts.writable_array(mean),
                           layouts.writable_array(variance),
                           momentum,
                           n / (n - 1)};
  launch(&Kernels::running_update, args, stats);
  layouts.write_back();
}

Pair call_channel_norm(const Tensor& input, const OptionalTensor& weight,
                       const OptionalTensor& bias, const OptionalTensor& mean,
                       const OptionalTensor& variance, const Options& options) {
  return handle<channel_norm>("warpnorm::_channel_norm")
      .call(input, weight, bias, mean, variance, name_of(options.reduction), options.groups,
            options.eps, options.activation, options.out_dtype);
}

// ---- Plain definition ----

// The dimensions of [samples, groups, group size] that a statistic of the whole batch reduces.
constexpr std::array<int64_t, 2> kBatchDims{0, 2};

// The statistics come as [samples or 1, groups, 1]. `xhat` is the final output.
plain::Normalised plain_channel_norm(const Tensor& input, const Tensor& weight, const Tensor& bias,
                                     const Tensor& mean, const Tensor& variance,
                                     const Options& options) {
  const c10::SymInt samples = input.sym_size(0), channels = input.sym_size(1);
  const c10::SymInt positions = positions_of(input);
  const c10::SymInt group_size = channels == 0 ? 0 : channels / options.groups * positions;
  const Tensor x = plain::widen(input).reshape_symint({samples, options.groups, group_size});
  const auto per_channel = [](const Tensor& t) { return plain::widen(t).unsqueeze(-1); };

  plain::Normalised result;
  if (options.reduction == Reduction::Given) {
    result.xhat = (x - per_channel(mean)) / (per_channel(variance) + options.eps).sqrt();
  } else if (options.reduction == Reduction::Group) {
    result = plain::normalise(x, {2}, true, options.eps);
  } else if (options.reduction == Reduction::Batch) {
    result = plain::normalise(x, kBatchDims, true, options.eps);
  } else {
    result.xhat = plain::unit_length(x, kBatchDims);
  }
  const Tensor xhat = result.xhat.reshape_symint({samples, channels, positions});
  Tensor y = weight.defined() ? xhat * per_channel(weight) : xhat;
  if (bias.defined()) y = y + per_channel(bias);
  const Activation activation = parse_activation<FusedActivations>(options.activation);
  if (activation == Activation::Relu && options.reduction != Reduction::Given) {
    y = y * (xhat.detach() * 0 + 1);  // Without statistics the slope is NaN, not ReLU's 1.
  }
  y = plain::activate(y, activation);
  result.xhat = y.reshape_symint(input.sym_sizes()).to(options.out_dtype);
  return result;
}

void plain_update(const Tensor& running, const Tensor& statistic, double momentum) {
  const Tensor old = running.detach();
  old.copy_(plain::widen(old) * (1 - momentum) + statistic.detach().mean(kBatchDims) * momentum);
}

// ---- Autograd ----

struct ChannelNormFunction : torch::autograd::Function<ChannelNormFunction> {
  static Tensor forward(AutogradContext* context, const Tensor& input, const OptionalTensor& weight,
                        const OptionalTensor& bias, const OptionalTensor& mean,
                        const OptionalTensor& variance, const Options& options, Tensor* stats_out) {
    const at::AutoDispatchBelowADInplaceOrView below;
    const auto [output, stats] = call_channel_norm(input, weight, bias, mean, variance, options);
    context->save_for_backward({input, stats, value(weight), value(bias)});
    context->saved_data["options"] = std::tuple(static_cast<int64_t>(options.reduction),
                                                options.eps, std::string(options.activation));
    *stats_out = stats;
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const Tensor &input = saved[0], &stats = saved[1], &weight = saved[2], &bias = saved[3];
    const auto [reduction, eps, activation] =
        context->saved_data["options"].to<std::tuple<int64_t, double, std::string>>();
    const Tensor grad_output = densified(grads[0]);
    const Options options{static_cast<Reduction>(reduction), stats.sym_size(1), eps, activation,
                          grad_output.scalar_type()};
    const auto wanted = gradients_wanted<3>(*context, {true, weight.defined(), bias.defined()});

    variable_list result;
    if (at::GradMode::is_enabled() || transformed(grad_output)) {
      check_norm(input, weight, bias, options);
      // Given statistics are read from the saved copy: the running ones may have moved since.
      const Tensor mean = stats.select(2, kPivot), variance = stats.select(2, kVariance);
      result = differentiate(
          [&](const variable_list& in) {
            return plain_channel_norm(in[0], in[1], in[2], mean, variance, options).xhat;
          },
          {input, weight, bias}, wanted, grad_output);
    } else {
      const at::AutoDispatchBelowADInplaceOrView below;
      const auto [grad_input, grad_weight, grad_bias] =
          handle<channel_norm_backward>("warpnorm::_channel_norm_backward")
              .call(grad_output, input, stats, optional(weight), optional(bias),
                    name_of(options.reduction), options.groups, activation, wanted);
      result = {value(grad_input), value(grad_weight), value(grad_bias)};
    }
    result.resize(7);  // One for each argument of forward.
    return result;
  }
};

Pair channel_norm_autograd(const Tensor& input, const OptionalTensor& weight,
                           const OptionalTensor& bias, const OptionalTensor& mean,
                           const OptionalTensor& variance, std::string_view reduction,
                           c10::SymInt groups, double eps, std::string_view activation,
                           ScalarType out_dtype) {
  const Options options{parse_reduction(reduction), std::move(groups), eps, activation, out_dtype};
  refuse_transformed(input, value(weight), value(bias));
  if (!records_gradient(input, value(weight), value(bias))) {
    const at::AutoDispatchBelowADInplaceOrView below;
    return call_channel_norm(input, weight, bias, mean, variance, options);
  }
  Tensor stats;
  Tensor output = ChannelNormFunction::apply(input, weight, bias, mean, variance, options, &stats);
  return {std::move(output), std::move(stats)};
}

// ---- Public ops ----

// Running statistics are read if the reduction is Given, and else updated, last of all, so that a
// refused call leaves them alone.
Tensor normalise_channels(const Tensor& input, const OptionalTensor& weight,
                          const OptionalTensor& bias, const Options& options,
                          const OptionalTensor& running_mean = {},
                          const OptionalTensor& running_var = {}, double momentum = 0) {
  const Tensor &mean = value(running_mean), &variance = value(running_var);
  TORCH_CHECK_VALUE(mean.defined() == variance.defined() || options.reduction == Reduction::Given,
                    "warpnorm: give both running_mean and running_var, or neither");
  check_forward(input, value(weight), value(bias), mean, variance, options);
  parse_activation<FusedActivations>(options.activation);
  const bool given = options.reduction == Reduction::Given;
  const bool update = mean.defined() && !given && input.sym_numel() != 0;
  const c10::SymInt count =
      positions_of(input) * (options.reduction == Reduction::Group ? 1 : input.sym_size(0));

  if (needs_plain(input, value(weight), value(bias), mean, variance)) {
    const auto result =
        plain_channel_norm(input, value(weight), value(bias), mean, variance, options);
    if (update) {
      const auto n = static_cast<double>(count.guard_int(__FILE__, __LINE__));
      plain_update(mean, result.mean, momentum);
      plain_update(variance, result.variance * (n / (n - 1)), momentum);
    }
    return result.xhat;
  }
  const auto [output, stats] =
      given ? call_channel_norm(input, weight, bias, running_mean, running_var, options)
            : call_channel_norm(input, weight, bias, {}, {}, options);
  if (update) {
    handle<update_running_stats>("warpnorm::_update_running_stats")
        .call(mean, variance, stats, momentum, count);
  }
  return output;
}

void check_several_values(const c10::SymInt& count, const Tensor& input) {
  TORCH_CHECK_VALUE(count != 1,
                    "warpnorm: expected more than 1 value per channel when training, but got input "
                    "of shape ",
                    input.sym_sizes());
}

Tensor group_norm(const Tensor& input, c10::SymInt num_groups, const OptionalTensor& weight,
                  const OptionalTensor& bias, double eps, OptionalName activation) {
  const c10::SymInt channels = channels_of(input);
  TORCH_CHECK(num_groups > 0, "warpnorm: num_groups must be positive, but is ", num_groups);
  if (num_groups == channels) check_several_values(input.sym_numel() / channels, input);
  return normalise_channels(
      input, weight, bias,
      {Reduction::Group, std::move(num_groups), eps, activation.value_or(formula::Identity::name),
       autocast_dtype("aten::group_norm", input)});
}

Tensor batch_norm(const Tensor& input, const OptionalTensor& running_mean,
                  const OptionalTensor& running_var, const OptionalTensor& weight,
                  const OptionalTensor& bias, bool training, double momentum, double eps,
                  OptionalName activation) {
  const auto on = [&](const Tensor& other) {
    return batch_norm(other, running_mean, running_var, weight, bias, training, momentum, eps,
                      activation);
  };
  if (input.is_mkldnn()) return on(input.to_dense()).to_mkldnn();
  if (input.dim() == 1 && is_dense(input) && input.sym_numel() == 0) {
    // An empty batch that has lost its other dimensions, as torch allows.
    c10::SymInt channels = 0;
    for (const Tensor& each : {value(running_mean), value(weight), value(bias)}) {
      if (each.defined()) channels = each.sym_numel();
    }
    return on(input.view_symint({0, channels})).flatten();
  }
  const Options options{training ? Reduction::Batch : Reduction::Given, channels_of(input), eps,
                        activation.value_or(formula::Identity::name), input.scalar_type()};
  if (training) check_several_values(input.sym_size(0) * positions_of(input), input);
  TORCH_CHECK_VALUE(training ? eps > 0 : eps >= 0, "warpnorm: batch_norm's eps must be ",
                    training ? "positive in training" : "non-negative", ", but is ", eps);
  return normalise_channels(input, weight, bias, options, running_mean, running_var, momentum);
}

Tensor instance_norm(const Tensor& input, const OptionalTensor& running_mean,
                     const OptionalTensor& running_var, const OptionalTensor& weight,
                     const OptionalTensor& bias, bool use_input_stats, double momentum, double eps,
                     OptionalName activation) {
  check_dense("input", input);
  if (use_input_stats) check_several_values(positions_of(input), input);
  const Options options{use_input_stats ? Reduction::Group : Reduction::Given, channels_of(input),
                        eps, activation.value_or(formula::Identity::name), input.scalar_type()};
  return normalise_channels(input, weight, bias, options, running_mean, running_var, momentum);
}

// Seen as [outer, dim, inner], this is a batch norm with no mean.
Tensor weight_norm(const Tensor& v, const Tensor& g, std::optional<int64_t> dim) {
  check_dense("g", g);
  OperandCheck("v", v).parameter("g", g, g.sym_sizes());
  const bool whole = dim.value_or(-1) == -1;
  const int64_t kept = whole ? -1 : c10::maybe_wrap_dim(dim.value_or(0), v.dim(), false);
  const c10::SymInt channels = whole ? 1 : v.sym_size(kept);
  TORCH_CHECK(g.sym_numel() == channels &&
                  (whole || g.dim() <= 1 || (g.dim() == v.dim() && g.sym_size(kept) == channels)),
              "warpnorm: expected g with one value for each of the ", channels,
              " norms of v of shape ", v.sym_sizes(), " along dim ", kept, ", but got shape ",
              g.sym_sizes());
  if (memory_format(v) != at::MemoryFormat::Contiguous && !transforms_active()) {
    const int64_t moved = kept == 1 ? v.dim() - 1 : kept > 1 ? kept - 1 : kept;
    return weight_norm(v.movedim(1, -1), g.flatten(), moved).movedim(-1, 1);
  }
  c10::SymDimVector shape = {1, channels, 1};
  for (int64_t d = 0; d < v.dim(); ++d) {
    if (d != kept) shape[d < kept ? 0 : 2] *= v.sym_size(d);
  }
  return normalise_channels(
             v.reshape_symint(shape), g.reshape_symint(channels), {},
             {Reduction::Length, channels, 0, formula::Identity::name, v.scalar_type()})
      .view_symint(v.sym_sizes());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpnorm, library) {
  define_public(library,
                "group_norm(Tensor input, SymInt num_groups, Tensor? weight=None, "
                "Tensor? bias=None, float eps=1e-05, *, str? activation=None) -> Tensor",
                TORCH_FN(group_norm));
  define_public(library,
                "batch_norm(Tensor input, Tensor(a!)? running_mean, Tensor(b!)? running_var, "
                "Tensor? weight=None, Tensor? bias=None, bool training=False, float momentum=0.1, "
                "float eps=1e-05, *, str? activation=None) -> Tensor",
                TORCH_FN(batch_norm));
  define_public(library,
                "instance_norm(Tensor input, Tensor(a!)? running_mean=None, "
                "Tensor(b!)? running_var=None, Tensor? weight=None, Tensor? bias=None, "
                "bool use_input_stats=True, float momentum=0.1, float eps=1e-05, *, "
                "str? activation=None) -> Tensor",
                TORCH_FN(instance_norm));
  define_public(library, "weight_norm(Tensor v, Tensor g, int? dim=0) -> Tensor",
                TORCH_FN(weight_norm));
  define_private(library,
                 "_channel_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? mean, "
                 "Tensor? variance, str reduction, SymInt groups, float eps, str activation, "
                 "ScalarType out_dtype) -> (Tensor, Tensor)",
                 TORCH_FN(channel_norm), torch::CppFunction(TORCH_FN(channel_norm_autograd)));
  define_private(library,
                 "_channel_norm_backward(Tensor grad_output, Tensor input, Tensor stats, "
                 "Tensor? weight, Tensor? bias, str reduction, SymInt groups, str activation, "
                 "bool[3] output_mask) -> (Tensor?, Tensor?, Tensor?)",
                 TORCH_FN(channel_norm_backward), not_differentiable());
  define_private(library,
                 "_update_running_stats(Tensor(a!) running_mean, Tensor(b!) running_var, "
                 "Tensor stats, float momentum, SymInt count) -> ()",
                 TORCH_FN(update_running_stats), torch::CppFunction::makeFallthrough());
  pass_lazy_views(library, "_update_running_stats");
}

}  // namespace warpnorm::ops

namespace warpnorm {

using ops::handle, ops::OptionalName, ops::OptionalTensor, ops::Tensor;

Tensor group_norm(const Tensor& input, int64_t num_groups, const OptionalTensor& weight,
                  const OptionalTensor& bias, double eps, OptionalName activation) {
  return handle<ops::group_norm>("warpnorm::group_norm")
      .call(input, num_groups, weight, bias, eps, activation);
}

Tensor batch_norm(const Tensor& input, const OptionalTensor& running_mean,
                  const OptionalTensor& running_var, const OptionalTensor& weight,
                  const OptionalTensor& bias, bool training, double momentum, double eps,
                  OptionalName activation) {
  return handle<ops::batch_norm>("warpnorm::batch_norm")
      .call(input, running_mean, running_var, weight, bias, training, momentum, eps, activation);
}

Tensor instance_norm(const Tensor& input, const OptionalTensor& running_mean,
                     const OptionalTensor& running_var, const OptionalTensor& weight,
                     const OptionalTensor& bias, bool use_input_stats, double momentum, double eps,
                     OptionalName activation) {
  return handle<ops::instance_norm>("warpnorm::instance_norm")
      .call(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps,
            activation);
}

Tensor weight_norm(const Tensor& v, const Tensor& g, std::optional<int64_t> dim) {
  return handle<ops::weight_norm>("warpnorm::weight_norm").call(v, g, dim);
}

}  // namespace warpnorm
