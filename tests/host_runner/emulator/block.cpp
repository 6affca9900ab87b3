#include "emulator/block.h"

#include <climits>
#include <stdexcept>

#include "emulator/memory.h"

namespace host_runner {
namespace {

std::vector<Slot> slots;
std::vector<Warp> warps;

int first_lane(Mask lanes) { return std::countr_zero(lanes); }

const Instruction& awaited(const Warp& warp, int lane) {
  return block.kernel->code[warp.next[lane]];
}

// Those of `lanes` whose next instruction is `index`.
Mask lanes_at(const Warp& warp, Mask lanes, int index) {
  Mask found = 0;
  for (int lane = 0; lane < kLanes; ++lane) found |= Mask{warp.next[lane] == index} << lane;
  return found & lanes;
}

int earliest(const Warp& warp, Mask lanes) {
  int index = INT_MAX;
  for_each_lane(lanes, [&](int lane) { index = std::min(index, warp.next[lane]); });
  return index;
}

void send(Warp& warp, Mask lanes, int index) {
  for_each_lane(lanes, [&](int lane) { warp.next[lane] = index; });
}

Mask guarded(const Instruction& instruction, const Slot* slots, Mask lanes) {
  if (instruction.guard == Instruction::kAlways) return lanes;
  const Slot& guard = slots[instruction.guard];
  const Mask set =
      std::has_single_bit(lanes) ? (guard.lane[first_lane(lanes)] ? lanes : 0) : guard.nonzero();
  return lanes & (instruction.negated ? ~set : set);
}

// Runs lanes that are at one instruction until they part, wait, retire or reach `limit`.
void advance(Warp& warp, Mask lanes, int limit) {
  const Instruction* const code = block.kernel->code.data();
  int index = warp.next[first_lane(lanes)];
  while (lanes && index < limit) {
    const Instruction& instruction = code[index];
    const Mask active = guarded(instruction, warp.slots, lanes);
    if (!active) {
      ++index;
    } else if (instruction.control == Control::Next) {
      instruction.run(instruction, warp.slots, active);
      ++index;
    } else if (instruction.control == Control::Branch) {
      if (active != lanes) {
        send(warp, lanes & ~active, index + 1);
        return send(warp, active, instruction.immediate);
      }
      index = instruction.immediate;
    } else {
      send(warp, active, index++);
      lanes &= ~active;
      warp.ready &= ~active;
      if (instruction.control == Control::MeetBlock) {
        warp.at_block |= active;
      } else if (instruction.control != Control::Exit) {
        warp.at_warp |= active;
      }
    }
  }
  send(warp, lanes, index);
}

void advance_some(Warp& warp) {
  if (settings.order == Order::Shuffled) {  // The hindmost go first, so that paths join again.
    const Mask lanes = lanes_at(warp, warp.ready, earliest(warp, warp.ready));
    advance(warp, lanes, earliest(warp, warp.ready & ~lanes));
  } else {
    const bool forward = settings.order == Order::Forward;
    advance(warp, forward ? warp.ready & -warp.ready : std::bit_floor(warp.ready), INT_MAX);
  }
}

// Runs a shuffle, vote or warp barrier whose lanes have all arrived.
void meet_warp(Warp& warp) {
  Mask missing = 0;
  for (Mask waiting = warp.at_warp; waiting; waiting &= waiting - 1) {
    const int lane = first_lane(waiting), index = warp.next[lane];
    const Instruction& instruction = awaited(warp, lane);
    const Slot& masks = warp.slots[instruction.operands[instruction.count - 1]];
    const Mask named = masks.lane[lane];
    if (!(named >> lane & 1)) fault("a lane is missing from its own mask", lane);
    const bool syncs = instruction.control == Control::SyncWarp;
    const Mask members = syncs ? named & (warp.at_warp | warp.at_block) : named;
    if (members & ~warp.present) fault("shuffle in a partial warp", lane);
    missing = members & ~lanes_at(warp, warp.at_warp, index);
    if (missing) continue;

    for_each_lane(members, [&](int member) {
      if (static_cast<Mask>(masks.lane[member]) != named) fault("lanes differ in mask", member);
    });
    instruction.run(instruction, warp.slots, members);
    send(warp, members, index + 1);
    warp.at_warp &= ~members;
    warp.ready |= members;
    return;
  }
  fault("divergent shuffle", first_lane(missing));
}

void run_warp(Warp& warp) {
  block.warp = &warp;
  while (warp.ready) {
    advance_some(warp);
    if (!warp.ready && warp.at_warp) meet_warp(warp);
  }
}

// Takes the block past a barrier, if any thread waits at one. All must, and at the same one.
bool meet_block() {
  const auto waiting = std::ranges::find_if(warps, &Warp::at_block);
  if (waiting == warps.end()) return false;
  const int index = waiting->next[first_lane(waiting->at_block)];
  const Instruction& barrier = block.kernel->code[index];
  block.votes = 0;
  for (Warp& warp : warps) {
    block.warp = &warp;
    const Mask missing = warp.present & ~lanes_at(warp, warp.at_block, index);
    if (missing) fault("divergent barrier", first_lane(missing));
    const Slot& vote = warp.slots[barrier.operands[barrier.count - 1]];
    block.votes += std::popcount(vote.nonzero() & warp.present);
  }
  for (Warp& warp : warps) {
    barrier.run(barrier, warp.slots, warp.present);
    send(warp, warp.present, index + 1);
    warp.at_block = 0;
    warp.ready = warp.present;
  }
  shared::order_block();
  return true;
}

}  // namespace

Block block;

void prepare_blocks(const Kernel& kernel, Extent grid, Extent shape, int shared_bytes) {
  block = {.kernel = &kernel, .grid = grid, .shape = shape, .shared_bytes = shared_bytes};
  const int threads = shape.count();
  warps.resize((threads + kLanes - 1) / kLanes);
  slots.resize(std::max(slots.size(), warps.size() * kernel.slots));
  for (int i = 0; i < std::ssize(warps); ++i) {
    warps[i].slots = slots.data() + i * kernel.slots;
    warps[i].first_thread = i * kLanes;
    warps[i].present = kAllLanes >> std::max(0, (i + 1) * kLanes - threads);
    for (const auto& [slot, value] : kernel.constants) warps[i].slots[slot].fill(value);
  }
}

void run_block(int index) {
  block.index = block.grid.at(index);
  shared::begin_block();
  poison_local_memory();
  for (Warp& warp : warps) {
    warp = {warp.slots, warp.first_thread, warp.present, /*ready=*/warp.present};
    for (const auto& [slot, value] : block.kernel->specials) {
      for (int lane = 0; lane < kLanes; ++lane) {
        warp.slots[slot].lane[lane] = value(warp.first_thread + lane);
      }
    }
  }
  const std::vector<int> order = schedule(warps.size(), index);
  do {
    for (int warp : order) run_warp(warps[warp]);
  } while (meet_block());
  for (const Warp& warp : warps) {
    for (int bytes : warp.most_in_flight) record.bytes_in_flight += bytes;
  }
}

void fault(const char* what, int lane) {
  const Extent thread = block.shape.at(block.warp->first_thread + lane);
  throw std::runtime_error(std::string("host runner: ") + what + ", in thread (" +
                           std::to_string(thread.x) + ", " + std::to_string(thread.y) +
                           ") of block " + std::to_string(block.index.x) + " of " +
                           block.kernel->name);
}

}  // namespace host_runner
