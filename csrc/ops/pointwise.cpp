// Plain and gated activations.
#include <ATen/TensorOperators.h>
#include <ATen/ops/gelu.h>
#include <warpnorm/warpnorm.h>

#include <numeric>

#include "ops/dispatch.h"
#include "ops/nested.h"
#include "ops/plain.h"

namespace warpnorm::ops {
namespace {

// One of three forms: kind(input + bias), kind(input) * up, or, if packed, the same on the two
// halves of input's last dimension.
struct Call {
  const Tensor &input, &up, &bias;
  std::string_view kind;
  bool packed;

  ScalarType out_dtype() const {
    return up.defined() ? c10::promoteTypes(input.scalar_type(), up.scalar_type())
                        : input.scalar_type();
  }
  c10::SymDimVector out_shape() const {
    c10::SymDimVector shape(input.sym_sizes().begin(), input.sym_sizes().end());
    if (packed) shape.back() = shape.back() / 2;
    return shape;
  }
};

// ---- Checks ----

OperandCheck check(const Call& call) {
  const Tensor& input = call.input;
  OperandCheck operands(call.packed || call.up.defined() ? "gate" : "input", input);
  parse_activation<PointwiseActivations>(call.kind);
  TORCH_CHECK(call.packed + call.up.defined() + call.bias.defined() <= 1,
              "warpnorm: an activation takes only one of a bias, an up tensor and packed halves");
  TORCH_CHECK(!call.packed || (input.dim() > 0 && input.sym_size(-1) % 2 == 0),
              "warpnorm: a packed gate needs an even last dimension, but has shape ",
              input.sym_sizes());
  if (call.bias.defined()) {
    TORCH_CHECK(input.dim() > 0, "warpnorm: a bias needs input with at least one dimension");
    operands.parameter("bias", call.bias, input.sym_size(-1));
  }
  return operands.full_size("up", call.up, input.sym_sizes());
}

// ---- Fused kernels ----

// Sees a call's tensors as rows that are as long as their layouts allow.
class RowView {
 public:
  RowView(const Call& call, const Tensor& leader, std::initializer_list<Tensor> others) {
    if (call.packed || call.bias.defined()) return;  // The last dimension has a meaning.
    if (!leader.is_contiguous()) {
      order_.resize(leader.dim());
      std::iota(order_.begin(), order_.end(), 0);
      std::ranges::stable_sort(order_, std::greater(), [&](int64_t d) { return leader.stride(d); });
    }
    dims_ = leader.dim();
    for (const Tensor& other : others) {
      if (other.defined()) dims_ = std::min(dims_, contiguous_dims(ordered(other)));
    }
    if (dims_ == 0) dims_ = std::min<int64_t>(leader.dim(), 1);
  }

  Rows read(const Tensor& tensor) { return layouts_.rows(ordered(tensor), dims_); }
  Rows write(const Tensor& tensor) { return layouts_.writable_rows(ordered(tensor), dims_); }
  void finish() const { layouts_.write_back(); }

  Pointwise describe(const Call& call, Types types, const Tensor& out_shaped) {
    const Tensor shaped = ordered(out_shaped);
    const int64_t width = c10::multiply_integers(shaped.sizes().slice(shaped.dim() - dims_));
    Pointwise args{types, shaped.numel() / width, width,
                   parse_activation<PointwiseActivations>(call.kind)};
    args.input = read(call.input);
    args.up = call.packed ? second_half(args.input, width) : read(call.up);
    args.bias = layouts_.array(call.bias);
    return args;
  }

  static Rows second_half(Rows packed, int64_t width) {
    packed.data = static_cast<char*>(packed.data) + width * size_of(packed.dtype);
    return packed;
  }

 private:
  Tensor ordered(const Tensor& tensor) const {
    return order_.empty() || !tensor.defined() ? tensor : tensor.permute(order_);
  }

  at::DimVector order_;  // The leader's dimensions from outermost in memory to innermost.
  int64_t dims_ = 1;
  Layouts layouts_;
};

Tensor fused_activation(const Tensor& input, const OptionalTensor& up, const OptionalTensor& bias,
                        std::string_view kind, bool packed) {
  const Call call{input, value(up), value(bias), kind, packed};
  const Types types = check(call).types();
  Tensor output = packed ? allocate(input, call.out_shape(), call.out_dtype(), memory_format(input))
                         : allocate_like(input, call.out_dtype());
  if (has_work(input)) {
    RowView view(call, output, {input, call.up});
    const PointwiseForward args{view.describe(call, types, output), view.write(output)};
    launch(&Kernels::pointwise_forward, args, input);
    view.finish();
  }
  return output;
}

// Returns the gradients (input, up, bias). A packed input gets one packed gradient.
std::tuple<Tensor, OptionalTensor, OptionalTensor> fused_activation_backward(
    const Tensor& grad_output, const Tensor& input, const OptionalTensor& up,
    const OptionalTensor& bias, std::string_view kind, bool packed, bool bias_gradient) {
  const Call call{input, value(up), value(bias), kind, packed};
  const Types types = check(call).full_size("grad_output", grad_output, call.out_shape()).types();
  TORCH_CHECK(grad_output.defined(), "warpnorm: grad_output must be a tensor");
  const Tensor grad_input = allocate_like(input, input.scalar_type());
  const Tensor grad_up = call.up.defined() ? allocate_like(input, call.up.scalar_type()) : Tensor();
  const Tensor grad_bias = allocate_gradient(call.bias, bias_gradient);
  if (has_work(input, {grad_bias})) {
    RowView view(call, grad_input, {input, call.up, grad_output});
    PointwiseBackward args{view.describe(call, types, grad_output)};
    args.grad_output = view.read(grad_output);
    args.grad_input = view.write(grad_input);
    args.grad_up = packed ? RowView::second_half(args.grad_input, args.width) : view.write(grad_up);
    args.grad_bias = array_of(grad_bias);
    launch(&Kernels::pointwise_backward, args, input);
    view.finish();
  }
  return {grad_input, optional(grad_up), optional(grad_bias)};
}

Tensor call_fused(const Call& call) {
  return handle<fused_activation>("warpnorm::_activation")
      .call(call.input, optional(call.up), optional(call.bias), call.kind, call.packed);
}

// ---- Plain definition ----

Tensor plain_activation(const Call& call) {
  check(call);
  Tensor x = plain::widen(call.input), up = call.up;
  if (call.packed) {
    const c10::SymInt width = x.sym_size(-1) / 2;
    up = x.narrow_symint(-1, width, width);
    x = x.narrow_symint(-1, 0, width);
  }
  if (call.bias.defined()) x = x + call.bias;
  const Tensor y = plain::activate(x, parse_activation<PointwiseActivations>(call.kind));
  return (up.defined() ? y * up : y).to(call.out_dtype());
}

// ---- Autograd ----

struct ActivationFunction : torch::autograd::Function<ActivationFunction> {
  static Tensor forward(AutogradContext* context, const Tensor& input, const OptionalTensor& up,
                        const OptionalTensor& bias, std::string_view kind, bool packed) {
    const at::AutoDispatchBelowADInplaceOrView below;
    context->save_for_backward({input, value(up), value(bias)});
    context->saved_data["options"] = std::tuple(std::string(kind), packed);
    return call_fused({input, value(up), value(bias), kind, packed});
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const Tensor &input = saved[0], &up = saved[1], &bias = saved[2];
    const auto options = context->saved_data["options"].to<std::tuple<std::string, bool>>();
    const std::string& kind = std::get<0>(options);
    const bool packed = std::get<1>(options);
    const auto wanted = gradients_wanted<3>(*context, {true, up.defined(), bias.defined()});
    const Tensor grad_output = densified(grads[0]);

    if (at::GradMode::is_enabled() || transformed(grad_output)) {
      const variable_list plain = differentiate(
          [&](const variable_list& in) {
            return plain_activation({in[0], in[1], in[2], kind, packed});
          },
          saved, wanted, grad_output);
      return {plain[0], plain[1], plain[2], {}, {}};
    }
    const at::AutoDispatchBelowADInplaceOrView below;
    const auto [grad_input, grad_up, grad_bias] =
        handle<fused_activation_backward>("warpnorm::_activation_backward")
            .call(grad_output, input, optional(up), optional(bias), kind, packed, wanted[2]);
    return {grad_input, value(grad_up), value(grad_bias), {}, {}};
  }
};

Tensor activation_autograd(const Tensor& input, const OptionalTensor& up,
                           const OptionalTensor& bias, std::string_view kind, bool packed) {
  refuse_transformed(input, value(up), value(bias));
  if (records_gradient(input, value(up), value(bias))) {
    return ActivationFunction::apply(input, up, bias, kind, packed);
  }
  const at::AutoDispatchBelowADInplaceOrView below;
  return call_fused({input, value(up), value(bias), kind, packed});
}

// ---- Public ops ----

// The types and layouts that torch's activations take and no kernel can read. Otherwise absent.
Tensor activate_unreadable(const Tensor& input, std::string_view kind) {
  if (input.is_floating_point() && is_dense(input)) return {};
  check_storage("input", input);
  const bool opaque = input.is_quantized() || input.is_mkldnn();
  if (kind == formula::Relu::name) {
    if (!input.is_complex() && input.scalar_type() != at::kBool) return input.relu();
  } else if (kind == formula::Silu::name) {
    if (input.is_complex()) return input * input.sigmoid();
  } else if (opaque && (kind == formula::Gelu::name || kind == formula::GeluTanh::name)) {
    return at::gelu(input, kind == formula::Gelu::name ? "none" : "tanh");
  }
  return {};
}

Tensor run(const Call& call) {
  if (call.input.is_nested()) {
    const int64_t dims = call.packed || call.bias.defined() ? 1 : 0;
    return std::get<0>(
        map_nested(call.input, "up", call.up, dims, [&](const Tensor& x, const Tensor& up) {
          return Pair(run({x, up, call.bias, call.kind, call.packed}), Tensor());
        }));
  }
  if (!call.packed && !call.up.defined() && !call.bias.defined()) {
    if (Tensor output = activate_unreadable(call.input, call.kind); output.defined()) return output;
  }
  // The dispatcher would refuse or copy these before the private op could check them.
  const auto unusual = [](const Tensor& tensor) { return !is_dense(tensor) || tensor.is_neg(); };
  if (unusual(call.input) || unusual(call.up) || unusual(call.bias)) check(call);
  return needs_plain(call.input, call.up, call.bias) ? plain_activation(call) : call_fused(call);
}

std::string_view gelu_kind(std::string_view approximate) {
  TORCH_CHECK(approximate == "none" || approximate == "tanh",
              "warpnorm: approximate must be 'none' or 'tanh', but is '", approximate, "'");
  return approximate == "tanh" ? formula::GeluTanh::name : formula::Gelu::name;
}

Tensor activation(const Tensor& input, std::string_view kind, const OptionalTensor& bias) {
  return run({input, {}, value(bias), kind, false});
}

Tensor gated_activation(const Tensor& gate, const OptionalTensor& up, std::string_view kind) {
  return run({gate, value(up), {}, kind, !value(up).defined()});
}

Tensor relu(const Tensor& input) { return activation(input, formula::Relu::name, {}); }

Tensor silu(const Tensor& input) { return activation(input, formula::Silu::name, {}); }

Tensor gelu(const Tensor& input, std::string_view approximate) {
  return activation(input, gelu_kind(approximate), {});
}

Tensor swiglu(const Tensor& gate, const OptionalTensor& up) {
  return gated_activation(gate, up, formula::Silu::name);
}

Tensor geglu(const Tensor& gate, const OptionalTensor& up, std::string_view approximate) {
  return gated_activation(gate, up, gelu_kind(approximate));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpnorm, library) {
  define_public(library, "relu(Tensor input) -> Tensor", TORCH_FN(relu));
  define_public(library, "gelu(Tensor input, str approximate='none') -> Tensor", TORCH_FN(gelu));
  define_public(library, "silu(Tensor input) -> Tensor", TORCH_FN(silu));
  define_public(library, "activation(Tensor input, str kind, Tensor? bias=None) -> Tensor",
                TORCH_FN(activation));
  define_public(library, "gated_activation(Tensor gate, Tensor? up=None, *, str kind) -> Tensor",
                TORCH_FN(gated_activation));
  define_public(library, "swiglu(Tensor gate, Tensor? up=None) -> Tensor", TORCH_FN(swiglu));
  define_public(library, "geglu(Tensor gate, Tensor? up=None, str approximate='none') -> Tensor",
                TORCH_FN(geglu));
  define_private(library,
                 "_activation(Tensor input, Tensor? up, Tensor? bias, str kind, bool packed) "
                 "-> Tensor",
                 TORCH_FN(fused_activation), torch::CppFunction(TORCH_FN(activation_autograd)));
  define_private(library,
                 "_activation_backward(Tensor grad_output, Tensor input, Tensor? up, Tensor? bias, "
                 "str kind, bool packed, bool bias_gradient) -> (Tensor, Tensor?, Tensor?)",
                 TORCH_FN(fused_activation_backward), not_differentiable());
}

}  // namespace warpnorm::ops

namespace warpnorm {

using ops::handle, ops::OptionalTensor, ops::Tensor;

Tensor relu(const Tensor& input) { return handle<ops::relu>("warpnorm::relu").call(input); }

Tensor gelu(const Tensor& input, std::string_view approximate) {
  return handle<ops::gelu>("warpnorm::gelu").call(input, approximate);
}

Tensor silu(const Tensor& input) { return handle<ops::silu>("warpnorm::silu").call(input); }

Tensor activation(const Tensor& input, std::string_view kind, const OptionalTensor& bias) {
  return handle<ops::activation>("warpnorm::activation").call(input, kind, bias);
}

Tensor gated_activation(const Tensor& gate, const OptionalTensor& up, std::string_view kind) {
  return handle<ops::gated_activation>("warpnorm::gated_activation").call(gate, up, kind);
}

Tensor swiglu(const Tensor& gate, const OptionalTensor& up) {
  return handle<ops::swiglu>("warpnorm::swiglu").call(gate, up);
}

Tensor geglu(const Tensor& gate, const OptionalTensor& up, std::string_view approximate) {
  return handle<ops::geglu>("warpnorm::geglu").call(gate, up, approximate);
}

}  // namespace warpnorm
