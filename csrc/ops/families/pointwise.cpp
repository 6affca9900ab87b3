// Activations, gated or not.
#include <numeric>

#include "ops/allocation.h"
#include "ops/layouts.h"
#include "ops/plain.h"
#include "ops/runtime.h"

namespace warpnorm::ops {
namespace {

bool is_packed(const Call& call) { return call.form != Form::Apart; }

bool has_column(const Call& call) {
  return call.operands[kPartner].defined() &&
         call.declaration().operands[kPartner].extent == Extent::Column;
}

// Sees a call's tensors as rows that are as long as their layouts allow.
class RowView {
 public:
  RowView(const Call& call, const Tensor& leader) {
    if (is_packed(call) || has_column(call)) return;  // The last dimension has a meaning.
    if (!leader.is_contiguous()) {
      order_.resize(leader.dim());
      std::iota(order_.begin(), order_.end(), 0);
      std::ranges::stable_sort(order_, std::greater(), [&](int64_t d) { return leader.stride(d); });
    }
    dims = leader.dim();
    for (const Tensor& other : call.operands) {
      if (other.defined()) dims = std::min(dims, contiguous_dims(ordered(other)));
    }
    if (dims == 0) dims = std::min<int64_t>(leader.dim(), 1);
  }

  Tensor ordered(const Tensor& tensor) const {
    return order_.empty() ? tensor : tensor.permute(order_);
  }

  int64_t dims = 1;

 private:
  at::DimVector order_;  // The leader's dimensions from outermost in memory to innermost.
};

Rows second_half(Rows packed, int64_t width) {
  packed.data = static_cast<char*>(packed.data) + width * size_of(packed.dtype);
  return packed;
}

double last_sloped(const Call& call) {
  const double limit = call.options[kLimit];
  if (kClampSlopesAtBound || std::isinf(limit)) return limit;
  if (call.input().scalar_type() == at::kDouble) return std::nextafter(limit, 0.0);
  return std::nextafter(static_cast<float>(limit), 0.0F);
}

class PointwiseGeometry final : public Geometry {
  c10::SymIntArrayRef check(const Call& call) const override {
    const Tensor& input = call.input();
    const bool gated = call.declaration().operands[kPartner].extent == Extent::Element;
    check_form(call, Form::Apart,
               call.step == kStep<ClampedActivation> ? Form::Pairs
               : gated                               ? Form::Halves
                                                     : Form::Apart);
    check_activation<PointwiseActivations>(call.activation);
    TORCH_CHECK(!gated || is_packed(call) != call.operands[kPartner].defined(),
                "warpnorm: up must be either packed into the gate or a tensor of its own");
    TORCH_CHECK(!is_packed(call) || (input.dim() > 0 && input.sym_size(-1) % 2 == 0),
                "warpnorm: a packed gate needs an even last dimension, but has shape ",
                input.sym_sizes());
    if (!has_column(call)) return {};
    TORCH_CHECK(input.dim() > 0, "warpnorm: a bias needs input with at least one dimension");
    return input.sym_sizes().slice(input.dim() - 1);
  }

  c10::SymDimVector stats_shape(const Call& /*call*/) const override { return {}; }

  c10::SymDimVector output_shape(const Call& call) const override {
    c10::SymDimVector shape(call.input().sym_sizes());
    if (is_packed(call)) shape.back() = shape.back() / 2;
    return shape;
  }

  Tensor allocate_element(const Call& call, ScalarType dtype) const override {
    return allocate_like(call.input(), dtype);
  }

  Tensor allocate_output(const Call& call) const override {
    if (!is_packed(call)) return allocate_like(call.input(), call.dtype);
    return allocate(call.input(), output_shape(call), call.dtype, memory_format(call.input()));
  }

  void launch(const Call& call, const Launch& launch) const override {
    const RowView view(call, launch.writes[0]);
    const Tensor input = view.ordered(call.input());
    const int64_t length = c10::multiply_integers(input.sizes().slice(input.dim() - view.dims));
    PointwiseArguments args;
    args.rows = input.numel() / length;
    args.width = is_packed(call) ? length / 2 : length;
    args.paired = call.form == Form::Pairs;
    Layouts layouts;
    layouts.describe(
        args, call, launch,
        [&](const Tensor& tensor, Extent) { return layouts.rows(view.ordered(tensor), view.dims); },
        [&](const Tensor& tensor) {
          return layouts.writable_rows(view.ordered(tensor), view.dims);
        });
    if (call.step == kStep<ClampedActivation>) args.options[kLastSloped] = last_sloped(call);
    if (call.form == Form::Halves) {
      args.reads[kPartner] = second_half(args.reads[kInput], args.width);
      if (launch.backward) args.writes[kPartner] = second_half(args.writes[kInput], args.width);
    }
    run_kernel(&Kernels::pointwise, launch.backward, args, call.input());
    layouts.write_back();
  }

  Results plain(const Call& call, Types types, bool /*summed*/) const override {
    Tensor y;
    visit_step<Family::Pointwise>(call.step, [&]<typename Step>(Step) {
      plain::with_at(call, types, [&]<typename At>(At& at) {
        Tensor x = at.read(Input{}), partner = at.read(typename Step::Partner{});
        if (is_packed(call)) {
          const c10::SymInt width = x.sym_size(-1) / 2;
          const bool pairs = call.form == Form::Pairs;
          x = pairs ? x.unflatten_symint(-1, {width, 2}) : x.unflatten_symint(-1, {2, width});
          partner = x.select(pairs ? -1 : -2, 1);
          x = x.select(pairs ? -1 : -2, 0);
        }
        y = Step::template forward<typename At::Math>(at.args, call.activation, x, partner);
      });
    });
    return {y.to(call.dtype)};
  }
};

}  // namespace

const Geometry& pointwise_geometry() {
  static const PointwiseGeometry geometry;
  return geometry;
}

}  // namespace warpnorm::ops
