// Runs the threads of one block. A warp runs as far as it can, up to a barrier or its end, before
// the next one starts. That is the most skew a GPU could show.
#pragma once

#include <algorithm>

#include "emulator/device.h"

namespace host_runner {

inline constexpr int kMaxThreads = 1024;

struct Warp {
  Slot* slots;
  int first_thread;
  Mask present, ready, at_warp, at_block;  // A present lane in none of the others has retired.
  int next[kLanes];                        // Each lane's instruction.
  int in_flight[kLanes];                   // Bytes of data that it has loaded and not yet used.
  int most_in_flight[kLanes];

  void note_load(int lane, int bytes) {
    most_in_flight[lane] = std::max(most_in_flight[lane], in_flight[lane] += bytes);
  }
};

struct Block {
  const Kernel* kernel;
  Extent grid, shape, index;
  int shared_bytes;
  Warp* warp;  // The one that is running.
  int votes;   // Threads that brought a true predicate to the last barrier.
};

extern Block block;

void prepare_blocks(const Kernel& kernel, Extent grid, Extent shape, int shared_bytes);
void run_block(int index);

// Ends the launch, with an error that names a lane of the running warp.
[[noreturn]] void fault(const char* what, int lane);

}  // namespace host_runner
