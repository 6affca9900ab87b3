// Branches, barriers, and what lanes do together. block.cpp decides when these run.
#include "emulator/block.h"
#include "emulator/instructions/table.h"
#include "emulator/memory.h"

namespace host_runner {
namespace {

enum class Shuffle { Up, Down, Butterfly, Index };

// Operands: the result, whether its source was in range, the value, the lane or distance, the
// bounds of a segment, and the mask.
template <Shuffle Mode>
void shuffle(const Instruction& instruction, Slot* slots, Mask lanes) {
  const auto operand = [&](int i) -> Slot& { return slots[instruction.operands[i]]; };
  const Slot offers = operand(2);
  for_each_lane(lanes, [&](int lane) {
    const int b = operand(3).lane[lane] & 31, bounds = operand(4).lane[lane];
    const int segment = bounds >> 8 & 31, first = lane & segment;
    const int limit = first | (bounds & 31 & ~segment);
    const int wanted = Mode == Shuffle::Up          ? lane - b
                       : Mode == Shuffle::Down      ? lane + b
                       : Mode == Shuffle::Butterfly ? lane ^ b
                                                    : first | (b & ~segment);
    const bool in_range = Mode == Shuffle::Up ? wanted >= limit : wanted <= limit;
    const int source = in_range ? wanted : lane;
    // What comes from a lane outside the mask is undefined. All ones are NaN.
    operand(0).lane[lane] = static_cast<uint32_t>(lanes >> source & 1 ? offers.lane[source] : ~0u);
    operand(1).lane[lane] = in_range;
  });
}

void broadcast(const Instruction& instruction, Slot* slots, Mask lanes, uint64_t value) {
  for_each_lane(lanes, [&](int lane) { slots[instruction.operands[0]].lane[lane] = value; });
}

// Operands: the result, the predicate and the mask.
template <typename F>
void define_vote(const std::string& pattern, F) {
  const Handler vote = [](const Instruction& instruction, Slot* slots, Mask lanes) {
    const Mask ayes = slots[instruction.operands[1]].nonzero() & lanes;
    broadcast(instruction, slots, lanes, F{}(ayes, lanes));
  };
  define(pattern, 3, vote, Control::MeetWarp);
}

// Operands: the result, the barrier's number and the predicate.
template <typename F>
void define_counting_barrier(const std::string& kind, F) {
  const Handler tally = [](const Instruction& instruction, Slot* slots, Mask lanes) {
    broadcast(instruction, slots, lanes, F{}(block.votes));
  };
  define("{bar,barrier,barrier.aligned}{.cta,}.red" + kind, 3, tally, Control::MeetBlock);
}

}  // namespace

void define_control_instructions() {
  define("bra{.uni,}", 0, nullptr, Control::Branch);
  define("{ret,exit}", 0, nullptr, Control::Exit);
  define("trap", 0,
         [](const Instruction&, Slot*, Mask lanes) { fault("trap", std::countr_zero(lanes)); });

  define("shfl.sync.up.b32", 6, shuffle<Shuffle::Up>, Control::MeetWarp);
  define("shfl.sync.down.b32", 6, shuffle<Shuffle::Down>, Control::MeetWarp);
  define("shfl.sync.bfly.b32", 6, shuffle<Shuffle::Butterfly>, Control::MeetWarp);
  define("shfl.sync.idx.b32", 6, shuffle<Shuffle::Index>, Control::MeetWarp);
  define_vote("vote.sync.any.pred", [](Mask ayes, Mask) { return ayes != 0; });
  define_vote("vote.sync.all.pred", [](Mask ayes, Mask lanes) { return ayes == lanes; });
  define_vote("vote.sync.ballot.b32", [](Mask ayes, Mask) { return ayes; });

  const Handler sync_warp = [](const Instruction&, Slot*, Mask lanes) {
    shared::order_lanes(lanes);
  };
  const Handler sync_block = [](const Instruction&, Slot*, Mask) {};
  define("bar.warp.sync", 1, sync_warp, Control::SyncWarp);
  define("{bar,barrier,barrier.aligned}{.cta,}.sync", 1, sync_block, Control::MeetBlock);
  define_counting_barrier(".or.pred", [](int votes) { return votes > 0; });
  define_counting_barrier(".and.pred", [](int votes) { return votes == block.shape.count(); });
  define_counting_barrier(".popc.u32", [](int votes) { return votes; });
}

}  // namespace host_runner
