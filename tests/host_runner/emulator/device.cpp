#include "emulator/device.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <random>

#include "emulator/block.h"
#include "emulator/memory.h"

namespace host_runner {
namespace {

constexpr int kDefaultSharedBytes = 48 * 1024;

std::map<std::pair<int, const Kernel*>, int> raised_limits;  // By device and kernel.

bool within_limits(const Kernel& kernel, Extent grid, Extent shape, int64_t shared_bytes) {
  const auto raised = raised_limits.find({settings.index, &kernel});
  const int limit = raised == raised_limits.end() ? kDefaultSharedBytes : raised->second;
  return grid.count() >= 1 && int64_t{grid.x} <= settings.max_blocks &&
         std::max(grid.y, grid.z) < 65536 && shape.count() >= 1 &&
         shape.count() <= std::min(kernel.max_threads, kMaxThreads) && shape.z <= 64 &&
         shared_bytes <= limit;
}

}  // namespace

Settings settings;
Record record;
void (*observer)(const Record*);

std::vector<int> schedule(int count, int seed) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (settings.order == Order::Reverse) std::ranges::reverse(order);
  if (settings.order == Order::Shuffled) {
    std::ranges::shuffle(order, std::minstd_rand(1 + count + 7919u * seed));
  }
  return order;
}

bool allow_shared_bytes(const Kernel& kernel, int bytes) {
  bytes += kernel.static_shared_bytes;
  if (bytes > settings.shared_bytes) return false;
  raised_limits[{settings.index, &kernel}] = bytes;
  return true;
}

bool launch(const Kernel& kernel, Extent grid, Extent shape, int64_t shared_bytes,
            void** arguments) {
  shared_bytes += kernel.static_shared_bytes;
  if (!within_limits(kernel, grid, shape, shared_bytes)) return false;
  const auto& parameters = begin_launch(kernel, arguments);
  prepare_blocks(kernel, grid, shape, shared_bytes);
  const auto run = [&](const std::vector<int>& blocks) {
    record = {kernel.name.c_str(), parameters.data(), std::ssize(parameters), grid.count(), shape.x,
              shape.y * shape.z,   shared_bytes};
    for (int index : blocks) run_block(index);
    return record;
  };
  if (settings.sample) {  // One end of a grid may be ragged, and some grids run backwards.
    const Record first = run({0}), last = run({static_cast<int>(grid.count() - 1)});
    record = first.data_bytes >= last.data_bytes ? first : last;
  } else {
    run(schedule(grid.count(), 0));
  }
  if (observer) observer(&record);
  return true;
}

}  // namespace host_runner
