// LayerNorm and RMSNorm, with and without a residual.
#include <ATen/TensorOperators.h>
#include <warpnorm/warpnorm.h>

#include <numeric>

#include "ops/dispatch.h"
#include "ops/nested.h"
#include "ops/plain.h"

namespace warpnorm::ops {
namespace {

using Triple = std::tuple<Tensor, OptionalTensor, OptionalTensor>;

struct Options {
  int64_t dims;  // How many of the last dimensions make a row.
  bool centered;
  double eps, weight_offset;
  bool round_before_scale;
  ScalarType out_dtype;
};

// ---- Checks ----

OperandCheck check_norm(const Tensor& input, const Tensor& weight, const Tensor& bias, int64_t dims,
                        bool centered) {
  OperandCheck check("input", input);
  TORCH_CHECK(dims >= 1 && dims <= input.dim(), "warpnorm: cannot normalise over ", dims,
              " dimensions of input of shape ", input.sym_sizes());
  TORCH_CHECK(centered || !bias.defined(), "warpnorm: RMSNorm takes no bias");
  const auto row_shape = input.sym_sizes().slice(input.dim() - dims);
  return check.parameter("weight", weight, row_shape).parameter("bias", bias, row_shape);
}

OperandCheck check_forward(const Tensor& input, const Tensor& residual, const Tensor& weight,
                           const Tensor& bias, const Options& options) {
  return check_norm(input, weight, bias, options.dims, options.centered)
      .full_size("residual", residual, input.sym_sizes())
      .result("out_dtype", options.out_dtype);
}

c10::SymDimVector stats_shape(const Tensor& input, int64_t dims, bool centered) {
  c10::SymDimVector shape(input.sym_sizes().begin(), input.sym_sizes().end() - dims);
  shape.emplace_back(row_stats_size(centered));
  return shape;
}

// ---- Fused kernels ----

RowNorm describe(const Tensor& input, int64_t dims, bool centered, Types types, Array weight,
                 double weight_offset, Array stats) {
  const int64_t width = c10::multiply_integers(input.sizes().slice(input.dim() - dims));
  return {types, input.numel() / width, width, centered, weight, weight_offset, stats.data};
}

// Returns (output, summed, stats). The last two are absent without a residual and keep_stats.
Triple row_norm(const Tensor& input, const OptionalTensor& residual, const OptionalTensor& weight,
                const OptionalTensor& bias, int64_t dims, bool centered, double eps,
                double weight_offset, bool round_before_scale, ScalarType out_dtype,
                bool keep_stats) {
  const Types types =
      check_forward(input, value(residual), value(weight), value(bias),
                    {dims, centered, eps, weight_offset, round_before_scale, out_dtype})
          .types();
  Tensor output = allocate(input, input.sym_sizes(), out_dtype), summed, stats;
  if (value(residual).defined()) {
    summed = allocate(input, input.sym_sizes(), value(residual).scalar_type());
  }
  if (keep_stats) {
    stats = allocate(input, stats_shape(input, dims, centered), accumulator_type(out_dtype));
  }
  if (has_work(input, {stats})) {
    Layouts layouts;
    RowForward args{describe(input, dims, centered, types, layouts.array(value(weight)),
                             weight_offset, array_of(stats))};
    args.input = layouts.rows(input, dims);
    args.residual = layouts.rows(value(residual), dims);
    args.bias = layouts.array(value(bias));
    args.output = array_of(output);
    args.summed = array_of(summed);
    args.eps = eps;
    args.round_before_scale = round_before_scale && !centered && size_of(types.narrowest) == 2;
    launch(&Kernels::row_forward, args, input);
  }
  return {std::move(output), optional(std::move(summed)), optional(std::move(stats))};
}

// Returns the gradients (input, input again in cast_dtype, weight, bias). `input` is what was
// normalised. Those not wanted by output_mask, which is for (input, weight, bias), are absent.
std::tuple<OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor> row_norm_backward(
    const Tensor& grad_output, const OptionalTensor& grad_summed, const Tensor& input,
    const Tensor& stats, const OptionalTensor& weight, const OptionalTensor& bias, int64_t dims,
    bool centered, double weight_offset, std::optional<ScalarType> cast_dtype,
    std::array<bool, 3> output_mask) {
  const Types types = check_norm(input, value(weight), value(bias), dims, centered)
                          .full_size("grad_output", grad_output, input.sym_sizes())
                          .full_size("grad_summed", value(grad_summed), input.sym_sizes())
                          .result("cast_dtype", cast_dtype)
                          .statistics(stats, stats_shape(input, dims, centered))
                          .types();
  TORCH_CHECK(grad_output.defined(), "warpnorm: grad_output must be a tensor");
  TORCH_CHECK(cast_dtype != input.scalar_type(), "warpnorm: cast_dtype must differ from input's ",
              input.scalar_type());
  const Tensor grad_input = allocate_gradient(input, output_mask[0]);
  const Tensor grad_cast =
      output_mask[0] && cast_dtype ? allocate(input, input.sym_sizes(), *cast_dtype) : Tensor();
  const Tensor grad_weight = allocate_gradient(value(weight), output_mask[1]);
  const Tensor grad_bias = allocate_gradient(value(bias), output_mask[2]);
  if (has_work(input, {grad_weight, grad_bias})) {
    Layouts layouts;
    RowBackward args{describe(input, dims, centered, types, layouts.array(value(weight)),
                              weight_offset, layouts.array(stats))};
    args.input = layouts.rows(input, dims);
    args.grad_output = layouts.rows(grad_output, dims);
    args.grad_summed = layouts.rows(value(grad_summed), dims);
    args.grad_input = array_of(grad_input);
    args.grad_cast = array_of(grad_cast);
    args.grad_weight = array_of(grad_weight);
    args.grad_bias = array_of(grad_bias);
    launch(&Kernels::row_backward, args, input);
  }
  return {optional(grad_input), optional(grad_cast), optional(grad_weight), optional(grad_bias)};
}

Triple call_row_norm(const Tensor& input, const OptionalTensor& residual,
                     const OptionalTensor& weight, const OptionalTensor& bias,
                     const Options& options, bool keep_stats) {
  return handle<row_norm>("warpnorm::_row_norm")
      .call(input, residual, weight, bias, options.dims, options.centered, options.eps,
            options.weight_offset, options.round_before_scale, options.out_dtype, keep_stats);
}

// ---- Plain definition ----

at::DimVector last_dims(int64_t count) {
  at::DimVector dims(count);
  std::iota(dims.begin(), dims.end(), -count);
  return dims;
}

Pair plain_row_norm(const Tensor& input, const Tensor& residual, const Tensor& weight,
                    const Tensor& bias, const Options& options) {
  const ScalarType narrowest = check_forward(input, residual, weight, bias, options).narrowest();
  const Tensor summed =
      residual.defined() ? (input + residual).to(residual.scalar_type()) : Tensor();
  const Tensor x = plain::widen(residual.defined() ? summed : input);
  Tensor y = plain::normalise(x, last_dims(options.dims), options.centered, options.eps).xhat;
  if (options.round_before_scale) y = y + (y.detach().to(narrowest) - y.detach());
  if (weight.defined()) y = y * (plain::widen(weight) + options.weight_offset);
  if (bias.defined()) y = y + bias;
  return {y.to(options.out_dtype), summed};
}

// ---- Autograd ----

struct RowNormFunction : torch::autograd::Function<RowNormFunction> {
  static variable_list forward(AutogradContext* context, const Tensor& input,
                               const OptionalTensor& residual, const OptionalTensor& weight,
                               const OptionalTensor& bias, const Options& options,
                               Tensor* stats_out) {
    const at::AutoDispatchBelowADInplaceOrView below;
    auto [output, summed, stats] = call_row_norm(input, residual, weight, bias, options, true);
    context->save_for_backward({summed.value_or(input), value(stats), value(weight), value(bias)});
    context->saved_data["options"] = std::tuple(options.dims, options.centered, options.eps,
                                                options.weight_offset, input.scalar_type());
    context->set_materialize_grads(false);
    *stats_out = value(stats);
    return summed ? variable_list{output, *summed} : variable_list{output};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const Tensor &x = saved[0], &stats = saved[1], &weight = saved[2], &bias = saved[3];
    const auto [dims, centered, eps, weight_offset, input_dtype] =
        context->saved_data["options"].to<std::tuple<int64_t, bool, double, double, ScalarType>>();
    const bool has_residual = grads.size() == 2;
    const Tensor grad_output = densified(grads[0]);
    const Tensor grad_summed = has_residual ? densified(grads[1]) : Tensor();
    const auto wanted =
        gradients_wanted<4>(*context, {true, has_residual, weight.defined(), bias.defined()});
    const std::array mask = {wanted[0] || wanted[1], wanted[2], wanted[3]};

    OptionalTensor grad_x, grad_cast, grad_weight, grad_bias;
    if (!grad_output.defined()) {
      grad_x = grad_summed;
    } else if (at::GradMode::is_enabled() || transformed(grad_output, grad_summed)) {
      const Options options{dims, centered, eps, weight_offset, false, grad_output.scalar_type()};
      const variable_list plain = differentiate(
          [&](const variable_list& in) {
            return std::get<0>(plain_row_norm(in[0], {}, in[1], in[2], options));
          },
          {x, weight, bias}, mask, grad_output);
      grad_x = mask[0] && grad_summed.defined() ? plain[0] + grad_summed : plain[0];
      grad_weight = plain[1];
      grad_bias = plain[2];
    } else {
      const bool cast = wanted[0] && input_dtype != x.scalar_type();
      const at::AutoDispatchBelowADInplaceOrView below;
      std::tie(grad_x, grad_cast, grad_weight, grad_bias) =
          handle<row_norm_backward>("warpnorm::_row_norm_backward")
              .call(grad_output, optional(grad_summed), x, stats, optional(weight), optional(bias),
                    dims, centered, weight_offset, cast ? std::optional(input_dtype) : std::nullopt,
                    mask);
    }
    // Where no cast was fused, autograd converts the gradient to the input's dtype.
    return {grad_cast.value_or(value(grad_x)),
            has_residual ? value(grad_x) : Tensor(),
            value(grad_weight),
            value(grad_bias),
            {},
            {}};
  }
};

Triple row_norm_autograd(const Tensor& input, const OptionalTensor& residual,
                         const OptionalTensor& weight, const OptionalTensor& bias, int64_t dims,
                         bool centered, double eps, double weight_offset, bool round_before_scale,
                         ScalarType out_dtype, bool keep_stats) {
  const Options options{dims, centered, eps, weight_offset, round_before_scale, out_dtype};
  refuse_transformed(input, value(residual), value(weight), value(bias));
  if (!records_gradient(input, value(residual), value(weight), value(bias))) {
    const at::AutoDispatchBelowADInplaceOrView below;
    return call_row_norm(input, residual, weight, bias, options, keep_stats);
  }
  Tensor stats;
  const variable_list out = RowNormFunction::apply(input, residual, weight, bias, options, &stats);
  return {out[0], optional(out.size() == 2 ? out[1] : Tensor()),
          optional(keep_stats ? stats : Tensor())};
}

// ---- Public ops ----

Pair normalise_rows(const Tensor& input, const OptionalTensor& residual,
                    const OptionalTensor& weight, const OptionalTensor& bias,
                    const Options& options) {
  if (needs_plain(input, value(residual), value(weight), value(bias))) {
    return plain_row_norm(input, value(residual), value(weight), value(bias), options);
  }
  // The dispatcher copies a negated view before the private op can check its storage.
  if (input.is_neg() || value(residual).is_neg() || value(weight).is_neg() ||
      value(bias).is_neg()) {
    check_forward(input, value(residual), value(weight), value(bias), options);
  }
  auto [output, summed, stats] = call_row_norm(input, residual, weight, bias, options, false);
  return {std::move(output), std::move(summed).value_or(Tensor())};
}

// Results are contiguous, as torch's are, but channels-last input keeps its format.
Pair normalise_keeping_format(const Tensor& input, const OptionalTensor& residual,
                              const OptionalTensor& weight, const OptionalTensor& bias,
                              const Options& options) {
  const at::MemoryFormat format = memory_format(input);
  if (format == at::MemoryFormat::Contiguous || transforms_active()) {
    return normalise_rows(input, residual, weight, bias, options);
  }
  if (options.dims != input.dim() - 1) {
    const auto [output, summed] = normalise_rows(input, residual, weight, bias, options);
    return {output.contiguous(format), summed.defined() ? summed.contiguous(format) : summed};
  }
  // A whole sample is a row in either order, so it can be read in place.
  check_forward(input, value(residual), value(weight), value(bias), options);
  const auto moved = [&](const Tensor& t, int64_t from, int64_t to) {
    return t.defined() ? t.movedim(from, to) : t;
  };
  const auto inward = [&](const OptionalTensor& t) {
    return optional(moved(value(t), -options.dims, -1));
  };
  const auto [output, summed] =
      normalise_rows(input.movedim(1, -1), inward(residual), inward(weight), inward(bias), options);
  return {moved(output, -1, 1), moved(summed, -1, 1)};
}

int64_t row_dims(const Tensor& input, c10::SymIntArrayRef normalized_shape) {
  const auto dims = static_cast<int64_t>(normalized_shape.size());
  TORCH_CHECK(dims >= 1 && dims <= input.dim() &&
                  input.sym_sizes().slice(input.dim() - dims) == normalized_shape,
              "warpnorm: normalized_shape ", normalized_shape,
              " must match one or more last dimensions of input of shape ", input.sym_sizes());
  return dims;
}

template <bool Centered>
Pair any_norm(const Tensor& input, const OptionalTensor& residual, c10::SymIntArrayRef shape,
              const OptionalTensor& weight, const OptionalTensor& bias, double eps,
              double weight_offset, bool round_before_scale, std::optional<ScalarType> out_dtype) {
  TORCH_CHECK(!residual || residual->defined(), "warpnorm: residual must be a tensor");
  check_dense("weight", value(weight));
  check_dense("bias", value(bias));
  if (input.is_nested()) {
    const bool jagged = input.layout() == at::kJagged;
    const int64_t dims = jagged ? row_dims(input, shape) : std::ssize(shape);
    return map_nested(
        input, "residual", value(residual), dims, [&](const Tensor& x, const Tensor& r) {
          // A jagged shape can hold the ragged size, which each component has its own value for.
          return any_norm<Centered>(x, optional(r),
                                    jagged ? x.sym_sizes().slice(x.dim() - dims) : shape, weight,
                                    bias, eps, weight_offset, round_before_scale, out_dtype);
        });
  }
  check_dense("input", input);
  check_dense("residual", value(residual));
  // torch's rms_norm, unlike its layer_norm, has an exception type of its own for this.
  TORCH_CHECK_VALUE(Centered || std::ssize(shape) <= input.dim(), "warpnorm: normalized_shape ",
                    shape, " has more dimensions than input of shape ", input.sym_sizes());
  if (!out_dtype)
    out_dtype = autocast_dtype(Centered ? "aten::layer_norm" : "aten::rms_norm", input);
  return normalise_keeping_format(
      input, residual, weight, bias,
      {row_dims(input, shape), Centered, eps, weight_offset, round_before_scale, *out_dtype});
}

double rms_eps(const Tensor& input, std::optional<double> eps) {
  const bool wide = c10::toRealValueType(input.scalar_type()) == at::kDouble;
  return eps.value_or(wide ? std::numeric_limits<double>::epsilon()
                           : std::numeric_limits<float>::epsilon());
}

// torch's rms_norm, unlike its other norms, takes a weight of any real type.
OptionalTensor rms_weight(const Tensor& input, const OptionalTensor& weight) {
  if (!value(weight).defined()) return {};
  const ScalarType own = value(weight).scalar_type(), wide = accumulator_type(input.scalar_type());
  const bool readable =
      own == input.scalar_type() || own == wide ||
      (input.scalar_type() == at::kFloat && (own == at::kBFloat16 || own == at::kHalf));
  if (readable || c10::isComplexType(own)) return weight;
  check_dense("weight", value(weight));
  check_storage("weight", value(weight));
  return value(weight).to(wide);
}

// As in torch, the squares are not conjugated.
Tensor complex_rms_norm(const Tensor& input, c10::SymIntArrayRef shape, const Tensor& weight,
                        double eps, double weight_offset) {
  check_storage("input", input);
  const int64_t dims = row_dims(input, shape);
  Tensor y = input / (input.square().mean(last_dims(dims), /*keepdim=*/true) + eps).sqrt();
  if (!weight.defined()) return y;
  check_storage("weight", weight);
  TORCH_CHECK(weight.sym_sizes() == shape, "warpnorm: expected weight of shape ", shape,
              ", but got ", weight.sym_sizes());
  return (y * (weight + weight_offset)).to(input.scalar_type());
}

Tensor layer_norm(const Tensor& input, c10::SymIntArrayRef shape, const OptionalTensor& weight,
                  const OptionalTensor& bias, double eps, double weight_offset,
                  std::optional<ScalarType> out_dtype) {
  return std::get<0>(
      any_norm<true>(input, {}, shape, weight, bias, eps, weight_offset, false, out_dtype));
}

Pair add_layer_norm(const Tensor& input, const Tensor& residual, c10::SymIntArrayRef shape,
                    const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                    double weight_offset, std::optional<ScalarType> out_dtype) {
  return any_norm<true>(input, residual, shape, weight, bias, eps, weight_offset, false, out_dtype);
}

Tensor rms_norm(const Tensor& input, c10::SymIntArrayRef shape, const OptionalTensor& weight,
                std::optional<double> eps, double weight_offset, bool round_before_scale,
                std::optional<ScalarType> out_dtype) {
  if (input.is_complex() && !out_dtype) {
    return complex_rms_norm(input, shape, value(weight), rms_eps(input, eps), weight_offset);
  }
  return std::get<0>(any_norm<false>(input, {}, shape, rms_weight(input, weight), {},
                                     rms_eps(input, eps), weight_offset, round_before_scale,
                                     out_dtype));
}

Pair add_rms_norm(const Tensor& input, const Tensor& residual, c10::SymIntArrayRef shape,
                  const OptionalTensor& weight, std::optional<double> eps, double weight_offset,
                  bool round_before_scale, std::optional<ScalarType> out_dtype) {
  return any_norm<false>(input, residual, shape, rms_weight(input, weight), {}, rms_eps(input, eps),
                         weight_offset, round_before_scale, out_dtype);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpnorm, library) {
  define_public(library,
                "layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, "
                "Tensor? bias=None, float eps=1e-05, *, float weight_offset=0.0, "
                "ScalarType? out_dtype=None) -> Tensor",
                TORCH_FN(layer_norm));
  define_public(library,
                "add_layer_norm(Tensor input, Tensor residual, SymInt[] normalized_shape, "
                "Tensor? weight=None, Tensor? bias=None, float eps=1e-05, *, "
                "float weight_offset=0.0, ScalarType? out_dtype=None) -> (Tensor, Tensor)",
                TORCH_FN(add_layer_norm));
  define_public(library,
                "rms_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, "
                "float? eps=None, *, float weight_offset=0.0, bool round_before_scale=False, "
                "ScalarType? out_dtype=None) -> Tensor",
                TORCH_FN(rms_norm));
  define_public(library,
                "add_rms_norm(Tensor input, Tensor residual, SymInt[] normalized_shape, "
                "Tensor? weight=None, float? eps=None, *, float weight_offset=0.0, "
                "bool round_before_scale=False, ScalarType? out_dtype=None) -> (Tensor, Tensor)",
                TORCH_FN(add_rms_norm));
  define_private(library,
                 "_row_norm(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, "
                 "int dims, bool centered, float eps, float weight_offset, "
                 "bool round_before_scale, ScalarType out_dtype, bool keep_stats) "
                 "-> (Tensor, Tensor?, Tensor?)",
                 TORCH_FN(row_norm), torch::CppFunction(TORCH_FN(row_norm_autograd)));
  define_private(library,
                 "_row_norm_backward(Tensor grad_output, Tensor? grad_summed, Tensor input, "
                 "Tensor stats, Tensor? weight, Tensor? bias, int dims, bool centered, "
                 "float weight_offset, ScalarType? cast_dtype, bool[3] output_mask) "
                 "-> (Tensor?, Tensor?, Tensor?, Tensor?)",
                 TORCH_FN(row_norm_backward), not_differentiable());
}

}  // namespace warpnorm::ops

namespace warpnorm {

using ops::handle, ops::OptionalTensor, ops::Pair, ops::ScalarType, ops::Tensor;

Tensor layer_norm(const Tensor& input, at::IntArrayRef normalized_shape,
                  const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                  double weight_offset, std::optional<ScalarType> out_dtype) {
  return handle<ops::layer_norm>("warpnorm::layer_norm")
      .call(input, c10::fromIntArrayRefSlow(normalized_shape), weight, bias, eps, weight_offset,
            out_dtype);
}

Pair add_layer_norm(const Tensor& input, const Tensor& residual, at::IntArrayRef normalized_shape,
                    const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                    double weight_offset, std::optional<ScalarType> out_dtype) {
  return handle<ops::add_layer_norm>("warpnorm::add_layer_norm")
      .call(input, residual, c10::fromIntArrayRefSlow(normalized_shape), weight, bias, eps,
            weight_offset, out_dtype);
}

Tensor rms_norm(const Tensor& input, at::IntArrayRef normalized_shape, const OptionalTensor& weight,
                std::optional<double> eps, double weight_offset, bool round_before_scale,
                std::optional<ScalarType> out_dtype) {
  return handle<ops::rms_norm>("warpnorm::rms_norm")
      .call(input, c10::fromIntArrayRefSlow(normalized_shape), weight, eps, weight_offset,
            round_before_scale, out_dtype);
}

Pair add_rms_norm(const Tensor& input, const Tensor& residual, at::IntArrayRef normalized_shape,
                  const OptionalTensor& weight, std::optional<double> eps, double weight_offset,
                  bool round_before_scale, std::optional<ScalarType> out_dtype) {
  return handle<ops::add_rms_norm>("warpnorm::add_rms_norm")
      .call(input, residual, c10::fromIntArrayRefSlow(normalized_shape), weight, eps, weight_offset,
            round_before_scale, out_dtype);
}

}  // namespace warpnorm
