// The private ops, which compilers and DTensor see: each is a Call, spelt as a schema.
//
// `_fused` and `_fused_backward` can spell any. The other three pairs serve the calls that version
// 0.1 had, because stored programs name them.
#include "ops/dispatch.h"
#include "ops/fused.h"

namespace warpnorm::ops {
namespace {

using Forward = Results(const Call&, bool);
using Triple = std::tuple<Tensor, OptionalTensor, OptionalTensor>;
template <size_t N>
using Optionals = decltype(std::tuple_cat(std::array<OptionalTensor, N>()));
using Name = std::string_view;
using Maybe = const OptionalTensor&;

Triple as_triple(Results results) {
  return {std::move(results.output), optional(std::move(results.summed)),
          optional(std::move(results.stats))};
}

Results from_triple(Triple triple) {
  auto& [output, summed, stats] = triple;
  return {std::move(output), std::move(summed).value_or(Tensor()),
          std::move(stats).value_or(Tensor())};
}

int parse_step(Name name) {
  const int place = place_of(name);
  TORCH_CHECK(place < std::ssize(kDeclarations), "warpnorm: unknown step '", name, "'");
  return place;
}

Form parse_form(Name name) {
  const auto* found = std::ranges::find(kFormNames, name);
  TORCH_CHECK(found != kFormNames.end(), "warpnorm: unknown form '", name, "'");
  return static_cast<Form>(found - kFormNames.begin());
}

// ---- Any step ----

Call any_call(Name step, std::array<Tensor, kReads> operands, Name form, c10::SymInt size,
              Name activation, double eps, at::ArrayRef<double> options, ScalarType dtype) {
  TORCH_CHECK(options.size() == kOptions, "warpnorm: expected ", kOptions, " options");
  TORCH_CHECK(size > 0 || (size == 0 && operands[kInput].sym_numel() == 0),
              "warpnorm: size must be positive, but is ", size);
  const Activation kind = activation == formula::Identity::name
                              ? Activation::Identity
                              : parse_activation<PointwiseActivations>(activation);
  Call call{parse_step(step), std::move(operands), parse_form(form), std::move(size), kind, eps};
  std::ranges::copy(options, call.options.begin());
  call.dtype = dtype;
  return call;
}

template <Forward Run>
Triple fused(Name step, const Tensor& input, Maybe a, Maybe b, Maybe c, Maybe d, Maybe e, Name form,
             c10::SymInt size, Name activation, double eps, at::ArrayRef<double> options,
             ScalarType dtype, bool keep_stats) {
  return as_triple(Run(any_call(step, {input, value(a), value(b), value(c), value(d), value(e)},
                                form, std::move(size), activation, eps, options, dtype),
                       keep_stats));
}

Optionals<5> fused_backward(Name step, const Tensor& input, Maybe a, Maybe b, Maybe c, Maybe d,
                            const Tensor& grad_output, Maybe grad_summed, Maybe stats, Name form,
                            c10::SymInt size, Name activation, double eps,
                            at::ArrayRef<double> options, ScalarType dtype, Wanted wanted) {
  const Call call = any_call(
      step, {input, value(a), value(b), value(c), value(d), {}, grad_output, value(grad_summed)},
      form, std::move(size), activation, eps, options, dtype);
  return std::apply([](auto... each) { return Optionals<5>(optional(std::move(each))...); },
                    backward(call, value(stats), wanted));
}

// ---- Version 0.1's ----

template <Forward Run>
Triple row_norm(const Tensor& input, Maybe residual, Maybe weight, Maybe bias, int64_t dims,
                bool centered, double eps, double weight_offset, bool round_before_scale,
                ScalarType out_dtype, bool keep_stats) {
  return as_triple(Run({kStep<RowNorm>,
                        {input, value(weight), value(bias), value(residual)},
                        centering(centered),
                        dims,
                        Activation::Identity,
                        eps,
                        affine_options(value(weight), weight_offset, round_before_scale),
                        out_dtype},
                       keep_stats));
}

// The gradients (input, input again in cast_dtype, weight, bias).
Optionals<4> row_norm_backward(const Tensor& grad_output, Maybe grad_summed, const Tensor& input,
                               const Tensor& stats, Maybe weight, Maybe bias, int64_t dims,
                               bool centered, double weight_offset,
                               std::optional<ScalarType> cast_dtype, std::array<bool, 3> mask) {
  TORCH_CHECK(cast_dtype != input.scalar_type(), "warpnorm: cast_dtype must differ from input's ",
              input.scalar_type());
  auto [first, grad_weight, grad_bias, second, unused] =
      backward({kStep<RowNorm>,
                {input, value(weight), value(bias), {}, {}, {}, grad_output, value(grad_summed)},
                centering(centered),
                dims,
                Activation::Identity,
                0,
                affine_options(value(weight), weight_offset, false),
                cast_dtype.value_or(input.scalar_type())},
               stats, {mask[0], mask[1], mask[2], mask[0]});
  if (cast_dtype) std::swap(first, second);
  return {optional(first), optional(second), optional(grad_weight), optional(grad_bias)};
}

template <Forward Run>
Pair channel_norm(const Tensor& input, Maybe weight, Maybe bias, Maybe mean, Maybe variance,
                  Name reduction, c10::SymInt groups, double eps, Name activation,
                  ScalarType out_dtype) {
  Results results = Run({kStep<ChannelNorm>,
                         {input, value(weight), value(bias), {}, value(mean), value(variance)},
                         parse_form(reduction),
                         std::move(groups),
                         parse_activation<FusedActivations>(activation),
                         eps,
                         {},
                         out_dtype},
                        true);
  return {std::move(results.output), std::move(results.stats)};
}

Optionals<3> channel_norm_backward(const Tensor& grad_output, const Tensor& input,
                                   const Tensor& stats, Maybe weight, Maybe bias, Name reduction,
                                   c10::SymInt groups, Name activation, std::array<bool, 3> mask) {
  const Gradients found = backward({kStep<ChannelNorm>,
                                    {input, value(weight), value(bias), {}, {}, {}, grad_output},
                                    parse_form(reduction),
                                    std::move(groups),
                                    parse_activation<FusedActivations>(activation),
                                    0,
                                    {},
                                    input.scalar_type()},
                                   stats, {mask[0], mask[1], mask[2]});
  return {optional(found[0]), optional(found[1]), optional(found[2])};
}

Call released_activation(const Tensor& input, const Tensor& up, const Tensor& bias, Name kind,
                         bool packed) {
  TORCH_CHECK(packed + up.defined() + bias.defined() <= 1,
              "warpnorm: an activation takes only one of a bias, an up tensor and packed halves");
  const bool gated = packed || up.defined();
  return pointwise_call(gated ? kStep<GatedActivation> : kStep<BiasedActivation>, input,
                        gated ? up : bias, packed ? Form::Halves : Form::Apart, kind);
}

template <Forward Run>
Tensor activation_forward(const Tensor& input, Maybe up, Maybe bias, Name kind, bool packed) {
  return Run(released_activation(input, value(up), value(bias), kind, packed), false).output;
}

// The gradients (input, up, bias).
Triple activation_backward(const Tensor& grad_output, const Tensor& input, Maybe up, Maybe bias,
                           Name kind, bool packed, bool bias_gradient) {
  Call call = released_activation(input, value(up), value(bias), kind, packed);
  call.operands[kGradOutput] = grad_output;
  call.dtype = input.scalar_type();
  const Gradients found = backward(call, {}, {true, bias_gradient});
  const bool gated = call.step == kStep<GatedActivation>;
  return {found[kInput], optional(gated ? found[kPartner] : Tensor()),
          optional(gated ? Tensor() : found[kPartner])};
}

bool is_released_row_norm(const Call& call) {
  return call.step == kStep<RowNorm> && call.form != Form::Floored;
}

bool is_released_activation(const Call& call) {
  return call.step == kStep<BiasedActivation> || call.step == kStep<GatedActivation>;
}

bool is_released_channel_norm(const Call& call) {
  return call.step == kStep<ChannelNorm> && !call.operands[Shortcut::slot].defined();
}

// For DTensor's rules: the step's family, and each operand's name and extent, or "" if it has none.
std::tuple<std::string, std::vector<std::string>, std::vector<std::string>> declaration(Name step) {
  constexpr std::array kFamilies = {"rows", "channels_first", "channels", "pointwise"};
  constexpr std::array kExtents = {"element", "sample", "column", "key"};
  const Declaration& declared = kDeclarations[parse_step(step)];
  std::vector<std::string> names, extents;
  for (const auto& slot : declared.operands) {
    names.emplace_back(slot.name ? slot.name : "");
    extents.emplace_back(slot.name ? kExtents.at(static_cast<size_t>(slot.extent)) : "");
  }
  return {kFamilies.at(static_cast<size_t>(declared.family)), names, extents};
}

}  // namespace

Results dispatch_forward(const Call& call, bool keep_stats) {
  const auto maybe = [&](int slot) { return optional(call.operands[slot]); };
  if (is_released_row_norm(call)) {
    return from_triple(handle<row_norm<forward>>("warpnorm::_row_norm")
                           .call(call.input(), maybe(Residual::slot), maybe(Weight::slot),
                                 maybe(Bias::slot), call.size.expect_int(), call.centered(),
                                 call.eps, call.options[kWeightOffset],
                                 call.options[kRoundBeforeScale] != 0, call.dtype, keep_stats));
  }
  if (is_released_activation(call)) {
    const bool gated = call.step == kStep<GatedActivation>;
    return {handle<activation_forward<forward>>("warpnorm::_activation")
                .call(call.input(), gated ? maybe(kPartner) : std::nullopt,
                      gated ? std::nullopt : maybe(kPartner), name_of(call.activation),
                      call.form == Form::Halves)};
  }
  if (is_released_channel_norm(call)) {
    auto [output, stats] =
        handle<channel_norm<forward>>("warpnorm::_channel_norm")
            .call(call.input(), maybe(Weight::slot), maybe(Bias::slot), maybe(GivenMean::slot),
                  maybe(GivenVariance::slot), name_of(call.form), call.size, call.eps,
                  name_of(call.activation), call.dtype);
    return {std::move(output), {}, std::move(stats)};
  }
  return from_triple(handle<fused<forward>>("warpnorm::_fused")
                         .call(call.declaration().name, call.input(), maybe(1), maybe(2), maybe(3),
                               maybe(4), maybe(5), name_of(call.form), call.size,
                               name_of(call.activation), call.eps, call.options, call.dtype,
                               keep_stats));
}

Gradients dispatch_backward(const Call& call, const Tensor& stats, Wanted wanted) {
  const auto maybe = [&](int slot) { return optional(call.operands[slot]); };
  const auto gathered = [](const auto&... each) { return Gradients{value(each)...}; };
  const Tensor& grad_output = call.operands[kGradOutput];
  if (is_released_row_norm(call)) {
    const bool cast = call.dtype != call.input().scalar_type();
    const auto [same, other, weight, bias] =
        handle<row_norm_backward>("warpnorm::_row_norm_backward")
            .call(grad_output, maybe(kGradSummed), call.input(), stats, maybe(Weight::slot),
                  maybe(Bias::slot), call.size.expect_int(), call.centered(),
                  call.options[kWeightOffset], cast ? std::optional(call.dtype) : std::nullopt,
                  {wanted[kInput] || wanted[Residual::slot], wanted[1], wanted[2]});
    return gathered(cast ? other : same, weight, bias, same);
  }
  if (is_released_activation(call)) {
    const bool gated = call.step == kStep<GatedActivation>;
    const auto [input, up, bias] =
        handle<activation_backward>("warpnorm::_activation_backward")
            .call(grad_output, call.input(), gated ? maybe(kPartner) : std::nullopt,
                  gated ? std::nullopt : maybe(kPartner), name_of(call.activation),
                  call.form == Form::Halves, !gated && wanted[kPartner]);
    return {input, value(gated ? up : bias)};
  }
  if (is_released_channel_norm(call)) {
    return std::apply(gathered,
                      handle<channel_norm_backward>("warpnorm::_channel_norm_backward")
                          .call(grad_output, call.input(), stats, maybe(Weight::slot),
                                maybe(Bias::slot), name_of(call.form), call.size,
                                name_of(call.activation), {wanted[0], wanted[1], wanted[2]}));
  }
  return std::apply(
      gathered,
      handle<fused_backward>("warpnorm::_fused_backward")
          .call(call.declaration().name, call.input(), maybe(1), maybe(2), maybe(3), maybe(4),
                grad_output, maybe(kGradSummed), optional(stats), name_of(call.form), call.size,
                name_of(call.activation), call.eps, call.options, call.dtype, wanted));
}

TORCH_LIBRARY_FRAGMENT(warpnorm, library) {
  define_private<fused<forward>, fused<record_forward>>(
      library,
      "_fused(str step, Tensor input, Tensor? a, Tensor? b, Tensor? c, Tensor? d, Tensor? e, "
      "str form, SymInt size, str activation, float eps, float[] options, ScalarType dtype, "
      "bool keep_stats) -> (Tensor, Tensor?, Tensor?)");
  define_private<fused_backward>(
      library,
      "_fused_backward(str step, Tensor input, Tensor? a, Tensor? b, Tensor? c, Tensor? d, "
      "Tensor grad_output, Tensor? grad_summed, Tensor? stats, str form, SymInt size, "
      "str activation, float eps, float[] options, ScalarType dtype, bool[5] wanted) "
      "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)");
  define_private<row_norm<forward>, row_norm<record_forward>>(
      library,
      "_row_norm(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, int dims, "
      "bool centered, float eps, float weight_offset, bool round_before_scale, "
      "ScalarType out_dtype, bool keep_stats) -> (Tensor, Tensor?, Tensor?)");
  define_private<row_norm_backward>(
      library,
      "_row_norm_backward(Tensor grad_output, Tensor? grad_summed, Tensor input, Tensor stats, "
      "Tensor? weight, Tensor? bias, int dims, bool centered, float weight_offset, "
      "ScalarType? cast_dtype, bool[3] output_mask) -> (Tensor?, Tensor?, Tensor?, Tensor?)");
  define_private<channel_norm<forward>, channel_norm<record_forward>>(
      library,
      "_channel_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? mean, Tensor? variance, "
      "str reduction, SymInt groups, float eps, str activation, ScalarType out_dtype) "
      "-> (Tensor, Tensor)");
  define_private<channel_norm_backward>(
      library,
      "_channel_norm_backward(Tensor grad_output, Tensor input, Tensor stats, Tensor? weight, "
      "Tensor? bias, str reduction, SymInt groups, str activation, bool[3] output_mask) "
      "-> (Tensor?, Tensor?, Tensor?)");
  define_private<activation_forward<forward>, activation_forward<record_forward>>(
      library,
      "_activation(Tensor input, Tensor? up, Tensor? bias, str kind, bool packed) -> Tensor");
  define_private<activation_backward>(
      library,
      "_activation_backward(Tensor grad_output, Tensor input, Tensor? up, Tensor? bias, str kind, "
      "bool packed, bool bias_gradient) -> (Tensor, Tensor?, Tensor?)");
  library.def("_declaration(str step) -> (str, str[], str[])", declaration);
}

}  // namespace warpnorm::ops
