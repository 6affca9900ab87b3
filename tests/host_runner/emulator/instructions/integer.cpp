// Integer arithmetic, logic, and moves of bits.
#include <algorithm>

#include "emulator/instructions/table.h"

namespace host_runner {
namespace {

using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;

template <typename T>
constexpr u32 kBits = 8 * sizeof(T);

u64 low_bits(u32 count) { return count < 64 ? (u64{1} << count) - 1 : ~u64{0}; }

// Where the sign makes no difference. Products are taken in an unsigned type, which wraps.
template <typename U>
void define_signless() {
  using Product = std::common_type_t<U, u32>;
  const std::string n = std::to_string(kBits<U>), t = ".{b,s,u}" + n;
  define("add" + t, [](U a, U b) -> U { return a + b; });
  define("sub" + t, [](U a, U b) -> U { return a - b; });
  define("neg" + t, [](U a) -> U { return -a; });
  define("mul.lo" + t, [](U a, U b) -> U { return Product{a} * b; });
  define("mad.lo" + t, [](U a, U b, U c) -> U { return Product{a} * b + c; });
  define("and" + t, [](U a, U b) -> U { return a & b; });
  define("or" + t, [](U a, U b) -> U { return a | b; });
  define("xor" + t, [](U a, U b) -> U { return a ^ b; });
  define("not" + t, [](U a) -> U { return ~a; });
  define("shl" + t, [](U a, u32 by) -> U { return by < kBits<U> ? Product{a} << by : 0; });
  define("shr.{b,u}" + n, [](U a, u32 by) -> U { return by < kBits<U> ? a >> by : 0; });
  define("setp.eq" + t, [](U a, U b) { return a == b; });
  define("setp.ne" + t, [](U a, U b) { return a != b; });
  define("popc" + t, [](U a) { return std::popcount(a); });
  define("clz" + t, [](U a) { return std::countl_zero(a); });
  define("bfi" + t, [](U field, U base, uint8_t at, uint8_t length) -> U {
    if (at >= kBits<U>) return base;
    const u64 mask = low_bits(length) << at;
    return (base & ~mask) | (u64{field} << at & mask);
  });
}

template <typename T, typename... Sources>
void define_conversions_from() {
  (define("cvt" + type<T>() + type<Sources>(), [](Sources a) { return static_cast<T>(a); }), ...);
}

template <typename T>
void define_conversions() {
  define_conversions_from<T, int8_t, uint8_t, int16_t, u16, int32_t, u32, int64_t, u64>();
}

// A GPU gives some value for a division by zero, and carries on.
template <typename T>
T quotient(T a, T b) {
  if (std::is_signed_v<T> && b == T(-1)) return -static_cast<u64>(a);
  return b ? a / b : T(-1);
}

template <typename T, typename Wide>
void define_signed_or_unsigned() {
  const std::string t = type<T>();
  define("mul.hi" + t, [](T a, T b) -> T { return Wide{a} * b >> kBits<T>; });
  define("mad.hi" + t, [](T a, T b, T c) -> T { return (Wide{a} * b >> kBits<T>)+c; });
  define("div" + t, [](T a, T b) { return quotient(a, b); });
  define("rem" + t, [](T a, T b) -> T { return a - static_cast<u64>(quotient(a, b)) * b; });
  define("min" + t, [](T a, T b) { return a < b ? a : b; });
  define("max" + t, [](T a, T b) { return a > b ? a : b; });
  define("setp.{lt,lo}" + t, [](T a, T b) { return a < b; });
  define("setp.{le,ls}" + t, [](T a, T b) { return a <= b; });
  define("setp.{gt,hi}" + t, [](T a, T b) { return a > b; });
  define("setp.{ge,hs}" + t, [](T a, T b) { return a >= b; });
  define("bfe" + t, [](T a, uint8_t at, uint8_t length) -> T {
    const u32 kept = std::min<u32>(length, kBits<T>);
    const u64 field = static_cast<u64>(Wide{a} >> std::min<u32>(at, kBits<T>)) & low_bits(kept);
    const bool negative = std::is_signed_v<T> && kept && field >> (kept - 1);
    return negative ? field | ~low_bits(kept) : field;
  });
  if constexpr (sizeof(T) < 8) {
    define("mul.wide" + t, [](T a, T b) -> Wide { return Wide{a} * b; });
    define("mad.wide" + t, [](T a, T b, u64 c) -> Wide { return Wide{a} * b + c; });
  }
  if constexpr (std::is_signed_v<T>) {
    define("abs" + t, [](T a) -> T { return a < 0 ? -static_cast<u64>(a) : a; });
    define("shr" + t, [](T a, u32 by) -> T { return a >> std::min(by, kBits<T> - 1); });
  }
  define_conversions<T>();
}

template <int PartBits>
void split(const Instruction& instruction, Slot* slots, Mask lanes) {
  const int parts = instruction.count - 1;
  for_each_lane(lanes, [&](int lane) {
    const u64 whole = slots[instruction.operands[parts]].lane[lane];
    for (int i = 0; i < parts; ++i) {
      slots[instruction.operands[i]].lane[lane] = whole >> i * PartBits & low_bits(PartBits);
    }
  });
}

void define_moves() {
  define("mov.{b,s,u,f}{16,32,64}", [](u64 a) { return a; });
  define("selp.{b,s,u,f}{16,32,64}", [](u64 a, u64 b, u64 first) { return first ? a : b; });
  define("mov.join.b32", [](u16 low, u16 high) { return u32{high} << 16 | low; });
  define("mov.join.b64", [](u32 low, u32 high) { return u64{high} << 32 | low; });
  define("mov.join.b64",
         [](u16 a, u16 b, u16 c, u16 d) { return u64{d} << 48 | u64{c} << 32 | u64{b} << 16 | a; });
  define("mov.split.b32", 3, split<16>);
  define("mov.split.b64", 3, split<32>);
  define("mov.split.b64", 5, split<16>);
}

void define_predicates() {
  define("mov.pred", [](u64 a) { return a != 0; });
  define("not.pred", [](u64 a) { return u64{a == 0}; });
  define("and.pred", [](u64 a, u64 b) { return a & b & 1; });
  define("or.pred", [](u64 a, u64 b) { return (a | b) & 1; });
  define("xor.pred", [](u64 a, u64 b) { return (a ^ b) & 1; });
}

u64 joined(u32 low, u32 high) { return u64{high} << 32 | low; }

void define_permutations() {
  define("shf.l.wrap.b32",
         [](u32 a, u32 b, u32 by) -> u32 { return joined(a, b) << by % 32 >> 32; });
  define("shf.r.wrap.b32", [](u32 a, u32 b, u32 by) -> u32 { return joined(a, b) >> by % 32; });
  define("shf.l.clamp.b32",
         [](u32 a, u32 b, u32 by) -> u32 { return joined(a, b) << std::min(by, 32u) >> 32; });
  define("shf.r.clamp.b32",
         [](u32 a, u32 b, u32 by) -> u32 { return joined(a, b) >> std::min(by, 32u); });
  // Each nibble of the selector picks a byte, or with its top bit that byte's sign.
  define("prmt.b32", [](u32 a, u32 b, u32 selector) {
    u32 result = 0;
    for (int i = 0; i < 4; ++i, selector >>= 4) {
      const u32 byte = joined(a, b) >> 8 * (selector & 7) & 0xff;
      result |= (selector & 8 ? 0xff * (byte >> 7) : byte) << 8 * i;
    }
    return result;
  });
  define("lop3.b32", [](u32 a, u32 b, u32 c, u32 truth_table) {
    u32 result = 0;
    for (int row = 0; row < 8; ++row) {
      const u32 matches = (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
      if (truth_table >> row & 1) result |= matches;
    }
    return result;
  });
}

}  // namespace

void define_integer_instructions() {
  define_signless<u16>();
  define_signless<u32>();
  define_signless<u64>();
  define_signed_or_unsigned<int16_t, int32_t>();
  define_signed_or_unsigned<u16, u32>();
  define_signed_or_unsigned<int32_t, int64_t>();
  define_signed_or_unsigned<u32, u64>();
  define_signed_or_unsigned<int64_t, __int128>();
  define_signed_or_unsigned<u64, unsigned __int128>();
  define_conversions<int8_t>();
  define_conversions<uint8_t>();
  define_moves();
  define_predicates();
  define_permutations();
}

}  // namespace host_runner
