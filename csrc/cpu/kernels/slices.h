// Walks one slice of a channel norm in either layout.
//
// The caller's bind(get) returns the function to call as f(i, lanes) at each vector, i counting
// from the slice's first element. get(row) is that row of the coefficients, lined up with the
// vector's lanes: one channel in all of them if contiguous, one channel in each if channels-last.
#pragma once

#include "cpu/kernels/tiling.h"

namespace warpnorm::cpu::WARPNORM_ISA {

// Channels-last rows that share one load of the coefficients and one update of the sums.
inline constexpr int64_t kRowsTogether = 16;

template <typename Acc>
class SliceWalk {
 public:
  SliceWalk(const ChannelNorm& args, const Unit<Acc>& unit, Slice slice)
      : coefficients_(unit.coefficients),
        channels_(unit.channels),
        samples_(slice.samples),
        positions_(slice.positions),
        channel_stride_(args.positions),
        sample_stride_(args.channels * args.positions),
        channels_last_(args.channels_last) {}

  // How far ahead of an element, in elements, lies one that is worth prefetching.
  int64_t ahead() const {
    if (channels_last_) return kRowsTogether * channels_;
    return samples_ > 1 ? sample_stride_ : 512;
  }

  template <typename Bind>
  void map(const Bind& bind) const {
    if (channels_last_) {
      for_each_column([&](int64_t c, int64_t begin, int64_t end, auto lanes) {
        const auto f = bind([&](int row) { return coefficients_.load(row, c); });
        for (int64_t i = begin; i < end; i += channels_) f(i, lanes);
      });
      return;
    }
    for (int64_t c = 0; c < channels_; ++c) {
      const auto f = bind([&](int row) { return splat(coefficients_[row][c]); });
      for (int64_t sample = 0; sample < samples_; ++sample) {
        const int64_t start = index(c, sample);
        sweep<Acc>(positions_, [&](int64_t i, auto lanes) { f(start + i, lanes); });
      }
    }
  }

  // Writes each channel's sums of the Terms that f gives to rows 0 and 1 of `sums`.
  template <typename Bind>
  void sum(Table<Acc> sums, const Bind& bind) const {
    if (channels_last_) return sum_columns(sums, coefficients_, bind);
    for (int64_t c = 0; c < channels_; ++c) {
      const auto f = bind([&](int row) { return splat(coefficients_[row][c]); });
      const auto total = sum_terms<Acc>(
          samples_, positions_,
          [&](int64_t sample, int64_t i, auto lanes) { return f(index(c, sample) + i, lanes); });
      sums[0][c] = Acc(total.u);
      sums[1][c] = Acc(total.uv);
    }
  }

  // Writes each channel's correction, variance and pivot to rows 0, 1 and 2 of `moments`.
  template <typename T>
  void measure(Table<Acc> moments, Span<T> x) const {
    const double share = 1 / static_cast<double>(samples_ * positions_);
    if (channels_last_) return measure_columns(moments, x, Acc(share));
    const int64_t distance = ahead();
    for (int64_t c = 0; c < channels_; ++c) {
      const auto load = [&](int64_t sample, int64_t i, auto lanes) {
        x.prefetch(index(c, sample) + i + distance);
        return x.load(index(c, sample) + i, lanes);
      };
      Acc pivot = 0;
      auto found = moments_about(pivot, samples_, positions_, share, load);
      settle(pivot, found, samples_, positions_, share, load);
      moments[0][c] = found.correction;
      moments[1][c] = found.variance;
      moments[2][c] = pivot;
    }
  }

 private:
  int64_t index(int64_t c, int64_t sample) const {
    return c * channel_stride_ + sample * sample_stride_;
  }

  // Calls f(c, begin, end, lanes) for each vector of channels in each band of rows.
  template <typename F>
  void for_each_column(const F& f) const {
    for (int64_t row = 0; row < positions_; row += kRowsTogether) {
      const int64_t begin = row * channels_;
      const int64_t end = std::min(row + kRowsTogether, positions_) * channels_;
      sweep<Acc>(channels_, [&](int64_t c, auto lanes) { f(c, begin + c, end, lanes); });
    }
  }

  template <typename Bind>
  void sum_columns(Table<Acc> sums, Table<Acc> coefficients, const Bind& bind) const {
    std::memset(sums[0], 0, 2 * sums.stride * sizeof(Acc));
    for_each_column([&](int64_t c, int64_t begin, int64_t end, auto lanes) {
      const auto f = bind([&](int row) { return coefficients.load(row, c); });
      Sums<Vec<Acc>> band;
      for (int64_t i = begin; i < end; i += channels_) band.add(f(i, lanes));
      sums.store(0, c, sums.load(0, c) + band.u);
      sums.store(1, c, sums.load(1, c) + band.uv);
    });
  }

  // One channel that cancels repeats the pass for all, so the first band's mean is the pivot.
  template <typename T>
  void measure_columns(Table<Acc> moments, Span<T> x, Acc share) const {
    const int64_t band = std::min(kRowsTogether, positions_), distance = ahead();
    sweep<Acc>(channels_, [&](int64_t c, auto lanes) {
      Vec<Acc> sum{};
      for (int64_t row = 0; row < band; ++row) sum += x.load(row * channels_ + c, lanes);
      moments.store(2, c, sum / Acc(band));
    });
    for (int pass = 1;; ++pass) {
      sum_columns(moments, moments, [&](auto get) {
        return [&x, distance, pivot = get(2)](int64_t i, auto lanes) {
          x.prefetch(i + distance);
          const auto d = x.load(i, lanes) - pivot;
          return Terms<Vec<Acc>>{d, d};
        };
      });
      Vec<Acc> cancelled{};
      for (int64_t c = 0; c < channels_; c += kLanes<Acc>) {
        const auto found =
            Moments<Vec<Acc>>::from_means(moments.load(0, c) * share, moments.load(1, c) * share);
        moments.store(0, c, found.correction);
        moments.store(1, c, found.variance);
        cancelled = found.cancelled() ? splat(Acc(1)) : cancelled;
      }
      if (pass == kMaxPasses || sum_lanes<Acc>(cancelled) == 0) return;
      for (int64_t c = 0; c < channels_; c += kLanes<Acc>) {
        moments.store(2, c, moments.load(2, c) + moments.load(0, c));
      }
    }
  }

  Table<Acc> coefficients_;
  int64_t channels_, samples_, positions_, channel_stride_, sample_stride_;
  bool channels_last_;
};

}  // namespace warpnorm::cpu::WARPNORM_ISA
