// What the row kernels of both directions share: constants and statistics.
#pragma once

#include "cuda/tile.cuh"

namespace warpnorm::cuda {

// Converted on the host, which spares each thread a division and all arithmetic in double.
template <typename Acc>
struct RowConstants {
  Acc share;  // 1 / width
  Acc weight_offset;
  Acc eps;

  explicit RowConstants(const RowNorm& args, double eps = 0)
      : share(1 / static_cast<Acc>(args.width)),
        weight_offset(static_cast<Acc>(args.weight.data ? args.weight_offset : 0)),
        eps(static_cast<Acc>(eps)) {}

  // From a pack of the weight, or of ones if there is none.
  template <int N>
  WARPNORM_DEVICE Pack<Acc, N> scale(Pack<Acc, N> weight) const {
    unrolled<N>([&](int i) { weight[i] += weight_offset; });
    return weight;
  }
};

// Saved as row_stats_size describes. A row that is not centred has only its rstd.
template <typename Acc>
struct RowStats {
  Acc rstd = 0, pivot = 0, correction = 0;

  WARPNORM_DEVICE Acc xhat(Acc x) const { return fma(x - pivot, rstd, -correction * rstd); }

  static WARPNORM_DEVICE RowStats read(const RowNorm& args, int64_t row, bool centered) {
    const Acc* saved = address(args, row, centered);
    if (!centered) return {load(saved)};
    return {load(saved), load(saved + 1), load(saved + 2)};
  }
  WARPNORM_DEVICE void write(const RowNorm& args, int64_t row, bool centered) const {
    Acc* saved = address(args, row, centered);
    store(saved, rstd);
    if (!centered) return;
    store(saved + 1, pivot);
    store(saved + 2, correction);
  }

 private:
  static WARPNORM_DEVICE Acc* address(const RowNorm& args, int64_t row, bool centered) {
    return static_cast<Acc*>(args.stats) + row * row_stats_size(centered);
  }
};

}  // namespace warpnorm::cuda
