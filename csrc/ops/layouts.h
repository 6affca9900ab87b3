// From tensors of any layout to the operands of core/operands.h.
#pragma once

#include "ops/geometry.h"

namespace warpnorm::ops {

// How many of the last dimensions lie contiguously.
int64_t contiguous_dims(const Tensor& tensor);

// A tensor that already lies as a kernel expects.
Array array_of(const Tensor& tensor);

inline void describe_settings(Arguments& args, const Call& call) {
  args.step = call.step;
  args.activation = call.activation;
  (call.form == Form::Floored ? args.floor : args.eps) = call.eps;
  // The margin allows for the rounding of a kernel's inverse root.
  const double margin = call.input().scalar_type() == at::kDouble ? 1e-15 : 5e-7;
  if (args.floor.wide > 0) args.floored_rstd = (1 - margin) / std::sqrt(call.eps);
  std::ranges::copy(call.options, args.options);
}

// Describes tensors to one kernel call. Those that kernels cannot address in place are copied, and
// the copies live as long as this does.
class Layouts {
 public:
  Array array(const Tensor& tensor, at::MemoryFormat format = at::MemoryFormat::Contiguous);
  // The last `dims` dimensions make a row.
  Rows rows(const Tensor& tensor, int64_t dims);

  // For tensors that the kernel writes. Call write_back() after it.
  Array writable_array(const Tensor& tensor);
  Rows writable_rows(const Tensor& tensor, int64_t dims);
  void write_back() const;

  // Fills in what all families' arguments share. read(tensor, extent) and write(tensor) describe
  // the operands that have rows.
  void describe(Arguments& args, const Call& call, const Launch& launch, const auto& read,
                const auto& write) {
    describe_settings(args, call);
    args.types = launch.types;
    args.stats = array(launch.stats).data;
    const auto& slots = call.declaration().operands;
    const auto has_rows = [](Extent extent) {
      return extent == Extent::Element || extent == Extent::Sample;
    };
    for (int slot = 0; slot < kReads; ++slot) {
      const Tensor& tensor = call.operands[slot];
      if (!tensor.defined()) continue;
      const Extent extent = slot < kOperands ? slots[slot].extent : Extent::Element;
      args.reads[slot] = has_rows(extent) ? Rows{read(tensor, extent)} : Rows{array(tensor)};
      args.reads[slot].extent = extent;
    }
    for (int slot = 0; slot < kGradients; ++slot) {
      const Tensor& tensor = launch.writes[slot];
      if (!tensor.defined()) continue;
      const Extent extent = launch.backward ? slots[slot].extent : Extent::Element;
      args.writes[slot] = has_rows(extent) ? Rows{write(tensor)} : Rows{array_of(tensor)};
      args.writes[slot].extent = extent;
    }
  }

 private:
  c10::SmallVector<Tensor, 2> copies_;
  c10::SmallVector<std::pair<Tensor, Tensor>, 2> pending_;  // Destination and copy.
};

}  // namespace warpnorm::ops
