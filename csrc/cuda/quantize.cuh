// The end of a quantized norm: scale = max|y| / the largest code, and q = y / scale, in bytes.
#pragma once

#include "core/arguments.h"
#include "cuda/formats.cuh"
#include "cuda/team.cuh"

namespace warpnorm::cuda {

// A byte for each of N values.
template <int N>
using Bytes = std::conditional_t<N == 8, uint64_t, std::conditional_t<N == 4, uint32_t, uint8_t>>;

template <typename Step, int N>
WARPNORM_DEVICE Bytes<N> encode_pack(const Pack<float, N>& x, DType dtype) {
  Bytes<N> bytes = 0;
  if constexpr (kConvertsToFloat8 && N > 1) {
    if (dtype == DType::Float8) {
      unrolled<N / 2>(
          [&](int i) { bytes |= Bytes<N>{float8_pair(x[2 * i], x[2 * i + 1])} << 16 * i; });
      return bytes;
    }
    dtype = DType::Int8;  // Which leaves the other encoding out of the kernel.
  }
  unrolled<N>([&](int i) {
    bytes |= static_cast<Bytes<N>>(Step::template encode<Math<float>>(x[i], dtype)) << 8 * i;
  });
  return bytes;
}

// for_each_output(visit) calls visit(tile, pack, y). Every thread of the block must call this.
template <typename Step, typename F, typename ForEachOutput>
WARPNORM_DEVICE void write_quantized(const RowArguments& args, int64_t row,
                                     ForEachOutput for_each_output) {
  using M = Math<float>;
  const Array& output = args.writes[kOutput];
  uint32_t peak = 0;  // As an integer, among which a NaN is the largest.
  for_each_output([&](const auto&, int, const auto& y) {
    unrolled<F::kSize>([&](int i) { peak = max(peak, M::as_words(y[i]) & 0x7fffffffU); });
  });
  const float scale = Step::template scale_of<M>(M::as_values(team_max(peak)), output.dtype);
  if (threadIdx.x == 0 && row < args.rows) store(static_cast<float*>(args.stats) + row, scale);

  const float inverse = 1 / scale;
  for_each_output([&](const auto& tile, int pack, const auto& y) {
    const auto quotients = pack_of<F::kSize>([&](int i) {
      const float rough = y[i] * inverse;  // One step of Newton's makes it the quotient.
      return fma(fma(-rough, scale, y[i]), inverse, rough);
    });
    // The output is a fresh tensor, in which a pack is always aligned.
    auto* to = static_cast<uint8_t*>(output.data) + row * args.width + tile.column(pack);
    store(reinterpret_cast<Bytes<F::kSize>*>(to), encode_pack<Step>(quotients, output.dtype));
  });
}

}  // namespace warpnorm::cuda
