// Rotary embedding over the last dimension, alone or after an RMSNorm.
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <numeric>

#include "ops/allocation.h"
#include "ops/checks.h"
#include "ops/layouts.h"
#include "ops/plain.h"
#include "ops/runtime.h"

namespace warpnorm::ops {
namespace {

c10::SymInt angles_of(const Call& call) { return call.operands[Cos::slot].sym_size(-1); }
bool is_transposed(const Call& call) {
  return call.step == kStep<Rotary> && call.options[kTransposed] != 0;
}

// ---- Laying tensors before the kernels ----

// Numbers the rows of all a call's tensors alike, in the order in which the leader has them in
// memory. Dimensions are counted from the end, so that a tensor that broadcasts may lack some.
class RowGrid {
 public:
  // The dimensions along which `heads` varies come first, if it is given.
  RowGrid(const Tensor& leader, const Tensor& heads) : leader_(leader), order_(leader.dim() - 1) {
    std::iota(order_.begin(), order_.end(), -leader.dim());
    std::ranges::sort(order_, {}, [&](int64_t d) {
      const bool first = heads.defined() && varies(heads, d);
      return std::tuple(!first, first ? 0 : -leader.stride(d), d);
    });
  }

  void read(Rows& rows, const Tensor& tensor) {
    members_.push_back({&rows, contiguous_dims(tensor) > 0 ? tensor : tensor.contiguous(), false});
  }
  void write(Rows& rows, const Tensor& tensor) { members_.push_back({&rows, tensor, true}); }

  // Fills in each member's Rows: in place if that can be done, and otherwise for dense copies.
  void describe(Layouts& layouts) {
    if (describe_in_place()) return;
    at::DimVector shape(leader_.sizes()), order(order_);
    order.push_back(-1);
    for (const auto& [rows, tensor, written] : members_) {
      shape.back() = tensor.size(-1);
      const Tensor whole = tensor.expand(shape).permute(order);
      *rows = {written ? layouts.writable_array(whole) : layouts.array(whole),
               {shape.back()},
               {leader_.numel() / leader_.size(-1), 1}};
    }
  }

 private:
  struct Member {
    Rows* rows;
    Tensor tensor;
    bool written;

    int64_t stride(int64_t d) const { return varies(tensor, d) ? tensor.stride(d) : 0; }
  };

  static bool varies(const Tensor& tensor, int64_t d) {
    return -d <= tensor.dim() && tensor.size(d) != 1;
  }

  // Merges dimensions wherever all strides allow, and succeeds if at most three remain.
  bool describe_in_place() {
    int64_t sizes[3] = {1, 1, 1};
    int used = 0;
    for (auto d = order_.rbegin(); d != order_.rend(); ++d) {
      if (leader_.size(*d) == 1) continue;
      const auto continues = [&](const Member& each) {
        return each.stride(*d) == each.rows->strides[used - 1] * sizes[used - 1];
      };
      if (used == 0 || !std::ranges::all_of(members_, continues)) {
        if (used == 3) return false;
        for (const Member& each : members_) each.rows->strides[used] = each.stride(*d);
        ++used;
      }
      sizes[used - 1] *= leader_.size(*d);
    }
    for (const Member& each : members_) {
      if (contiguous_dims(each.tensor) == 0) return false;
      static_cast<Array&>(*each.rows) = array_of(each.tensor);
      std::copy_n(sizes, 2, each.rows->sizes);
    }
    return true;
  }

  const Tensor& leader_;
  at::DimVector order_;  // All dimensions but the last, outermost first.
  c10::SmallVector<Member, 6> members_;
};

// `result` is the output, or the input's gradient. Backward may lack either of its two.
void run_rotary_kernel(const Call& call, Types types, const Tensor& result,
                       const Tensor& grad_weight = {}) {
  const Tensor& input = call.input();
  RotaryArguments args;
  describe_settings(args, call);
  args.types = types;
  args.width = input.size(-1);
  args.rows = input.numel() / args.width;
  args.angles = angles_of(call).expect_int();
  args.inverse_width = 1 / static_cast<double>(args.width);
  args.interleaved = call.form == Form::Pairs;

  RowGrid grid(result.defined() ? result : input, grad_weight);
  for (const int slot : {kInput, HeadWeight::slot, Cos::slot, Sin::slot, kGradOutput}) {
    const Tensor& operand = call.operands[slot];
    if (operand.defined() && operand.numel() != 0) grid.read(args.reads[slot], operand);
  }
  if (result.defined()) grid.write(args.writes[kOutput], result);
  Layouts layouts;
  grid.describe(layouts);
  args.reads[HeadWeight::slot].extent = HeadWeight::extent;
  args.reads[Cos::slot].extent = args.reads[Sin::slot].extent = Extent::Angle;
  if (grad_weight.defined()) {
    args.heads = grad_weight.numel() / args.width;
    args.writes[HeadWeight::slot] = {array_of(grad_weight)};
    args.writes[HeadWeight::slot].extent = HeadWeight::extent;
  }
  run_kernel(&Kernels::rotary, call.operands[kGradOutput].defined(), args, input);
  layouts.write_back();
}

// ---- On whole tensors ----

// Of the columns that have an angle.
Tensor turned(const Tensor& x, Form form) {
  const c10::SymInt width = x.sym_size(-1);
  if (form == Form::Halves) {
    return at::cat({-x.slice_symint(-1, width / 2, width), x.slice_symint(-1, 0, width / 2)}, -1);
  }
  return at::stack({-x.slice_symint(-1, 1, width, 2), x.slice_symint(-1, 0, width, 2)}, -1)
      .reshape_as(x);
}

// What a call turns: its input, or the norm of it.
Tensor before_turning(const Call& call, const auto& at) {
  Tensor x = at.read(Input{});
  if (call.step == kStep<Rotary>) return x;
  return RotaryNorm::finish(at, plain::normalise(x, -1, /*centered=*/false, call.eps).xhat);
}

// Sums `terms` over the dimensions along which `total` broadcasts. It folds them in half again and
// again, since the order of torch's own sum depends on the number of threads.
void sum_into(const Tensor& total, Tensor terms) {
  for (int64_t d = -terms.dim(); d < -1; ++d) {
    if (-d <= total.dim() && total.size(d) != 1) continue;
    for (int64_t size = terms.size(d); size > 1; size = terms.size(d)) {
      const int64_t kept = size - size / 2;
      terms.narrow(d, 0, size / 2).add_(terms.narrow(d, kept, size / 2));
      terms = terms.narrow(d, 0, kept);
    }
  }
  total.copy_(terms.view(total.sizes()));
}

// Few models learn their angles, so these gradients have no kernel.
void write_angle_gradients(Call call, const Launch& launch) {
  const Tensor &grad_cos = launch.writes[Cos::slot], &grad_sin = launch.writes[Sin::slot];
  call.options[kRoundBeforeScale] = 0;  // In backward, rounding counts as the identity.
  plain::with_at(call, launch.types, [&](const auto& at) {
    Tensor x = before_turning(call, at).slice_symint(-1, 0, angles_of(call));
    Tensor grad = at.read(GradOutput{}).slice_symint(-1, 0, angles_of(call));
    if (is_transposed(call)) std::swap(x, grad);
    if (grad_cos.defined()) sum_into(grad_cos, grad * x);
    if (grad_sin.defined()) sum_into(grad_sin, grad * turned(x, call.form));
  });
}

class RotaryGeometry final : public Geometry {
  c10::SymIntArrayRef check(const Call& call) const override {
    const Tensor &input = call.input(), &cos = call.operands[Cos::slot];
    const Tensor& sin = call.operands[Sin::slot];
    check_form(call, Form::Halves, Form::Pairs);
    for (const int slot : {kInput, Cos::slot, Sin::slot}) {
      const char* name = call.declaration().operands[slot].name;
      TORCH_CHECK(call.operands[slot].defined(), "warpnorm: ", name, " must be a tensor");
      check_dense(name, call.operands[slot]);
      TORCH_CHECK(call.operands[slot].dim() > 0, "warpnorm: ", name,
                  " must have at least one dimension");
    }
    TORCH_CHECK(cos.sym_size(-1) == sin.sym_size(-1),
                "warpnorm: cos and sin must have the same last dimension, but have shapes ",
                cos.sym_sizes(), " and ", sin.sym_sizes());
    TORCH_CHECK(angles_of(call) % 2 == 0 && angles_of(call) <= input.sym_size(-1),
                "warpnorm: cos and sin need a value for each column that turns, so their last "
                "dimension must be even and at most the input's, but cos has shape ",
                cos.sym_sizes(), " and input ", input.sym_sizes());
    return input.sym_sizes().slice(input.dim() - 1);
  }

  c10::SymDimVector stats_shape(const Call& /*call*/) const override { return {}; }

  // A gradient keeps its order of dimensions only if the kernel can write that in place.
  Tensor allocate_element(const Call& call, ScalarType dtype) const override {
    const Tensor& input = call.input();
    if (input.sym_stride(-1) == 1) return allocate_like(input, dtype);
    return allocate(input, input.sym_sizes(), dtype);
  }

  // As torch lays out a product, or where columns pass through, a concatenation.
  Tensor allocate_output(const Call& call) const override {
    const Tensor& input = call.input();
    if (is_transposed(call)) return allocate_element(call, call.dtype);
    if (angles_of(call) == input.sym_size(-1)) return allocate_like(input, call.dtype);
    return allocate(input, input.sym_sizes(), call.dtype, memory_format(input));
  }

  void launch(const Call& call, const Launch& launch) const override {
    if (!launch.backward) return run_rotary_kernel(call, launch.types, launch.writes[kOutput]);
    const Tensor &grad_input = launch.writes[kInput],
                 &grad_weight = launch.writes[HeadWeight::slot];
    if (grad_input.defined() || grad_weight.defined()) {
      run_rotary_kernel(call.step == kStep<Rotary> ? transpose_of(call) : call, launch.types,
                        grad_input, grad_weight);
    }
    if (launch.writes[Cos::slot].defined() || launch.writes[Sin::slot].defined()) {
      write_angle_gradients(call, launch);
    }
  }

  Results plain(const Call& call, Types types, bool /*summed*/) const override {
    Tensor y;
    plain::with_at(call, types, [&]<typename At>(const At& at) {
      using M = typename At::Math;
      const c10::SymInt angles = angles_of(call), width = call.input().sym_size(-1);
      const auto turn = [&](const Tensor& x) { return turned(x, call.form); };
      const Tensor whole = before_turning(call, at), x = whole.slice_symint(-1, 0, angles);
      y = is_transposed(call) ? Rotary::transposed<M>(x, at.read(Cos{}), at.read(Sin{}), turn)
                              : Rotary::forward<M>(x, at.read(Cos{}), at.read(Sin{}), turn);
      if (angles != width) y = at::cat({y, whole.slice_symint(-1, angles, width)}, -1);
    });
    return {y.to(call.dtype)};
  }
};

}  // namespace

const Geometry& rotary_geometry() {
  static const RotaryGeometry geometry;
  return geometry;
}

Call transpose_of(Call call) {
  call.operands[kInput] = std::exchange(call.operands[kGradOutput], {});
  call.options[kTransposed] = is_transposed(call) ? 0 : 1;
  return call;
}

}  // namespace warpnorm::ops
