// The CUDA runtime's part: the device's attributes, and launches within CUDA's limits.
#include <cstring>
#include <map>
#include <stdexcept>

#include "emulator.h"

namespace host_runner {
namespace {

constexpr size_t kSharedCapacity = 256 * 1024, kDefaultSharedBytes = 48 * 1024;

std::map<std::pair<int, const void*>, size_t> raised_limits;  // By device and kernel.
void (*observer)(const Record*);

bool within_limits(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes) {
  const auto raised = raised_limits.find({settings.index, kernel});
  const size_t threads = size_t{block.x} * block.y;
  return grid.x >= 1 && grid.x <= unsigned(settings.max_blocks) && grid.y == 1 && grid.z == 1 &&
         threads >= 1 && threads <= 1024 && block.z == 1 &&
         shared_bytes <= (raised == raised_limits.end() ? kDefaultSharedBytes : raised->second);
}

bool is_poison(const unsigned char* begin, size_t bytes) {
  return *begin == kPoison && std::memcmp(begin, begin + 1, bytes - 1) == 0;
}

}  // namespace

Settings settings;
Record record;
alignas(16) unsigned char shared[kSharedCapacity];

cudaError_t allow_shared_bytes(const void* kernel, int bytes) {
  if (bytes > settings.shared_bytes) return cudaErrorInvalidValue;
  raised_limits[{settings.index, kernel}] = bytes;
  return cudaSuccess;
}

cudaError_t run_grid(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes,
                     const std::function<void()>& thread) {
  if (!within_limits(kernel, grid, block, shared_bytes)) return cudaErrorInvalidConfiguration;
  blockDim = block;
  blockIdx = {};
  std::memset(shared, kPoison, kSharedCapacity);
  const auto run = [&](const std::vector<int>& blocks) {
    record = {kernel, grid.x, block.x, block.y, static_cast<int64_t>(shared_bytes)};
    for (int index : blocks) {
      blockIdx.x = index;
      std::memset(shared, kPoison, shared_bytes);
      run_block(thread);
    }
    return record;
  };
  if (settings.sample) {  // One end of a grid may be ragged, and some grids run backwards.
    const Record first = run({0}), last = run({static_cast<int>(grid.x - 1)});
    record = first.data_bytes >= last.data_bytes ? first : last;
  } else {
    run(schedule(grid.x));
  }
  if (!is_poison(shared + shared_bytes, kSharedCapacity - shared_bytes)) {
    throw std::runtime_error("host runner: write past the end of shared memory");
  }
  if (observer) observer(&record);
  return cudaSuccess;
}

}  // namespace host_runner

extern "C" {

[[gnu::visibility("default")]] void host_runner_configure(const host_runner::Settings* settings) {
  host_runner::settings = *settings;
}

[[gnu::visibility("default")]] void host_runner_observe(void (*f)(const host_runner::Record*)) {
  host_runner::observer = f;
}

// Hidden, so that torch's real runtime is neither used nor displaced.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const auto& settings = host_runner::settings;
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount:
      *value = settings.multiprocessors;
      return cudaSuccess;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      *value = settings.shared_bytes;
      return cudaSuccess;
    case cudaDevAttrMaxGridDimX:
      *value = settings.max_blocks;
      return cudaSuccess;
    default:
      return cudaErrorInvalidValue;
  }
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t) { return "outside the device's limits"; }

}  // extern "C"
