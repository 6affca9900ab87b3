// The losses' private ops, which compilers and DTensor see, and their autograd nodes. Stored
// programs hold calls of `_cross_entropy` and `_linear_cross_entropy`.
#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "ops/checks.h"
#include "ops/dispatch.h"
#include "ops/loss/loss.h"

namespace warpnorm::ops::loss {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// A function of a Loss and more, as an op whose schema starts with the fields of the Loss.
template <auto Function>
struct Op;

template <typename Result, typename... Rest, Result (*Function)(const Loss&, Rest...)>
struct Op<Function> {
  static Result kernel(const Tensor& target, const OptionalTensor& factor, bool summed,
                       int64_t ignore_index, double label_smoothing, double scale,
                       std::optional<double> softcap, Rest... rest) {
    return Function({target, value(factor), summed, ignore_index, label_smoothing, scale, softcap},
                    rest...);
  }

  static Result call(const char* name, const Loss& loss, Rest... rest) {
    return handle<kernel>(name).call(loss.target, optional(loss.factor), loss.summed,
                                     loss.ignore_index, loss.label_smoothing, loss.scale,
                                     loss.softcap, rest...);
  }
};

template <auto... Functions>
void define(torch::Library& library, const std::string& name, const char* rest) {
  const std::string schema = name +
                             "(Tensor target, Tensor? factor, bool summed, int ignore_index, "
                             "float label_smoothing, float scale, float? softcap, " +
                             rest;
  define_private<Op<Functions>::kernel...>(library, schema.c_str());
}

Tensor head_forward(const Loss& loss, const Tensor& input, const Tensor& weight,
                    const OptionalTensor& bias, ScalarType dtype) {
  return in_slices(loss, {input, weight, value(bias), dtype}, {}).first;
}

std::tuple<Tensor, OptionalTensor, OptionalTensor, OptionalTensor> head_gradients(
    const Loss& loss, const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
    ScalarType dtype, HeadWanted wanted) {
  const auto [result, found] = in_slices(loss, {input, weight, value(bias), dtype}, wanted);
  return {result, optional(found[0]), optional(found[1]), optional(found[2])};
}

Pair dispatch(const Loss& loss, const Tensor& logits) {
  return Op<forward>::call("warpnorm::_cross_entropy", loss, logits);
}

Tensor dispatch(const Loss& loss, const Head& head) {
  return Op<head_forward>::call("warpnorm::_linear_cross_entropy", loss, head.input, head.weight,
                                optional(head.bias), head.dtype);
}

std::pair<Tensor, HeadGradients> dispatch(const Loss& loss, const Head& head, HeadWanted wanted) {
  const auto [result, input, weight, bias] =
      Op<head_gradients>::call("warpnorm::_linear_cross_entropy_gradients", loss, head.input,
                               head.weight, optional(head.bias), head.dtype, wanted);
  return {result, {value(input), value(weight), value(bias)}};
}

// ---- What both nodes do ----

void save(AutogradContext* context, const Loss& loss, variable_list tensors) {
  tensors.insert(tensors.end(), {loss.target, loss.factor});
  context->save_for_backward(std::move(tensors));
  context->set_materialize_grads(false);
  context->saved_data["loss"] = c10::ivalue::Tuple::create(
      {loss.summed, loss.ignore_index, loss.label_smoothing, loss.scale, loss.softcap});
}

Loss saved_loss(AutogradContext* context, const variable_list& saved) {
  const auto fields = context->saved_data["loss"].toTupleRef().elements().asArrayRef();
  return {saved.end()[-2],
          saved.back(),
          fields[0].toBool(),
          fields[1].toInt(),
          fields[2].toDouble(),
          fields[3].toDouble(),
          fields[4].toOptional<double>()};
}

// The loss whose gradient is that of `loss` under an incoming one.
Loss times(Loss loss, const Tensor& grad) {
  loss.factor = loss.factor.defined() ? loss.factor * grad : grad;
  return loss;
}

bool needs_plain_backward(const Tensor& grad) {
  return at::GradMode::is_enabled() || transforms_active() || is_dual_or_batched(grad);
}

// The gradients of result() in those of `operands` that are given. They are themselves
// differentiable if gradient mode is on.
variable_list differentiate(const auto& result, const std::vector<Tensor*>& operands,
                            const Tensor& grad) {
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode recording(true);
  variable_list views;  // They keep each gradient partial when operands depend on each other.
  for (Tensor* operand : operands) *operand = views.emplace_back(operand->view_as(*operand));
  return torch::autograd::grad({result()}, views, {grad}, create_graph, create_graph);
}

void check_recordable(const Loss& loss, std::initializer_list<Tensor> operands) {
  // A private op would drop a tangent without a word.
  TORCH_CHECK_NOT_IMPLEMENTED(std::ranges::none_of(operands, is_dual_or_batched),
                              "warpnorm: forward-mode AD needs the public ops, not private ones");
  TORCH_CHECK(!records_gradient(loss.factor), "warpnorm: factor has no gradient");
}

// ---- Of logits ----

struct CrossEntropyFunction : torch::autograd::Function<CrossEntropyFunction> {
  static Tensor forward(AutogradContext* context, const Tensor& logits, const Loss* loss,
                        Tensor* stats) {
    const at::AutoDispatchBelowADInplaceOrView below;
    Tensor result;
    std::tie(result, *stats) = dispatch(*loss, logits);
    save(context, *loss, {logits, *stats});
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    variable_list result(3);  // For the logits, and for `loss` and `stats`.
    if (!grads[0].defined()) return result;
    const variable_list saved = context->get_saved_variables();
    const Loss loss = saved_loss(context, saved);
    const Tensor grad = densified(grads[0]);
    Tensor logits = saved[0];
    if (needs_plain_backward(grad)) {
      check(loss, logits);
      result[0] = differentiate([&] { return plain(loss, logits); }, {&logits}, grad)[0];
    } else {
      const Loss scaled = times(loss, grad);
      const at::AutoDispatchBelowADInplaceOrView below;
      result[0] =
          Op<loss::backward>::call("warpnorm::_cross_entropy_backward", scaled, logits, saved[1]);
    }
    return result;
  }
};

Pair record(const Loss& loss, const Tensor& logits) {
  check_recordable(loss, {logits});
  if (!records_gradient(logits)) {
    const at::AutoDispatchBelowADInplaceOrView below;
    return dispatch(loss, logits);
  }
  Tensor stats;
  Tensor result = CrossEntropyFunction::apply(logits, &loss, &stats);
  return {std::move(result), std::move(stats)};
}

// ---- Of a head ----

// A gradient that forward made, times the incoming one. It is scaled where it lies, unless another
// backward may need it.
Tensor rescaled(const Tensor& made, const Tensor& grad) {
  // CUDA would round a scalar to the type of `made`, and a CPU would widen `made` for a vector.
  const Tensor factor = grad.is_cpu() ? grad : grad.unsqueeze(0);
  if (at::isTensorSubclassLike(made)) return (made * factor).to(made.scalar_type());
  return (torch::autograd::get_current_graph_task_keep_graph() ? made.clone() : made).mul_(factor);
}

// A sum's gradients are made in forward, while each slice of logits is at hand. Backward makes the
// logits again only where it must know the incoming gradient first: if each row has its own, and in
// fp16, where a loss scale keeps the logits' gradient from underflowing.
struct LinearCrossEntropyFunction : torch::autograd::Function<LinearCrossEntropyFunction> {
  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& weight,
                        const OptionalTensor& bias, const Loss* loss, ScalarType dtype) {
    const Head head{input, weight, value(bias), dtype};
    const bool early = loss->summed && dtype != at::kHalf && input.scalar_type() != at::kHalf &&
                       weight.scalar_type() != at::kHalf;
    const HeadWanted wanted{input.requires_grad(), weight.requires_grad(),
                            head.bias.defined() && head.bias.requires_grad()};
    const at::AutoDispatchBelowADInplaceOrView below;
    const auto [result, made] =
        early ? dispatch(*loss, head, wanted) : std::pair(dispatch(*loss, head), HeadGradients());
    save(context, *loss, {input, weight, head.bias, made[0], made[1], made[2]});
    context->saved_data["dtype"] = dtype;
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    variable_list result(5);  // For the operands, and for `loss` and `dtype`.
    if (!grads[0].defined()) return result;
    const variable_list saved = context->get_saved_variables();
    const Loss loss = saved_loss(context, saved);
    const Tensor grad = densified(grads[0]);
    Head head{saved[0], saved[1], saved[2], context->saved_data["dtype"].toScalarType()};
    const std::array operands{&head.input, &head.weight, &head.bias};
    HeadWanted wanted{};
    std::vector<Tensor*> chosen;
    bool early = true;
    for (size_t i = 0; i < operands.size(); ++i) {
      wanted[i] = operands[i]->defined() && context->needs_input_grad(i);
      if (wanted[i]) chosen.push_back(operands[i]);
      early &= !wanted[i] || saved[3 + i].defined();
    }

    if (needs_plain_backward(grad)) {
      check(loss, head);
      const variable_list found = differentiate([&] { return plain(loss, head); }, chosen, grad);
      for (size_t i = 0, next = 0; i < operands.size(); ++i) {
        if (wanted[i]) result[i] = found[next++];
      }
    } else if (early) {
      for (size_t i = 0; i < operands.size(); ++i) {
        if (wanted[i]) result[i] = rescaled(saved[3 + i], grad);
      }
    } else {
      const Loss scaled = times(loss, grad);
      const at::AutoDispatchBelowADInplaceOrView below;
      std::ranges::move(dispatch(scaled, head, wanted).second, result.begin());
    }
    return result;
  }
};

Tensor record_head(const Loss& loss, const Tensor& input, const Tensor& weight,
                   const OptionalTensor& bias, ScalarType dtype) {
  check_recordable(loss, {input, weight, value(bias)});
  if (records_gradient({input, weight, value(bias)})) {
    return LinearCrossEntropyFunction::apply(input, weight, optional(value(bias)), &loss, dtype);
  }
  const at::AutoDispatchBelowADInplaceOrView below;
  return dispatch(loss, Head{input, weight, value(bias), dtype});
}

}  // namespace

Tensor run(const Loss& loss, const Tensor& logits) {
  check(loss, logits);
  if (needs_plain({logits, loss.target})) return plain(loss, logits);
  return std::get<0>(dispatch(loss, logits));
}

Tensor run(const Loss& loss, const Head& head) {
  check(loss, head);
  if (needs_plain({head.input, head.weight, head.bias, loss.target})) return plain(loss, head);
  return dispatch(loss, head);
}

TORCH_LIBRARY_FRAGMENT(warpnorm, library) {
  define<forward, record>(library, "_cross_entropy", "Tensor input) -> (Tensor, Tensor)");
  define<backward>(library, "_cross_entropy_backward", "Tensor input, Tensor stats) -> Tensor");
  define<head_forward, record_head>(
      library, "_linear_cross_entropy",
      "Tensor input, Tensor weight, Tensor? bias, ScalarType dtype) -> Tensor");
  define<head_gradients>(library, "_linear_cross_entropy_gradients",
                         "Tensor input, Tensor weight, Tensor? bias, ScalarType dtype, "
                         "bool[3] wanted) -> (Tensor, Tensor?, Tensor?, Tensor?)");
}

}  // namespace warpnorm::ops::loss
