// What a kernel may touch. Each access is for one lane of the running warp, and is checked.
#pragma once

#include <cstddef>
#include <cstdint>

#include "emulator/program.h"

namespace host_runner {

inline constexpr unsigned char kPoison = 0xff;  // NaN in every floating-point type.
inline constexpr int kSharedBase = 1024;        // The first shared address, so that 0 is not one.

// A generic address has its space in the top byte.
enum class Space { Global, Shared, Local, Parameter, Generic };
inline constexpr int kSpaceShift = 56;

enum class Access { Read, Write, ReadNoncoherent, CopyTo };

struct Request {
  uint64_t address;
  int bytes;  // Also the alignment that the address needs.
  Access access;
  int lane;
};

// ---- memory.cpp: global, local and parameter memory ----

enum class Use { Data, Scratch, Other };

void allow(const void* data, int64_t bytes, Use use, bool writable);
void forget_allowances();
// Returns the arguments, packed as the kernel sees them.
const std::vector<std::byte>& begin_launch(const Kernel& kernel, void** arguments);
void poison_local_memory();

// Only the first `bytes` of the request need exist.
std::byte* locate_global(const Request& request, int bytes);
std::byte* locate(Space space, const Request& request);

// ---- shared.cpp: shared memory, and the races on it ----

namespace shared {

void begin_block();
std::byte* locate(const Request& request);

// Barriers: what these threads did before is visible to them all.
void order_block();
void order_lanes(Mask lanes);

// Access::CopyTo leaves memory out of reach until its thread commits the copy and waits for it.
void commit_copies(int lane);
void await_copies(int lane, uint32_t groups_left);

}  // namespace shared
}  // namespace host_runner
