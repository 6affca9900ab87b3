// The table of instructions. The other files of this folder fill it, a family each.
//
// A pattern is an opcode in which {a,b,} stands for a, for b and for nothing, as in a shell.
// Modifiers match in any order, and types in theirs.
#pragma once

#include <bit>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "emulator/program.h"

namespace host_runner {

struct Definition {
  Handler run;
  Control control;
};

// Throws, naming the instruction, if the table lacks it.
Definition look_up(std::string_view opcode, int operands);

void define(const std::string& pattern, int operands, Handler run, Control = Control::Next);

void define_integer_instructions();
void define_float_instructions();
void define_half_instructions();
void define_approximate_instructions();
void define_memory_instructions();
void define_control_instructions();

// ---- Between a lane's bits and a typed value ----

template <typename T>
T value_of(uint64_t bits) {
  if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<float>(static_cast<uint32_t>(bits));
  } else if constexpr (std::is_same_v<T, double>) {
    return std::bit_cast<double>(bits);
  } else {
    return static_cast<T>(bits);
  }
}

template <typename T>
uint64_t bits_of(T value) {
  if constexpr (std::is_same_v<T, float>) {
    return value == value ? std::bit_cast<uint32_t>(value) : 0x7fffffffu;  // The GPU's one NaN.
  } else if constexpr (std::is_same_v<T, double>) {
    return std::bit_cast<uint64_t>(value);
  } else {
    return static_cast<uint64_t>(value);
  }
}

// ".s32" for int32_t, and so on.
template <typename T>
std::string type() {
  const char* kind = std::is_floating_point_v<T> ? ".f" : std::is_signed_v<T> ? ".s" : ".u";
  return kind + std::to_string(8 * sizeof(T));
}

// ---- Instructions that are a function of each lane's own operands ----

namespace detail {

template <typename F, typename... Args, size_t... I>
void map_lanes(const Instruction& instruction, Slot* slots, Mask lanes, std::index_sequence<I...>) {
  uint64_t* const result = slots[instruction.operands[0]].lane;
  const uint64_t* const sources[] = {slots[instruction.operands[I + 1]].lane...};
  const auto compute = [&](int lane) { return bits_of(F{}(value_of<Args>(sources[I][lane])...)); };
  if (lanes == kAllLanes) {
#pragma GCC ivdep
    for (int lane = 0; lane < kLanes; ++lane) result[lane] = compute(lane);
  } else {
    for_each_lane(lanes, [&](int lane) { result[lane] = compute(lane); });
  }
}

template <typename F, typename... Args>
[[gnu::flatten]] void lanewise(const Instruction& instruction, Slot* slots, Mask lanes) {
  map_lanes<F, Args...>(instruction, slots, lanes, std::index_sequence_for<Args...>{});
}

template <typename F, typename Result, typename... Args>
void define(const std::string& pattern, Result (F::*)(Args...) const) {
  host_runner::define(pattern, 1 + sizeof...(Args), lanewise<F, Args...>);
}

template <typename T>
T flushed(T value) {
  if constexpr (std::is_same_v<T, float>) {
    const auto bits = std::bit_cast<uint32_t>(value);
    return std::bit_cast<float>(bits & 0x7f800000u ? bits : bits & 0x80000000u);
  } else {
    return value;
  }
}

template <typename F, typename Result, typename... Args>
auto flushing(Result (F::*)(Args...) const) {
  return [](Args... args) { return flushed(F{}(flushed(args)...)); };
}

}  // namespace detail

// `f` is a lambda with no captures. Its signature gives the types of the operands.
template <typename F>
void define(const std::string& pattern, F) {
  detail::define(pattern, &F::operator());
}

// The same, and for float also the .ftz form: subnormal operands and results become signed zeros.
template <typename T, typename F>
void define_with_ftz(const std::string& pattern, F f) {
  define(pattern, f);
  if constexpr (std::is_same_v<T, float>) {
    define(pattern + ".ftz", detail::flushing(&F::operator()));
  }
}

}  // namespace host_runner
