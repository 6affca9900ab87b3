// Serves CPU tensors with the CUDA kernels. Before each call it tells the emulator which memory
// the kernels may read and write, and poisons what they must write.
#include "core/backend.h"

#include <cstring>
#include <mutex>
#include <stdexcept>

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

void declare(Role role, const Rows& rows, const auto& shape) {
  if (!rows.data) return;
  const int64_t size = size_of(rows.dtype);
  allow(rows.data, (rows.offset(shape.rows - 1) + shape.width) * size, Use::Data, role);
  for (int64_t row = 0; role == kWrite && row < shape.rows; ++row) {
    poison(static_cast<char*>(rows.data) + rows.offset(row) * size, shape.width * size);
  }
}

Array stats_of(const auto& args) {
  return {const_cast<void*>(args.stats),
          args.types.narrowest == DType::Float64 ? DType::Float64 : DType::Float32};
}

int64_t stats_size(const ChannelNorm& args) {
  return 4 * (args.reduction == Reduction::Group ? args.samples * args.groups : args.channels);
}

void declare(const RowForward& args) {
  for (auto& rows : {args.input, args.residual}) declare(kRead, rows, args);
  for (auto& array : {args.output, args.summed}) {
    declare(kWrite, array, args.rows * args.width, Use::Data);
  }
  for (auto& array : {args.weight, args.bias}) declare(kRead, array, args.width);
  declare(kWrite, stats_of(args), args.rows * row_stats_size(args.centered));
}

void declare(const RowBackward& args) {
  for (auto& rows : {args.input, args.grad_output, args.grad_summed}) declare(kRead, rows, args);
  for (auto& array : {args.grad_input, args.grad_cast}) {
    declare(kWrite, array, args.rows * args.width, Use::Data);
  }
  declare(kRead, args.weight, args.width);
  declare(kRead, stats_of(args), args.rows * row_stats_size(args.centered));
  for (auto& array : {args.grad_weight, args.grad_bias}) declare(kWrite, array, args.width);
}

void declare(const ChannelForward& args) {
  const int64_t elements = args.samples * args.channels * args.positions;
  declare(kRead, args.input, elements, Use::Data);
  declare(kWrite, args.output, elements, Use::Data);
  for (auto& array : {args.weight, args.bias, args.mean, args.variance}) {
    declare(kRead, array, args.channels);
  }
  declare(kWrite, stats_of(args), stats_size(args));
}

void declare(const ChannelBackward& args) {
  const int64_t elements = args.samples * args.channels * args.positions;
  for (auto& array : {args.input, args.grad_output}) declare(kRead, array, elements, Use::Data);
  declare(kWrite, args.grad_input, elements, Use::Data);
  for (auto& array : {args.weight, args.bias}) declare(kRead, array, args.channels);
  declare(kRead, stats_of(args), stats_size(args));
  for (auto& array : {args.grad_weight, args.grad_bias}) declare(kWrite, array, args.channels);
}

void declare(const RunningUpdate& args) {
  declare(kRead, stats_of(args), 4 * args.samples * args.channels);
  for (auto& array : {args.mean, args.variance}) {
    allow(array.data, args.channels * size_of(array.dtype), Use::Other, kWrite);
  }
}

void declare(const PointwiseForward& args) {
  for (auto& rows : {args.input, args.up}) declare(kRead, rows, args);
  declare(kWrite, args.output, args);
  declare(kRead, args.bias, args.width);
}

void declare(const PointwiseBackward& args) {
  for (auto& rows : {args.input, args.up, args.grad_output}) declare(kRead, rows, args);
  for (auto& rows : {args.grad_input, args.grad_up}) declare(kWrite, rows, args);
  declare(kRead, args.bias, args.width);
  declare(kWrite, args.grad_bias, args.width);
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

template <auto Entry, typename Args>
void emulate(const Args& args, Runtime& host) {
  const std::lock_guard lock(one_call_at_a_time);
  forget_allowances();
  declare(args);
  EmulatedRuntime runtime(host);
  (cuda::kernels.*Entry)(args, runtime);
}

}  // namespace

extern "C" [[gnu::visibility("default")]] const Kernels warpnorm_kernels_host_runner = {
    .row_forward = emulate<&Kernels::row_forward>,
    .row_backward = emulate<&Kernels::row_backward>,
    .channel_forward = emulate<&Kernels::channel_forward>,
    .channel_backward = emulate<&Kernels::channel_backward>,
    .running_update = emulate<&Kernels::running_update>,
    .pointwise_forward = emulate<&Kernels::pointwise_forward>,
    .pointwise_backward = emulate<&Kernels::pointwise_backward>,
};

}  // namespace host_runner
