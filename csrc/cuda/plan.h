// What all launch plans are made of. A plan is plain data, from a pure host function of a call's
// arguments and the device.
#pragma once

#include <cstdint>

#include "core/arguments.h"

namespace warpnorm::cuda {

// ---- What the kernels are compiled for ----

inline constexpr int kWarp = 32;

// Loads that a thread issues per operand before it uses the first: 64 bytes, in 16 registers.
inline constexpr int kTilePacks = 4;

// Threads that fit on a multiprocessor at 64 registers each, and at 128.
inline constexpr int kForwardThreads = 1024;
inline constexpr int kBackwardThreads = 512;
// The largest blocks of the other kernels.
inline constexpr int kContiguousThreads = 512;
inline constexpr int kBlockThreads = 256;

// A float sum of this many terms is good to 4e-6 at worst. Longer sums continue in double.
inline constexpr int kMaxTerms = 256;

// Shared memory starts with room for two block reductions, in double.
inline constexpr int kScratchBytes = 1024;

// ---- What a plan is made from ----

// The choices that only timing can settle. tools/gpu_check.py sweeps them.
struct Tuning {
  int row_packs = kTilePacks;  // Per thread in row forward. Fewer means more threads to a row.
  int row_block = 128;         // Narrow rows share a block of this many threads.
  int row_cache_kb = 192;      // For rows too wide for registers. The rest stays L1 cache.
  int backward_elements = 32;  // Per thread in row backward.
  int backward_block = 256;    // Larger blocks leave fewer partial sums, but stall together.
  int pointwise_packs = kTilePacks;
  int pointwise_block = 128;
  int contiguous_steps = 16;    // Packs per thread below which a split costs more than it gains.
  int channels_last_steps = 2;  // The same for channels-last.
};

// The defaults, changed by WARPNORM_CUDA_TUNING="name=value,...". For the sweep, not for users.
Tuning tuning_from_environment();

struct Device {
  int multiprocessors = 0;
  int shared_bytes = 0;    // The most that one block can have.
  int64_t max_blocks = 0;  // In one launch.
  Tuning tuning;
};

// ---- Plans ----

// The threads that share a threadIdx.y are a team: they work on one row, or one reduction.
struct Launch {
  int64_t blocks = 0;
  int threads_x = 1;
  int threads_y = 1;
  int shared_bytes = 0;
};

// How a thread reads and writes: `size` adjacent elements at a time.
struct Packing {
  DType dtype = DType::Float32;  // A half type only if size is 8. Float32 admits half operands.
  int size = 1;
  bool aligned = true;  // Whether a pack can be one access. Only row norms use packs that cannot.
};

// What one launch of a kernel does, where a reduction can be split between blocks.
enum class Phase : uint8_t { Reduce, Apply, Both };

// The gradients that are summed over rows, each in a set of partial sums.
struct GradientSets {
  int count = 0;
  int of[kGradients] = {};  // For each operand its set, or -1.
};

// Rows are cut into tiles, which a team covers with `packs` packs a thread.
struct TilePlan {
  Launch launch;
  Packing packing;
  int packs = 0;
  int64_t tiles = 0;
  int64_t row_blocks = 0;     // Blocks that share out the rows of one tile.
  int64_t sample_blocks = 0;  // Backward: those of them that have one sample,
  int64_t sample_rows = 0;    // and its rows.
  GradientSets sets;
  bool held = false;     // Whether the kernel that holds a row in registers serves.
  int weight_slots = 0;  // Row backward: the SharedColumns that come before the sums.
  int cached_tiles = 0;  // Row forward: how many stay in shared memory between passes.
};

// ---- Their parts ----

// Whether a pack is one access in each operand. Column operands count if they are read in packs.
bool packs_evenly(const Arguments& args, int size, bool columns_too);
// The widest such pack that divides `extent`.
Packing widest_packing(const Arguments& args, int64_t extent, bool columns_too);
int accumulator_bytes(const Packing& packing);
GradientSets gradient_sets(const Arguments& args, bool samples_too = false);

int whole_warps(int64_t threads);
// The smallest team of at least `threads` that the block reductions accept.
int team_of(int64_t threads);
// Fills a block of up to `block` threads with teams, but with no more warps than have work.
Launch launch_teams(int64_t teams, int team, int block);
// How many parts to cut each of `tasks` into: at least `fewest`, and enough for whole waves.
int64_t parts_for_whole_waves(int64_t tasks, int64_t fewest, int64_t wave);

// Equal tiles, as few as teams of `max_team` allow, and a block for every few rows of each. The
// team and its packs depend on the width alone, which makes a row's bits independent of the batch.
TilePlan plan_tiles(int64_t rows, int64_t width, Packing packing, int max_packs, int max_team,
                    int block);
// Repeats a plan for each sample, with persistent blocks that each leave a row in each of its sets.
void make_persistent(TilePlan& plan, int64_t samples, const Device& device);

}  // namespace warpnorm::cuda
