// Serves CPU tensors with the CUDA kernels. Before each call it tells the emulator which memory
// the kernels may read and write, and poisons what they must write.
#include "core/backend.h"

#include <cstring>
#include <mutex>
#include <stdexcept>

#include "core/loss.h"
#include "emulator/device.h"
#include "emulator/memory.h"

namespace host_runner {
namespace {

using namespace warpnorm;

enum Role : bool { kRead, kWrite };

void poison(void* data, int64_t bytes) {
  if (data && !settings.sample) std::memset(data, kPoison, bytes);
}

void declare(Role role, const Array& array, int64_t elements, Use use = Use::Other) {
  allow(array.data, elements * size_of(array.dtype), use, role);
  if (role == kWrite) poison(array.data, elements * size_of(array.dtype));
}

void declare_rows(Role role, const Rows& rows, int64_t count, int64_t width) {
  const int64_t size = size_of(rows.dtype);
  const Use use = rows.extent == warpnorm::Extent::Element ? Use::Data : Use::Other;
  allow(rows.data, (rows.offset(count - 1) + width) * size, use, role);
  for (int64_t row = 0; role == kWrite && row < count; ++row) {
    poison(static_cast<char*>(rows.data) + rows.offset(row) * size, width * size);
  }
}

Array stats_of(const auto& args) {
  return {const_cast<void*>(args.stats),
          args.types.narrowest == DType::Float64 ? DType::Float64 : DType::Float32};
}

// Declares every operand by its extent. with_rows(role, slot, operand) is for those that have rows.
void declare(const Arguments& args, int64_t columns, int64_t stats, const auto& with_rows) {
  const auto each = [&](Role role, const auto& operands) {
    for (int slot = 0; slot < std::ssize(operands); ++slot) {
      const Rows& operand = operands[slot];
      if (!operand.data) continue;
      if (operand.extent == warpnorm::Extent::Column || operand.extent == warpnorm::Extent::Key) {
        declare(role, operand, operand.extent == warpnorm::Extent::Key ? 1 : columns);
      } else {
        with_rows(role, slot, operand);
      }
    }
  };
  each(kRead, args.reads);
  each(kWrite, args.writes);
  declare(args.reads[kGradOutput].data ? kRead : kWrite, stats_of(args), stats);
}

void declare(const RowArguments& args) {
  declare(args, args.width, args.rows * row_stats_size(args.centered),
          [&](Role role, int, const Rows& operand) {
            if (role == kRead) return declare_rows(role, operand, args.rows, args.width);
            const bool summed = args.sums_gradient(operand.extent);
            declare(role, operand, (summed ? args.samples : args.rows) * args.width,
                    summed ? Use::Other : Use::Data);
          });
}

void declare_dense(const auto& args, int64_t stats) {
  declare(args, args.channels, stats, [&](Role role, int, const Array& operand) {
    declare(role, operand, args.samples * args.channels * args.positions, Use::Data);
  });
}

void declare(const ChannelsFirstArguments& args) {
  declare_dense(args, args.samples * row_stats_size(args.centered) * args.positions);
}

void declare_running(const RunningUpdate& args) {
  for (auto& array : {args.mean, args.variance}) {
    allow(array.data, args.channels * size_of(array.dtype), Use::Other, kWrite);
  }
}

void declare(const ChannelArguments& args) {
  if (args.running.mean.data) declare_running(args.running);
  declare_dense(args, 4 * args.groups * (args.reduction == Reduction::Group ? args.samples : 1));
}

void declare(const PointwiseArguments& args) {
  declare(args, args.width, 0, [&](Role role, int slot, const Rows& operand) {
    const bool of_input = slot == kInput && (role == kRead || args.reads[kGradOutput].data);
    declare_rows(role, operand, args.rows, args.paired && of_input ? 2 * args.width : args.width);
  });
}

void declare(const RotaryArguments& args) {
  declare(args, args.width, 0, [&](Role role, int slot, const Rows& operand) {
    if (role == kWrite && slot != kOutput) return declare(role, operand, args.heads * args.width);
    const bool angle = operand.extent == warpnorm::Extent::Angle;
    declare_rows(role, operand, args.rows, angle ? args.angles : args.width);
  });
}

void declare(const RunningUpdate& args) {
  declare(kRead, stats_of(args), 4 * args.samples * args.channels);
  declare_running(args);
}

void declare(const LossArguments& args) {
  const DType accumulator = stats_of(args).dtype;
  const auto array = [](const void* data, DType dtype) {
    return Array{const_cast<void*>(data), dtype};
  };
  declare(kRead, array(args.targets, DType::Int64), args.rows);
  declare(args.losses ? kWrite : kRead, stats_of(args), args.rows * kLossStats);
  if (args.grad_logits.data == args.logits.data) {  // Without the poison.
    allow(args.logits.data, args.rows * args.classes * size_of(args.logits.dtype), Use::Data,
          kWrite);
  } else {
    declare_rows(kRead, {args.logits, {args.stride}}, args.rows, args.classes);
    if (!args.losses) declare(kWrite, args.grad_logits, args.rows * args.classes, Use::Data);
  }
  if (args.losses) return declare(kWrite, array(args.losses, accumulator), args.rows);
  declare(kRead, array(args.grad_losses, accumulator), (args.rows - 1) * args.grad_stride + 1);
}

class EmulatedRuntime final : public Runtime {
 public:
  explicit EmulatedRuntime(Runtime& host) : host_(host) { device = settings.index; }

  void* scratch(int64_t bytes) override {
    void* data = host_.scratch(bytes);
    allow(data, bytes, Use::Scratch, kWrite);
    poison(data, bytes);
    return data;
  }
  void parallel_for(int64_t, int64_t, Task, const void*) override {
    throw std::logic_error("host runner: CUDA kernels have no CPU threads");
  }

 private:
  Runtime& host_;
};

std::mutex one_call_at_a_time;

template <typename Args>
void emulate(void (*kernel)(const Args&, Runtime&), const Args& args, Runtime& host) {
  const std::lock_guard lock(one_call_at_a_time);
  forget_allowances();
  declare(args);
  EmulatedRuntime runtime(host);
  kernel(args, runtime);
}

template <auto Family>
constexpr std::remove_cvref_t<decltype(cuda::kernels.*Family)> kEmulated = {
    [](const auto& args, Runtime& host) { emulate((cuda::kernels.*Family).forward, args, host); },
    [](const auto& args, Runtime& host) { emulate((cuda::kernels.*Family).backward, args, host); }};

}  // namespace

extern "C" [[gnu::visibility("default")]] const Kernels warpnorm_kernels_host_runner = {
    kEmulated<&Kernels::rows>,
    kEmulated<&Kernels::channels_first>,
    kEmulated<&Kernels::channels>,
    kEmulated<&Kernels::pointwise>,
    [](const auto& args, Runtime& host) { emulate(cuda::kernels.running_update, args, host); },
    kEmulated<&Kernels::rotary>,
    kEmulated<&Kernels::loss>};

}  // namespace host_runner
