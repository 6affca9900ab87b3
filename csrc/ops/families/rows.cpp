// Norms over the last `size` dimensions.
#include <ATen/ops/ones_like.h>

#include <numeric>

#include "ops/allocation.h"
#include "ops/fused.h"
#include "ops/layouts.h"
#include "ops/plain.h"
#include "ops/runtime.h"

namespace warpnorm::ops {
namespace {

// Finds how rows share the values of the Sample operands, which all have one shape.
void find_samples(RowArguments& args, const Tensor& input, const Tensor& operand, int64_t dims) {
  bool ended = false;
  for (int64_t d = -dims - 1; d >= -operand.dim(); --d) {
    if (operand.size(d) > 1) {
      TORCH_CHECK(!ended, "warpnorm: shape ", operand.sizes(), " broadcasts between its samples");
      args.samples *= operand.size(d);
    } else if (args.samples == 1) {
      args.run *= input.size(d);
    } else {
      ended |= input.size(d) > 1;
    }
  }
  args.sample_per_row = args.samples == args.rows;
  if (args.sample_per_row) args.samples = 1;
}

template <typename Step>
Results plain_quantized(const Tensor& y, at::IntArrayRef dims, ScalarType dtype, Tensor summed) {
  const DType code = dtype_of(dtype);
  const Tensor peak = y.sym_numel() == 0 ? y.sum(dims, true) : y.abs().amax(dims, /*keepdim=*/true);
  const Tensor scale = Step::template scale_of<plain::Math<float>>(peak, code);
  const Tensor scaled = y / scale;
  return {(code == DType::Int8 ? scaled.round() : scaled).to(dtype), std::move(summed),
          scale.flatten(-std::ssize(dims))};
}

// 1 where forward's kernel kept an element, and 0 elsewhere. Only it knows a DTensor's mask.
Tensor kept_by_kernel(Call call) {
  const Tensor ones = at::ones_like(call.input().detach(), {}, at::MemoryFormat::Contiguous);
  for (int slot = 0; slot < kReads; ++slot) {
    if (slot != call.declaration().key) call.operands[slot] = slot == kInput ? ones : Tensor();
  }
  call.options[kKeepScale] = 1;
  call.dtype = ones.scalar_type();
  return plain::widen(dispatch_forward(call, false).summed);
}

class RowGeometry final : public Geometry {
  c10::SymIntArrayRef check(const Call& call) const override {
    const Tensor& input = call.input();
    const int64_t dims = call.size.expect_int();
    TORCH_CHECK(dims >= 1 && dims <= input.dim(), "warpnorm: cannot normalise over ", dims,
                " dimensions of input of shape ", input.sym_sizes());
    check_centering(call);
    return input.sym_sizes().slice(input.dim() - dims);
  }

  c10::SymDimVector stats_shape(const Call& call) const override {
    const c10::SymIntArrayRef sizes = call.input().sym_sizes();
    c10::SymDimVector shape(sizes.begin(), sizes.end() - call.size.expect_int());
    shape.emplace_back(row_stats_size(call.centered()));
    return shape;
  }

  Tensor allocate_element(const Call& call, ScalarType dtype) const override {
    return allocate(call.input(), call.input().sym_sizes(), dtype);
  }

  void launch(const Call& call, const Launch& launch) const override {
    const Tensor& input = call.input();
    const int64_t dims = call.size.expect_int();
    RowArguments args;
    args.width = c10::multiply_integers(input.sizes().slice(input.dim() - dims));
    args.rows = input.numel() / args.width;
    args.inverse_width = 1 / static_cast<double>(args.width);
    args.centered = call.centered();
    Layouts layouts;
    const Tensor* sample = nullptr;
    const auto read = [&](const Tensor& tensor, Extent extent) {
      if (extent != Extent::Sample) return layouts.rows(tensor, dims);
      sample = &tensor;
      return layouts.rows(tensor.expand(input.sizes()), dims);
    };
    layouts.describe(args, call, launch, read, array_of);
    if (sample && launch.backward) find_samples(args, input, *sample, dims);
    run_kernel(&Kernels::rows, launch.backward, args, input);
  }

  Results plain(const Call& call, Types types, bool summed) const override {
    at::DimVector dims(call.size.expect_int());
    std::iota(dims.begin(), dims.end(), -std::ssize(dims));
    Results results;
    visit_step<Family::Rows>(call.step, [&]<typename Step>(Step) {
      plain::with_at(call, types, [&](auto& at) {
        if constexpr (Step::kSums) {
          if (call.sums() && !summed) {
            at.operands[kInput] = results.summed = Step::sum(at).to(call.summed_dtype());
          }
        }
        const Tensor xhat = plain::normalise(Step::source(at), dims, call.centered(),
                                             at.args.eps.wide, at.args.floor.wide)
                                .xhat;
        const Tensor y = Step::finish(at, xhat);
        if constexpr (Step::kQuantizes) {
          results = plain_quantized<Step>(y, dims, call.dtype, results.summed);
        } else {
          results.output = y.to(call.dtype);
        }
      });
    });
    return results;
  }
};

}  // namespace

const Geometry& row_geometry() {
  static const RowGeometry geometry;
  return geometry;
}

Gradients plain_sum_backward(const Call& call, const Tensor& grad) {
  Gradients gradients;
  visit_step<Family::Rows>(call.step, [&]<typename Step>(Step) {
    if constexpr (Step::kSums) {
      plain::with_at(call, {}, [&](auto& at) {
        if (call.draws()) at.drawn = kept_by_kernel(call);
        Step::source_backward(at, grad);
        gradients = at.gradients;
      });
    }
  });
  return gradients;
}

}  // namespace warpnorm::ops
