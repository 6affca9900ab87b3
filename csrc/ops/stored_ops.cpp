// All that stored data needs of C++, besides the names and places in private_ops.cpp.
//
// Programs that were exported and decomposed in formats 1 and 2 name these ops. Nothing else calls
// them. Each is a composite of one call of `_fused` or `_fused_gradients`.
#include "ops/dispatch.h"
#include "ops/fused.h"

namespace warpnorm::ops::stored {
namespace {

using Maybe = const OptionalTensor&;
using Mask = std::array<bool, 3>;

Triple row_norm(const Tensor& input, Maybe residual, Maybe weight, Maybe bias, int64_t dims,
                bool centered, double eps, double weight_offset, bool round_before_scale,
                ScalarType out_dtype, bool keep_stats) {
  const Call call{.step = kStep<RowNorm>,
                  .operands = {input, value(weight), value(bias), value(residual)},
                  .form = centering(centered),
                  .size = dims,
                  .eps = eps,
                  .options = affine_options(value(weight), weight_offset, round_before_scale),
                  .dtype = out_dtype};
  return as_triple(dispatch_forward(call, keep_stats));
}

// The gradients (input, input again in cast_dtype, weight, bias).
std::tuple<OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor> row_norm_backward(
    const Tensor& grad_output, Maybe grad_summed, const Tensor& input, const Tensor& stats,
    Maybe weight, Maybe bias, int64_t dims, bool centered, double weight_offset,
    OptionalType cast_dtype, Mask mask) {
  Call call{.step = kStep<RowNorm>,
            .operands = {input, value(weight), value(bias)},
            .form = centering(centered),
            .size = dims,
            .options = affine_options(value(weight), weight_offset, false),
            .dtype = cast_dtype.value_or(input.scalar_type())};
  call.operands[kGradOutput] = grad_output;
  call.operands[kGradSummed] = value(grad_summed);
  Gradients found = dispatch_backward(call, stats, {mask[0], mask[1], mask[2], mask[0]});
  if (call.dtype != input.scalar_type()) std::swap(found[kInput], found[Residual::slot]);
  return {optional(found[kInput]), optional(found[Residual::slot]), optional(found[Weight::slot]),
          optional(found[Bias::slot])};
}

Pair channel_norm(const Tensor& input, Maybe weight, Maybe bias, Maybe mean, Maybe variance,
                  Name reduction, c10::SymInt groups, double eps, Name activation,
                  ScalarType out_dtype) {
  const Call call{.step = kStep<ChannelNorm>,
                  .operands = {input, value(weight), value(bias), {}, value(mean), value(variance)},
                  .form = parse_form(reduction),
                  .size = std::move(groups),
                  .activation = parse_activation<FusedActivations>(activation),
                  .eps = eps,
                  .dtype = out_dtype};
  const Results results = dispatch_forward(call, true);
  return {results.output, results.stats};
}

std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> channel_norm_backward(
    const Tensor& grad_output, const Tensor& input, const Tensor& stats, Maybe weight, Maybe bias,
    Name reduction, c10::SymInt groups, Name activation, Mask mask) {
  Call call{.step = kStep<ChannelNorm>,
            .operands = {input, value(weight), value(bias)},
            .form = parse_form(reduction),
            .size = std::move(groups),
            .activation = parse_activation<FusedActivations>(activation),
            .dtype = input.scalar_type()};
  call.operands[kGradOutput] = grad_output;
  const Gradients found = dispatch_backward(call, stats, {mask[0], mask[1], mask[2]});
  return {optional(found[kInput]), optional(found[Weight::slot]), optional(found[Bias::slot])};
}

Call activation_call(const Tensor& input, const Tensor& up, const Tensor& bias, Name kind,
                     bool packed) {
  TORCH_CHECK(packed + up.defined() + bias.defined() <= 1,
              "warpnorm: an activation takes only one of a bias, an up tensor and packed halves");
  const bool gated = packed || up.defined();
  return pointwise_call(gated ? kStep<GatedActivation> : kStep<BiasedActivation>, input,
                        gated ? up : bias, packed ? Form::Halves : Form::Apart, kind);
}

Tensor activation(const Tensor& input, Maybe up, Maybe bias, Name kind, bool packed) {
  return dispatch_forward(activation_call(input, value(up), value(bias), kind, packed), false)
      .output;
}

// The gradients (input, up, bias).
Triple activation_backward(const Tensor& grad_output, const Tensor& input, Maybe up, Maybe bias,
                           Name kind, bool packed, bool bias_gradient) {
  Call call = activation_call(input, value(up), value(bias), kind, packed);
  call.operands[kGradOutput] = grad_output;
  call.dtype = input.scalar_type();
  const Gradients found = dispatch_backward(call, {}, {true, bias_gradient});
  const bool gated = call.step == kStep<GatedActivation>;
  return {found[kInput], optional(gated ? found[kPartner] : Tensor()),
          optional(gated ? Tensor() : found[kPartner])};
}

std::tuple<OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor>
fused_backward(Name step, const Tensor& input, Maybe a, Maybe b, Maybe c, Maybe d,
               const Tensor& grad_output, Maybe grad_summed, Maybe stats, Name form,
               c10::SymInt size, Name activation, double eps, at::ArrayRef<double> options,
               ScalarType dtype, std::array<bool, 5> mask) {
  Call call = parse_call(step, {input, value(a), value(b), value(c), value(d)}, form,
                         std::move(size), activation, eps, options, dtype);
  call.operands[kGradOutput] = grad_output;
  call.operands[kGradSummed] = value(grad_summed);
  const Gradients found =
      dispatch_backward(call, value(stats), {mask[0], mask[1], mask[2], mask[3], mask[4]});
  return {optional(found[0]), optional(found[1]), optional(found[2]), optional(found[3]),
          optional(found[4])};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpnorm, library) {
  const auto define = [&](const char* schema, auto* function) {
    library.def(schema, {at::Tag::pt2_compliant_tag});
    library.impl(name_in(schema).c_str(), c10::DispatchKey::CompositeImplicitAutograd, function);
  };
  define(
      "_row_norm(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, int dims, "
      "bool centered, float eps, float weight_offset, bool round_before_scale, "
      "ScalarType out_dtype, bool keep_stats) -> (Tensor, Tensor?, Tensor?)",
      row_norm);
  define(
      "_row_norm_backward(Tensor grad_output, Tensor? grad_summed, Tensor input, Tensor stats, "
      "Tensor? weight, Tensor? bias, int dims, bool centered, float weight_offset, "
      "ScalarType? cast_dtype, bool[3] output_mask) -> (Tensor?, Tensor?, Tensor?, Tensor?)",
      row_norm_backward);
  define(
      "_channel_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? mean, Tensor? variance, "
      "str reduction, SymInt groups, float eps, str activation, ScalarType out_dtype) "
      "-> (Tensor, Tensor)",
      channel_norm);
  define(
      "_channel_norm_backward(Tensor grad_output, Tensor input, Tensor stats, Tensor? weight, "
      "Tensor? bias, str reduction, SymInt groups, str activation, bool[3] output_mask) "
      "-> (Tensor?, Tensor?, Tensor?)",
      channel_norm_backward);
  define("_activation(Tensor input, Tensor? up, Tensor? bias, str kind, bool packed) -> Tensor",
         activation);
  define(
      "_activation_backward(Tensor grad_output, Tensor input, Tensor? up, Tensor? bias, str kind, "
      "bool packed, bool bias_gradient) -> (Tensor, Tensor?, Tensor?)",
      activation_backward);
  define(
      "_fused_backward(str step, Tensor input, Tensor? a, Tensor? b, Tensor? c, Tensor? d, "
      "Tensor grad_output, Tensor? grad_summed, Tensor? stats, str form, SymInt size, "
      "str activation, float eps, float[] options, ScalarType dtype, bool[5] wanted) "
      "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
      fused_backward);
}

}  // namespace warpnorm::ops::stored
