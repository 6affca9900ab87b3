// Each word of shared memory remembers who last wrote and read it, and when. Two threads race if
// they touch the same byte, one of them writes, and no barrier of theirs lies in between.
#include <cstring>

#include "emulator/block.h"
#include "emulator/memory.h"

namespace host_runner::shared {
namespace {

constexpr int kCapacity = 256 * 1024, kWordBytes = 4;
constexpr uint32_t kUnderWay = UINT32_MAX;  // The time of a copy that has not been waited for.

struct Touch {
  uint32_t time;
  uint16_t thread;
  uint8_t bytes;  // A bit for each byte of the word.
};

struct History {
  Touch write, read, other_read;  // The last is the latest by another thread than `read`.
};

struct Copy {
  int first_word, words;
  uint32_t group;
};

struct Thread {
  uint32_t synced_at;  // With its warp.
  uint32_t groups;     // Of copies, committed.
  std::vector<Copy> copies;
};

alignas(16) std::byte memory[kCapacity];
History histories[kCapacity / kWordBytes];
Thread threads[kMaxThreads];
uint32_t now, block_synced_at;  // Time is counted in barriers.

Thread& thread_of(int lane) { return threads[block.warp->first_thread + lane]; }

bool races(Touch before, Touch after) {
  if (before.time < block_synced_at || before.thread == after.thread) return false;
  const bool warp_synced =
      before.thread / kLanes == after.thread / kLanes &&
      before.time < std::min(threads[before.thread].synced_at, threads[after.thread].synced_at);
  return (before.bytes & after.bytes) && !warp_synced;
}

void note(History& history, Touch touch, const Request& request) {
  if (history.write.time == kUnderWay) {
    fault("shared access before the wait for its cp.async", request.lane);
  }
  const bool reads = request.access == Access::Read;
  if (races(history.write, touch) ||
      (!reads && (races(history.read, touch) || races(history.other_read, touch)))) {
    fault("race on shared memory", request.lane);
  }
  if (reads && history.read.thread != touch.thread) history.other_read = history.read;
  (reads ? history.read : history.write) = touch;
}

}  // namespace

void begin_block() {
  std::memset(memory, kPoison, block.shared_bytes);
  std::fill_n(histories, (block.shared_bytes + kWordBytes - 1) / kWordBytes, History{});
  for (int i = 0; i < block.shape.count(); ++i) {
    threads[i].synced_at = threads[i].groups = 0;
    threads[i].copies.clear();
  }
  now = block_synced_at = 1;
}

std::byte* locate(const Request& request) {
  const int64_t offset = int64_t{static_cast<uint32_t>(request.address)} - kSharedBase;
  if (offset & (request.bytes - 1)) fault("misaligned shared access", request.lane);
  if (offset < 0 || offset + request.bytes > block.shared_bytes) {
    fault("access outside shared memory", request.lane);
  }
  const bool copies = request.access == Access::CopyTo;
  const int first = offset / kWordBytes, words = std::max(1, request.bytes / kWordBytes);
  const int bytes = ((1 << std::min(request.bytes, kWordBytes)) - 1) << offset % kWordBytes;
  const Touch touch{copies ? kUnderWay : now,
                    static_cast<uint16_t>(block.warp->first_thread + request.lane),
                    static_cast<uint8_t>(bytes)};
  for (int word = first; word < first + words; ++word) note(histories[word], touch, request);
  if (copies) {
    Thread& thread = thread_of(request.lane);
    thread.copies.push_back({first, words, thread.groups});
  }
  return memory + offset;
}

void order_block() { block_synced_at = ++now; }

void order_lanes(Mask lanes) {
  ++now;
  for_each_lane(lanes, [](int lane) { thread_of(lane).synced_at = now; });
}

void commit_copies(int lane) { ++thread_of(lane).groups; }

void await_copies(int lane, uint32_t groups_left) {
  Thread& thread = thread_of(lane);
  std::erase_if(thread.copies, [&](const Copy& copy) {
    if (copy.group + groups_left >= thread.groups) return false;
    for (int i = 0; i < copy.words; ++i) histories[copy.first_word + i].write.time = now;
    return true;
  });
}

}  // namespace host_runner::shared
