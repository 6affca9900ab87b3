// The test process's side: CPU tensors live in the arena, and each kernel is a call to the guest.
#include <c10/core/CPUAllocator.h>
#include <unistd.h>

#include <bit>
#include <cstring>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "arm_runner/arena.h"
#include "core/backend.h"
#include "core/loss.h"

namespace {

// Never destroyed, since tensors outlive this library's destructors.
struct State {
  std::mutex mutex;
  char* arena = nullptr;
  int requests = -1, replies = -1;
  size_t used = kArgumentBytes;
  std::unordered_map<void*, size_t> sizes;
  std::unordered_map<size_t, std::vector<void*>> spare;
}& state = *new State;

// Sizes are rounded up to a power of two, and a freed block waits for another of its size.
struct ArenaAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    const std::scoped_lock lock(state.mutex);
    const size_t size = std::bit_ceil(std::max<size_t>(bytes, 64));
    std::vector<void*>& spare = state.spare[size];
    if (spare.empty()) {
      TORCH_CHECK(size <= kArenaBytes - state.used, "the arena cannot allocate memory");
      spare.push_back(state.arena + std::exchange(state.used, state.used + size));
      state.sizes[spare.back()] = size;
    }
    void* block = spare.back();
    spare.pop_back();
    return {block, block, release, c10::kCPU};
  }
  static void release(void* block) {
    const std::scoped_lock lock(state.mutex);
    state.spare[state.sizes[block]].push_back(block);
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

// Converts to the entry of Kernels at Index, whatever struct that one takes.
template <uint8_t Index>
struct Remote {
  template <typename Arguments>
  using Kernel = void (*)(const Arguments&, warpnorm::Runtime&);

  template <typename Arguments>
  constexpr operator Kernel<Arguments>() const {
    static_assert(sizeof(Arguments) <= kArgumentBytes);
    return [](const Arguments& arguments, warpnorm::Runtime&) {
      const std::scoped_lock lock(state.mutex);
      std::memcpy(state.arena, &arguments, sizeof arguments);
      Request request{Index, arguments.types.narrowest == warpnorm::DType::BFloat16};
      if (write(state.requests, &request, sizeof request) != sizeof request ||
          read(state.replies, &request, sizeof request) != sizeof request) {
        throw std::runtime_error("the Arm process has ended");
      }
    };
  }
};

template <size_t... Index>
constexpr warpnorm::Kernels remote_kernels(std::index_sequence<Index...>) {
  return {Remote<Index>{}...};
}

}  // namespace

extern "C" {

extern const warpnorm::Kernels warpnorm_kernels_arm =
    remote_kernels(std::make_index_sequence<sizeof(warpnorm::Kernels) / sizeof(void*)>{});

void attach(int memory, int requests, int replies) {
  state.arena = map_arena(memory);
  state.requests = requests;
  state.replies = replies;
  c10::SetCPUAllocator(new ArenaAllocator, /*priority=*/1);
}
}
