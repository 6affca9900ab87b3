// Loads, stores, asynchronous copies and addresses. lowering.py has removed the cache hints.
#include "emulator/memory.h"

#include <cstring>

#include "emulator/block.h"
#include "emulator/instructions/table.h"

namespace host_runner {
namespace {

// Operands: the results, then the address.
template <Space From, Access How, typename T>
void load(const Instruction& instruction, Slot* slots, Mask lanes) {
  const int count = instruction.count - 1, bytes = count * sizeof(T);
  const Slot& addresses = slots[instruction.operands[count]];
  const std::byte* source = nullptr;
  uint64_t previous = 0;
  for_each_lane(lanes, [&](int lane) {
    const uint64_t address = addresses.lane[lane] + instruction.immediate;
    // Lanes nearly always read the same parameter, and one check does for them all.
    if (From != Space::Parameter || !source || address != previous) {
      source = locate(From, {address, bytes, How, lane});
    }
    previous = address;
    for (int i = 0; i < count; ++i) {
      T value;
      std::memcpy(&value, source + i * sizeof(T), sizeof(T));
      slots[instruction.operands[i]].lane[lane] = value;
    }
  });
}

// Operands: the address, then the values.
template <Space To, typename T>
void store(const Instruction& instruction, Slot* slots, Mask lanes) {
  const int count = instruction.count - 1, bytes = count * sizeof(T);
  for_each_lane(lanes, [&](int lane) {
    const uint64_t address = slots[instruction.operands[0]].lane[lane] + instruction.immediate;
    std::byte* target = locate(To, {address, bytes, Access::Write, lane});
    for (int i = 0; i < count; ++i) {
      const T value = slots[instruction.operands[i + 1]].lane[lane];
      std::memcpy(target + i * sizeof(T), &value, sizeof(T));
    }
  });
}

void define_vectors(const std::string& pattern, Handler run) {
  define(pattern, 2, run);
  define(pattern + ".v2", 3, run);
  define(pattern + ".v4", 5, run);
}

template <Space In, typename U>
void define_accesses(const std::string& space) {
  using S = std::make_signed_t<U>;
  const std::string n = std::to_string(8 * sizeof(U));
  define_vectors("ld" + space + ".{b,u,f}" + n, load<In, Access::Read, U>);
  define_vectors("ld" + space + ".s" + n, load<In, Access::Read, S>);
  define_vectors("st" + space + ".{b,s,u,f}" + n, store<In, U>);
  if constexpr (In == Space::Global) {
    define_vectors("ld.global.nc.{b,u,f}" + n, load<In, Access::ReadNoncoherent, U>);
    define_vectors("ld.global.nc.s" + n, load<In, Access::ReadNoncoherent, S>);
  }
}

template <Space In>
void define_space(const std::string& space) {
  define_accesses<In, uint8_t>(space);
  define_accesses<In, uint16_t>(space);
  define_accesses<In, uint32_t>(space);
  define_accesses<In, uint64_t>(space);
  if constexpr (In != Space::Generic) {
    static constexpr uint64_t kTag = static_cast<uint64_t>(In) << kSpaceShift;
    define("cvta" + space + ".u64", [](uint64_t a) { return a + kTag; });
    define("cvta.to" + space + ".u64", [](uint64_t a) { return a - kTag; });
    define("isspacep" + space, [](uint64_t a) { return (a ^ kTag) >> kSpaceShift == 0; });
  }
}

// Operands: the shared address, the global one, the size, and how much of it to read if not all.
void copy_async(const Instruction& instruction, Slot* slots, Mask lanes) {
  for_each_lane(lanes, [&](int lane) {
    const auto operand = [&](int i) { return slots[instruction.operands[i]].lane[lane]; };
    const int bytes = operand(2);
    const uint32_t read = operand(instruction.count - 1);
    if (read > operand(2)) fault("cp.async reads more than it writes", lane);
    std::byte* target = shared::locate({operand(0), bytes, Access::CopyTo, lane});
    std::memset(target, 0, bytes);
    if (read)
      std::memcpy(target, locate_global({operand(1), bytes, Access::Read, lane}, read), read);
  });
}

void await_loads(const Instruction&, Slot*, Mask lanes) {
  for_each_lane(lanes, [](int lane) { block.warp->in_flight[lane] = 0; });
}

void commit_group(const Instruction&, Slot*, Mask lanes) {
  for_each_lane(lanes, shared::commit_copies);
}

void wait_group(const Instruction& instruction, Slot* slots, Mask lanes) {
  for_each_lane(lanes, [&](int lane) {
    shared::await_copies(lane, instruction.count ? slots[instruction.operands[0]].lane[lane] : 0);
  });
  await_loads(instruction, slots, lanes);
}

void wait_all(const Instruction& instruction, Slot* slots, Mask lanes) {
  commit_group(instruction, slots, lanes);
  wait_group(instruction, slots, lanes);
}

void nothing(const Instruction&, Slot*, Mask) {}

}  // namespace

void define_memory_instructions() {
  define_space<Space::Global>(".global");
  define_space<Space::Shared>(".shared");
  define_space<Space::Local>(".local");
  define_space<Space::Parameter>(".param");
  define_space<Space::Generic>("");

  define("cp.async.shared.global", 3, copy_async);
  define("cp.async.shared.global", 4, copy_async);
  define("cp.async.commit_group", 0, commit_group);
  define("cp.async.wait_group", 1, wait_group);
  define("cp.async.wait_all", 0, wait_all);
  define("await", 0, await_loads);

  // A prefetch never faults, and a cache policy goes only into hints.
  define("prefetch{.global,}{.L1,.L2,}", 1, nothing);
  define("createpolicy.fractional.b64", 1, nothing);
  define("createpolicy.fractional.b64", 2, nothing);
}

}  // namespace host_runner
