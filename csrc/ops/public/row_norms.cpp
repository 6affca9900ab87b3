// LayerNorm and RMSNorm, with and without a residual.
#include "ops/public/row_norms.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/randint.h>

#include <numeric>

#include "core/random.h"
#include "ops/fused.h"
#include "ops/nested.h"
#include "ops/public/op.h"

namespace warpnorm::ops {

int64_t row_dims(const Tensor& input, Shape normalized_shape) {
  const auto dims = static_cast<int64_t>(normalized_shape.size());
  TORCH_CHECK(dims >= 1 && dims <= input.dim() &&
                  input.sym_sizes().slice(input.dim() - dims) == normalized_shape,
              "warpnorm: normalized_shape ", normalized_shape,
              " must match one or more last dimensions of input of shape ", input.sym_sizes());
  return dims;
}

double rms_eps(const Tensor& input, std::optional<double> eps) {
  const bool wide = c10::toRealValueType(input.scalar_type()) == at::kDouble;
  return eps.value_or(wide ? std::numeric_limits<double>::epsilon()
                           : std::numeric_limits<float>::epsilon());
}

Tensor rms_weight(const Tensor& input, const OptionalTensor& weight) {
  if (!value(weight).defined()) return {};
  const ScalarType own = value(weight).scalar_type(), wide = accumulator_type(input.scalar_type());
  const bool readable = own == input.scalar_type() || own == wide ||
                        (input.scalar_type() == at::kFloat && is_half(own));
  if (readable || c10::isComplexType(own)) return value(weight);
  check_dense("weight", value(weight));
  check_storage("weight", value(weight));
  return value(weight).to(wide);
}

void choose_dtype(Call& call, OptionalType out_dtype) {
  follow_autocast(call, call.centered() ? "aten::layer_norm" : "aten::rms_norm", out_dtype);
}

void align_samples(Call& call) {
  const Tensor& input = call.input();
  const int64_t dims = call.size.expect_int();
  const Shape row = input.sym_sizes().slice(input.dim() - dims);
  OperandCheck check("input", input);
  c10::SmallVector<Tensor*, kOperands> samples;
  int64_t rank = dims;
  for (int slot = 0; slot < kOperands; ++slot) {
    const Declaration::Slot& declared = call.declaration().operands[slot];
    Tensor& operand = call.operands[slot];
    if (declared.extent != Extent::Sample || !operand.defined()) continue;
    // Only a branch scale may broadcast within a row.
    check.operand(declared.name, Extent::Sample, operand,
                  slot == BranchScale::slot ? Shape() : row);
    samples.push_back(&operand);
    rank = std::max(rank, operand.dim());
  }
  const auto varies = [&](int64_t d) {
    return std::ranges::any_of(
        samples, [&](const Tensor* each) { return -d <= each->dim() && each->sym_size(d) != 1; });
  };
  c10::SymDimVector shape(input.sym_sizes().slice(input.dim() - rank));
  for (int64_t d = -rank; d < -dims && !varies(d); ++d) shape[rank + d] = 1;
  for (int64_t d = -dims - 1; d >= -rank && !varies(d); --d) shape[rank + d] = 1;
  for (Tensor* each : samples) {
    if (each->sym_sizes().equals(shape)) continue;
    // The columns' shares of one gradient may cancel, so they must not be rounded to a half type.
    const bool sums_columns = each->dim() == 0 || each->sym_size(-1) != shape.back();
    if (sums_columns && each->requires_grad())
      *each = each->to(accumulator_type(each->scalar_type()));
    *each = each->expand_symint(shape);
  }
}

Tensor in_format_of(const Tensor& input, const Tensor& result) {
  const at::MemoryFormat format = memory_format(input);
  const bool keeps = format != at::MemoryFormat::Contiguous && !transforms_active();
  return keeps && result.defined() ? result.contiguous(format) : result;
}

namespace {

Pair run_keeping_format(Call& call) {
  const Tensor& input = call.input();
  const int64_t dims = call.size.expect_int();
  if (dims != input.dim() - 1 || memory_format(input) == at::MemoryFormat::Contiguous ||
      transforms_active() || call.draws()) {
    const Results results = run(call);
    return {in_format_of(input, results.output), in_format_of(input, results.summed)};
  }
  // A whole sample is a row in either order, so it can be read in place. Only dropout could tell.
  check_forward(call);
  const auto moved = [&](const Tensor& t, int64_t from, int64_t to) {
    return t.defined() ? t.movedim(from, to) : t;
  };
  for (Tensor& operand : call.operands) operand = moved(operand, -dims, -1);
  const auto [output, summed, stats] = run(call);
  return {moved(output, -1, 1), moved(summed, -1, 1)};
}

// The key is drawn last, so that a refused call leaves the generator alone.
void add_dropout(Call& call, double rate) {
  TORCH_CHECK_VALUE(rate >= 0 && rate <= 1, "warpnorm: dropout must be from 0 to 1, but is ", rate);
  if (rate == 0) return;
  check_forward(call);
  // A multiple of the draws' unit is exact in float, so that every type drops the same elements.
  call.options[kDropRate] = std::ceil(rate / kUniformUnit) * kUniformUnit;
  call.options[kKeepScale] = rate < 1 ? 1 / (1 - rate) : 0;
  call.operands[RandomKey::slot] = at::randint(std::numeric_limits<int64_t>::max(), {1},
                                               at::device(call.input().device()).dtype(at::kLong));
}

struct Settings {
  bool centered;
  double eps, weight_offset;
  bool round_before_scale;
  OptionalType out_dtype;
  std::optional<double> dropout;  // Present if the call returns a sum.
  const Tensor& branch_scale = kAbsent;
};

Pair any_norm(const Tensor& input, const Tensor& residual, Shape shape, const Tensor& weight,
              const Tensor& bias, const Settings& settings) {
  check_dense("weight", weight);
  check_dense("bias", bias);
  check_dense("branch_scale", settings.branch_scale);
  const bool scales = settings.branch_scale.defined();
  if (input.is_nested()) {
    TORCH_CHECK(!scales || settings.branch_scale.dim() <= std::ssize(shape),
                "warpnorm: for nested input, branch_scale must broadcast to normalized_shape ",
                shape, ", but has shape ", settings.branch_scale.sym_sizes());
    const bool jagged = input.layout() == at::kJagged;
    const int64_t dims = jagged ? row_dims(input, shape) : std::ssize(shape);
    return map_nested(input, "residual", residual, dims, [&](const Tensor& x, const Tensor& r) {
      // A jagged shape can hold the ragged size, which each component has its own value for.
      return any_norm(x, r, jagged ? x.sym_sizes().slice(x.dim() - dims) : shape, weight, bias,
                      settings);
    });
  }
  check_dense("input", input);
  check_dense("residual", residual);
  // torch's rms_norm, unlike its layer_norm, has an exception type of its own for this.
  TORCH_CHECK_VALUE(settings.centered || std::ssize(shape) <= input.dim(),
                    "warpnorm: normalized_shape ", shape,
                    " has more dimensions than input of shape ", input.sym_sizes());
  Call call{.step = kStep<RowNorm>,
            .operands = {input, weight, bias, residual},
            .form = centering(settings.centered),
            .size = row_dims(input, shape),
            .eps = settings.eps,
            .options = affine_options(weight, settings.weight_offset, settings.round_before_scale)};
  if (scales) {
    call.step = kStep<ScaledNorm>;
    call.operands[BranchScale::slot] = settings.branch_scale;
  } else if (settings.dropout && (*settings.dropout != 0 || !residual.defined())) {
    call.step = kStep<DropoutNorm>;
  }
  choose_dtype(call, settings.out_dtype);
  if (scales) align_samples(call);
  if (settings.dropout) add_dropout(call, *settings.dropout);
  return run_keeping_format(call);
}

// As in torch, the squares are not conjugated.
Tensor complex_rms_norm(const Tensor& input, Shape shape, const Tensor& weight, double eps,
                        double weight_offset) {
  check_storage("input", input);
  at::DimVector dims(row_dims(input, shape));
  std::iota(dims.begin(), dims.end(), -std::ssize(dims));
  Tensor y = input / (input.square().mean(dims, /*keepdim=*/true) + eps).sqrt();
  if (!weight.defined()) return y;
  check_storage("weight", weight);
  TORCH_CHECK(weight.sym_sizes() == shape, "warpnorm: expected weight of shape ", shape,
              ", but got ", weight.sym_sizes());
  return (y * (weight + weight_offset)).to(input.scalar_type());
}

}  // namespace
}  // namespace warpnorm::ops

namespace warpnorm {

WARPNORM_OP(Tensor, layer_norm, (Tensor, input), (Shape, normalized_shape),
            (OptionalTensor, weight, None), (OptionalTensor, bias, None), (double, eps, 1e-05),
            (FirstKeyword<double>, weight_offset, 0.0), (OptionalType, out_dtype, None)) {
  return std::get<0>(any_norm(input, {}, normalized_shape, value(weight), value(bias),
                              {true, eps, weight_offset, false, out_dtype, {}}));
}

WARPNORM_OP(Pair, add_layer_norm, (Tensor, input), (TensorOrNone, residual),
            (Shape, normalized_shape), (OptionalTensor, weight, None), (OptionalTensor, bias, None),
            (double, eps, 1e-05), (FirstKeyword<double>, weight_offset, 0.0),
            (OptionalType, out_dtype, None), (Chance, dropout, 0.0),
            (OptionalTensor, branch_scale, None)) {
  return any_norm(input, residual, normalized_shape, value(weight), value(bias),
                  {true, eps, weight_offset, false, out_dtype, dropout, value(branch_scale)});
}

WARPNORM_OP(Tensor, rms_norm, (Tensor, input), (Shape, normalized_shape),
            (OptionalTensor, weight, None), (std::optional<double>, eps, None),
            (FirstKeyword<double>, weight_offset, 0.0), (bool, round_before_scale, False),
            (OptionalType, out_dtype, None)) {
  if (input.is_complex() && !out_dtype) {
    return complex_rms_norm(input, normalized_shape, value(weight), rms_eps(input, eps),
                            weight_offset);
  }
  return std::get<0>(
      any_norm(input, {}, normalized_shape, rms_weight(input, weight), {},
               {false, rms_eps(input, eps), weight_offset, round_before_scale, out_dtype, {}}));
}

WARPNORM_OP(Pair, add_rms_norm, (Tensor, input), (TensorOrNone, residual),
            (Shape, normalized_shape), (OptionalTensor, weight, None),
            (std::optional<double>, eps, None), (FirstKeyword<double>, weight_offset, 0.0),
            (bool, round_before_scale, False), (OptionalType, out_dtype, None),
            (Chance, dropout, 0.0), (OptionalTensor, branch_scale, None)) {
  return any_norm(input, residual, normalized_shape, rms_weight(input, weight), {},
                  {false, rms_eps(input, eps), weight_offset, round_before_scale, out_dtype,
                   dropout, value(branch_scale)});
}

}  // namespace warpnorm
