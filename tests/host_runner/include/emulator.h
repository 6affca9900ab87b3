// An emulated GPU. Blocks run one after another, with a fiber for each thread.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace host_runner {

// ---- device.cpp: limits and launches ----

enum class Order { Forward, Reverse, Shuffled };

// Mirrored in __init__.py.
struct Settings {
  int index;  // Launch code caches what it learns of a device, so each set of limits has its own.
  int multiprocessors;
  int shared_bytes;
  int max_blocks;
  Order order;  // Of blocks, of a block's warps, and of a warp's lanes.
  int sample;   // Count only one full block of each grid, to see the plan for a huge tensor.
};

// What one launch did. Mirrored in __init__.py.
struct Record {
  const void* kernel;
  int64_t blocks, threads_x, threads_y, shared_bytes;
  int64_t data_bytes;       // Read from and written to full-size operands.
  int64_t scratch_bytes;    // The same for scratch memory.
  int64_t bytes_in_flight;  // Summed over threads: the most that each loaded before a use.
};

extern Settings settings;
extern Record record;  // Of the launch under way.
extern unsigned char shared[];
inline constexpr unsigned char kPoison = 0xff;  // NaN in every floating-point type.

cudaError_t allow_shared_bytes(const void* kernel, int bytes);
cudaError_t run_grid(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes,
                     const std::function<void()>& thread);

// ---- fibers.cpp: one block's threads ----

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim;

// 0 to count - 1, in the order of the settings.
std::vector<int> schedule(int count);
// Throws std::runtime_error if a thread faults or the threads diverge.
void run_block(const std::function<void()>& thread);

// The rest are for the running thread. `site` tells one call in the source from another.
int lane();
bool meet_block(bool vote, int site);
const uint64_t* meet_warp(unsigned mask, uint64_t offer, int site);  // Every lane's offer.
void note_bytes_in_flight(int bytes);
[[noreturn]] void fault(const char* what);

// ---- memory.cpp: what a kernel may touch ----

enum class Use { Data, Scratch, Other };

extern int bytes_in_flight;  // Data that the running thread has loaded and not yet used.

void allow(const void* data, int64_t bytes, Use use, bool writable);
void forget_allowances();
void check_access(const void* address, size_t bytes, size_t alignment, bool write);

}  // namespace host_runner
