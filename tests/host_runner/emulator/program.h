// A kernel as the emulator holds it: instructions over slots, each of which has a value per lane.
#pragma once

#include <bit>
#include <cstdint>
#include <string>
#include <vector>

namespace host_runner {

inline constexpr int kLanes = 32;

using Mask = uint32_t;  // A bit for each lane.
inline constexpr Mask kAllLanes = ~Mask{0};

template <typename F>
void for_each_lane(Mask lanes, F&& f) {
  for (; lanes; lanes &= lanes - 1) f(std::countr_zero(lanes));
}

// A narrower value is extended by its sign or with zeros, and a reader takes the bits it needs.
struct alignas(64) Slot {
  uint64_t lane[kLanes];

  Mask nonzero() const {
    Mask lanes = 0;
    for (int i = 0; i < kLanes; ++i) lanes |= Mask{lane[i] != 0} << i;
    return lanes;
  }
  void fill(uint64_t value) {
    for (uint64_t& each : lane) each = value;
  }
};

// What the scheduler does with the lanes that reach an instruction.
enum class Control : uint8_t {
  Next,       // Runs it at once.
  Branch,     // Sends them to `immediate`.
  Exit,       // Retires them.
  MeetWarp,   // Runs it when the lanes named by its last operand are there.
  SyncWarp,   // The same, but it does not wait for retired lanes, and it orders memory.
  MeetBlock,  // Runs it when the whole block is there.
};

struct Instruction;
using Handler = void (*)(const Instruction&, Slot* slots, Mask lanes);

struct Instruction {
  static constexpr int kAlways = -1, kMaxOperands = 9;

  Handler run;
  int64_t immediate;
  int16_t guard;
  bool negated;
  Control control;
  uint8_t count;
  uint16_t operands[kMaxOperands];  // Results first.
};

struct Kernel {
  struct Parameter {
    int offset, bytes;
  };
  struct Constant {
    int slot;
    uint64_t value;
  };
  struct Special {
    int slot;
    uint32_t (*value)(int thread);
  };

  std::string name;
  int max_threads, static_shared_bytes, local_bytes, slots;
  std::vector<Parameter> parameters;
  std::vector<Constant> constants;
  std::vector<Special> specials;
  std::vector<Instruction> code;
};

// Adds or replaces a kernel, from a listing of lowering.py. Throws, and names what it is, if the
// listing holds anything unknown.
void define_kernel(const std::string& name, const char* listing);
const Kernel& kernel_named(const std::string& name);

}  // namespace host_runner
