// An emulated GPU: its limits, and launches within them. Blocks run one after another.
#pragma once

#include <cstdint>
#include <vector>

#include "emulator/program.h"

namespace host_runner {

// Of blocks and of a block's warps. In the first two a warp's lanes also take turns, each running
// as far as it can. In the last they run in step, which is many times quicker.
enum class Order { Forward, Reverse, Shuffled };

// Mirrored in gpu.py.
struct Settings {
  int index;  // Launch code caches what it learns of a device, so each set of limits has its own.
  int capability;  // 90 for sm_90.
  int multiprocessors;
  int shared_bytes;
  int max_blocks;
  Order order;
  int sample;  // Count only one full block of each grid, to see the plan for a huge tensor.
  int lean;    // Approximate instructions err as far as they may: toward zero if -1, away if 1.
};

// What one launch did. Mirrored in gpu.py.
struct Record {
  const char* kernel;
  const void* parameters;
  int64_t parameter_bytes;
  int64_t blocks, threads_x, threads_y, shared_bytes;
  int64_t data_bytes;       // Read from and written to full-size operands.
  int64_t scratch_bytes;    // The same for scratch memory.
  int64_t bytes_in_flight;  // Summed over threads: the most that each loaded before a use.
};

struct Extent {
  uint32_t x, y, z;

  int64_t count() const { return int64_t{x} * y * z; }
  Extent at(uint32_t index) const { return {index % x, index / x % y, index / x / y}; }
};

extern Settings settings;
extern Record record;  // Of the launch under way.
extern void (*observer)(const Record*);

// 0 to count - 1, in the order of the settings.
std::vector<int> schedule(int count, int seed);

// These two return false for a request outside the device's limits.
bool allow_shared_bytes(const Kernel& kernel, int bytes);
// Throws std::runtime_error if a thread faults or the threads diverge.
bool launch(const Kernel& kernel, Extent grid, Extent shape, int64_t shared_bytes,
            void** arguments);

}  // namespace host_runner
