// Memory that the test process and the Arm process both map, at the same address. The two
// machines lay out structs alike, so a kernel's arguments and their pointers need no translation.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>

inline constexpr uintptr_t kArenaAddress = uintptr_t{1} << 44;
inline constexpr size_t kArenaBytes = size_t{1} << 32;  // As in __init__.py.
inline constexpr size_t kArgumentBytes = 4096;  // The arena starts with one call's arguments.

struct Request {
  uint8_t index;  // In Kernels.
  bool bfloat16;
};

inline char* map_arena(int file) {
  void* arena = mmap(reinterpret_cast<void*>(kArenaAddress), kArenaBytes, PROT_READ | PROT_WRITE,
                     MAP_SHARED, file, 0);
  if (arena != reinterpret_cast<void*>(kArenaAddress)) throw std::runtime_error("no arena");
  return static_cast<char*>(arena);
}
