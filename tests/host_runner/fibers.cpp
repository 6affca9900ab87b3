// Runs the threads of one block. A warp runs as far as it can, up to a barrier or its end, before
// the next one starts. That is the most skew a GPU could show, so a missing barrier reads poison or
// stale data in one order or another.
#include <ucontext.h>

#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <utility>

#include "emulator.h"

namespace host_runner {

uint3 threadIdx, blockIdx;
dim3 blockDim;

namespace {

constexpr int kWarp = 32, kMaxThreads = 1024;
// The odd part keeps the tops of the stacks out of each other's cache sets.
constexpr size_t kStackBytes = 128 * 1024 + 320;

// GCC's own setjmp saves three words, where swapcontext makes a system call.
struct Context {
  void* words[5];
};

[[gnu::noipa, noreturn]] void jump(Context& to) { __builtin_longjmp(to.words, 1); }

[[gnu::noipa]] void switch_context(Context& from, Context& to) {
  if (!__builtin_setjmp(from.words)) jump(to);
}

enum class State { Ready, AtWarp, AtBlock, Done };

struct Fiber {
  Context start, paused;
  uint3 index;
  State state;
  int site;
  uint64_t offer;
  int most_in_flight;
};

Fiber fibers[kMaxThreads];
Fiber* running;
Context scheduler;
const std::function<void()>* thread_body;
const char* fault_text;
uint64_t warp_offers[kWarp];
bool block_vote;

void pause(State state, int site, uint64_t offer) {
  running->state = state;
  running->site = site;
  running->offer = offer;
  switch_context(running->paused, scheduler);
}

// Each fiber enters once. Every thread that it later runs begins with a jump to `start`.
void fiber_main() {
  if (__builtin_setjmp(running->start.words)) {
    (*thread_body)();
    running->state = State::Done;
  }
  jump(scheduler);
}

[[gnu::noipa]] void create(Fiber& fiber, char* stack) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack, .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&context, fiber_main, 0);
  running = &fiber;
  if (!__builtin_setjmp(scheduler.words)) setcontext(&context);
}

[[noreturn]] void fail(const std::string& what, const Fiber& fiber) {
  throw std::runtime_error("host runner: " + what + ", in thread (" +
                           std::to_string(fiber.index.x) + ", " + std::to_string(fiber.index.y) +
                           ") of block " + std::to_string(blockIdx.x));
}

void resume(Fiber& fiber) {
  running = &fiber;
  threadIdx = fiber.index;
  bytes_in_flight = 0;
  switch_context(scheduler, fiber.paused);
  if (fault_text) fail(std::exchange(fault_text, nullptr), fiber);
}

// Whether the threads wait in `state`. If one does, all must, and at the same call.
bool have_met(const Fiber* first, int count, State state, const char* divergence) {
  const Fiber* end = first + count;
  const Fiber* waiting = std::find_if(first, end, [&](auto& f) { return f.state == state; });
  if (waiting == end) return false;
  for (const Fiber* fiber = first; fiber < end; ++fiber) {
    if (fiber->state != state || fiber->site != waiting->site) fail(divergence, *fiber);
  }
  return true;
}

void run_warp(Fiber* warp, int lanes, const std::vector<int>& lane_order) {
  for (;;) {
    for (int lane : lane_order) {
      if (lane < lanes) resume(warp[lane]);
    }
    if (!have_met(warp, lanes, State::AtWarp, "divergent shuffle")) return;
    if (lanes < kWarp) fail("shuffle in a partial warp", *warp);
    for (int lane = 0; lane < kWarp; ++lane) warp_offers[lane] = warp[lane].offer;
  }
}

}  // namespace

std::vector<int> schedule(int count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (settings.order == Order::Reverse) std::ranges::reverse(order);
  if (settings.order == Order::Shuffled) {
    std::ranges::shuffle(order, std::minstd_rand(1 + count + 7919 * blockIdx.x));
  }
  return order;
}

void run_block(const std::function<void()>& thread) {
  static const auto stacks = [] {
    auto memory = std::make_unique_for_overwrite<char[]>(kMaxThreads * kStackBytes);
    for (int i = 0; i < kMaxThreads; ++i) create(fibers[i], &memory[i * kStackBytes]);
    return memory;
  }();

  thread_body = &thread;
  const int threads = blockDim.x * blockDim.y;
  for (int i = 0; i < threads; ++i) {
    Fiber& fiber = fibers[i];
    fiber.paused = fiber.start;
    fiber.index = {i % blockDim.x, i / blockDim.x, 0};
    fiber.state = State::Ready;
    fiber.most_in_flight = 0;
  }
  const auto warp_order = schedule((threads + kWarp - 1) / kWarp), lane_order = schedule(kWarp);
  for (;;) {
    for (int warp : warp_order) {
      run_warp(fibers + warp * kWarp, std::min(kWarp, threads - warp * kWarp), lane_order);
    }
    if (!have_met(fibers, threads, State::AtBlock, "divergent barrier")) break;
    block_vote = std::any_of(fibers, fibers + threads, [](auto& fiber) { return fiber.offer; });
  }
  for (int i = 0; i < threads; ++i) record.bytes_in_flight += fibers[i].most_in_flight;
}

int lane() { return (running - fibers) % kWarp; }

bool meet_block(bool vote, int site) {
  pause(State::AtBlock, site, vote);
  return block_vote;
}

const uint64_t* meet_warp(unsigned mask, uint64_t offer, int site) {
  if (mask != 0xffffffffu) fault("only the full shuffle mask is emulated");
  pause(State::AtWarp, site, offer);
  return warp_offers;
}

void note_bytes_in_flight(int bytes) {
  running->most_in_flight = std::max(running->most_in_flight, bytes);
}

// Kernels own no resources, so the block's fibers can simply be left where they stand.
void fault(const char* what) {
  fault_text = what;
  jump(scheduler);
}

}  // namespace host_runner
