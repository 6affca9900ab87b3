// Walks one slice of a channel norm in either layout.
//
// The caller's bind(get) returns the function to call as f(i, lanes) at each vector, i counting
// from the slice's first element. get(row) is that row of the coefficients, lined up with the
// vector's lanes: one channel in all of them if contiguous, one channel in each if channels-last.
#pragma once

#include "core/statistics.h"
#include "cpu/kernels/sums.h"
#include "cpu/kernels/tiling.h"

namespace warpnorm::cpu::WARPNORM_ISA {

// Channels-last rows that share one load of the coefficients and one update of the sums.
inline constexpr int64_t kRowsTogether = 16;

template <typename Acc>
class SliceWalk {
 public:
  SliceWalk(const ChannelArguments& args, const GroupSet<Acc>& set, Slice slice)
      : coefficients_(set.coefficients),
        channels_(set.channels),
        samples_(slice.samples),
        positions_(slice.positions),
        channel_stride_(args.positions),
        sample_stride_(args.channels * args.positions),
        channels_last_(args.channels_last) {}

  // The same elements, with each `count` whole contiguous channels taken as one.
  SliceWalk pooling(int64_t count) const {
    SliceWalk walk = *this;
    walk.channels_ /= count;
    walk.positions_ *= count;
    walk.channel_stride_ *= count;
    return walk;
  }

  // How far ahead of an element, in elements, lies one that is worth prefetching.
  int64_t ahead() const {
    if (channels_last_) return kRowsTogether * channels_;
    return samples_ > 1 ? sample_stride_ : 512;
  }

  // Stores what f gives, `Together` vectors at a time.
  template <int Together, typename T>
  void write(Span<T> to, const auto& bind) const {
    const auto store = [&, distance = ahead()](int64_t i, Vec<Acc> v, auto lanes) {
      to.prefetch(i + distance);
      to.store(i, v, lanes);
    };
    if (channels_last_) {
      for_each_column([&](int64_t c, int64_t begin, int64_t end, auto lanes) {
        const auto f = bind([&](int row) { return coefficients_.load(row, c); });
        interleave<Together>(begin, end, channels_, lanes, f, store);
      });
      return;
    }
    for (int64_t c = 0; c < channels_; ++c) {
      const auto f = bind([&](int row) { return splat(coefficients_[row][c]); });
      for (int64_t sample = 0; sample < samples_; ++sample) {
        transform<Acc, Together>(c * channel_stride_ + sample * sample_stride_, positions_, f,
                                 store);
      }
    }
  }

  // Writes each channel's sums of the Terms that f gives to rows 0 and 1 of `sums`.
  void sum(Table<Acc> sums, const auto& bind) const {
    if (channels_last_) {
      std::memset(sums[0], 0, 2 * sums.stride * sizeof(Acc));
      for_each_column([&](int64_t c, int64_t begin, int64_t end, auto lanes) {
        const auto f = bind([&](int row) { return coefficients_.load(row, c); });
        Totals<Vec<Acc>> band{};
        interleave<2>(begin, end, channels_, lanes, f,
                      [&](int64_t, Terms<Vec<Acc>> terms, auto) { add(band, terms); });
        sums.store(0, c, sums.load(0, c) + band.terms);
        sums.store(1, c, sums.load(1, c) + band.products);
      });
      return;
    }
    for (int64_t first = 0; first < channels_; first += kLanes<Acc>) {
      const auto totals = total_each<Acc>(std::min(kLanes<Acc>, channels_ - first), [&](int64_t k) {
        const auto f = bind([&](int row) { return splat(coefficients_[row][first + k]); });
        return sum_runs((first + k) * channel_stride_, positions_, samples_, sample_stride_, Acc(1),
                        f);
      });
      sums.store(0, first, totals.terms);
      sums.store(1, first, totals.products);
    }
  }

  // Writes each channel's correction, variance and pivot to rows 0, 1 and 2 of `moments`.
  template <typename T>
  void measure(Table<Acc> moments, Span<T> x) const {
    // One channel that cancels repeats the pass for all. So a first pass, over only a few
    // positions, finds pivots that seldom do.
    SliceWalk part = *this;
    part.coefficients_ = moments;
    part.samples_ = 1;
    part.positions_ = std::min(positions_, kRowsTogether);
    std::memset(moments[2], 0, moments.stride * sizeof(Acc));
    for (int pass = 0;; ++pass) {
      part.sum(moments, [&](auto get) {
        return [&x, distance = ahead(), pivot = get(2)](int64_t i, auto lanes) {
          x.prefetch(i + distance);
          const auto d = x.load(i, lanes) - pivot;
          return Terms<Vec<Acc>>{d, d};
        };
      });
      const Acc inverse_count = 1 / static_cast<Acc>(part.samples_ * part.positions_);
      bool repeat = pass == 0;
      for (int64_t c = 0; c < channels_; c += kLanes<Acc>) {
        const auto found = Moments<Vec<Acc>>::from_means(moments.load(0, c) * inverse_count,
                                                         moments.load(1, c) * inverse_count);
        moments.store(0, c, found.correction);
        moments.store(1, c, found.variance);
        repeat |= any(found.cancelled());
      }
      if (!repeat || pass == kMaxPasses) return;
      for (int64_t c = 0; c < channels_; c += kLanes<Acc>) {
        moments.store(2, c, moments.load(2, c) + moments.load(0, c));
      }
      part.samples_ = samples_;
      part.positions_ = positions_;
    }
  }

 private:
  // Calls f(c, begin, end, lanes) for each vector of channels in each band of rows.
  template <typename F>
  void for_each_column(const F& f) const {
    for (int64_t row = 0; row < positions_; row += kRowsTogether) {
      const int64_t begin = row * channels_;
      const int64_t end = std::min(row + kRowsTogether, positions_) * channels_;
      sweep<Acc>(channels_, [&](int64_t c, auto lanes) { f(c, begin + c, end, lanes); });
    }
  }

  Table<Acc> coefficients_;
  int64_t channels_, samples_, positions_, channel_stride_, sample_stride_;
  bool channels_last_;
};

}  // namespace warpnorm::cpu::WARPNORM_ISA
