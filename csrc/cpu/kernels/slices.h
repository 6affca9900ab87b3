// Walks one slice of a channel norm in either layout.
//
// The caller's bind(get) returns the function to call as f(i, later, lanes) at each vector. i
// counts from the slice's first element, and `later` is an element to prefetch. get(row) is that
// row of the coefficients, lined up with the vector's lanes: one channel in all of them if
// contiguous, one channel in each if channels-last.
#pragma once

#include "core/statistics.h"
#include "cpu/kernels/sums.h"
#include "cpu/kernels/tiling.h"

namespace warpnorm::cpu::WARPNORM_ISA {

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
        ahead_(slice.samples > 1 ? sample_stride_ : kAhead),
        channels_last_(args.channels_last) {}

  // The same elements, with each `count` whole contiguous channels taken as one.
  SliceWalk pooling(int64_t count) const {
    SliceWalk walk = *this;
    walk.channels_ /= count;
    walk.positions_ *= count;
    walk.channel_stride_ *= count;
    return walk;
  }

  // Stores what f gives, `Together` vectors at a time.
  template <int Together, typename T>
  void write(Span<T> to, const auto& bind) const {
    const auto bind_fetching = [&](auto get) {
      return [&, f = bind(get)](int64_t i, int64_t later, auto lanes) {
        to.prefetch(later);
        return f(i, later, lanes);
      };
    };
    const auto store = [&](int64_t i, Vec<Acc> v, auto lanes) { to.store(i, v, lanes); };
    if (channels_last_) {
      for_each_column(bind_fetching, [&](int64_t, int64_t begin, int64_t end, auto lanes, auto f) {
        interleave<Together>(begin, end, channels_, lanes, f, store);
      });
      return;
    }
    for (int64_t c = 0; c < channels_; ++c) {
      const auto f = bind_channel(bind_fetching, c);
      for (int64_t sample = 0; sample < samples_; ++sample) {
        const int64_t begin = c * channel_stride_ + sample * sample_stride_;
        if (positions_ < kLanes<Acc>) {
          store(begin, f(begin, Part{positions_}), Part{positions_});
          continue;
        }
        // Whole vectors are quicker than a tail, so the last overlaps the one before. It is read
        // first, since the output may be the input.
        const int64_t last = begin + positions_ - kLanes<Acc>;
        const Vec<Acc> ending = f(last, Full{});
        interleave<Together>(begin, last, kLanes<Acc>, Full{}, f, store);
        store(last, ending, Full{});
      }
    }
  }

  // Writes each channel's sums of the Terms that f gives to rows 0 and 1 of `sums`.
  template <int Together>
  void sum(Table<Acc> sums, const auto& bind) const {
    if (channels_last_) {
      std::memset(sums[0], 0, 2 * sums.stride * sizeof(Acc));
      for_each_column(bind, [&](int64_t c, int64_t begin, int64_t end, auto lanes, auto f) {
        Totals<Vec<Acc>> band{};
        interleave<Together>(begin, end, channels_, lanes, f,
                             [&](int64_t, Terms<Vec<Acc>> terms, auto) { add(band, terms); });
        sums.store(0, c, sums.load(0, c) + band.terms);
        sums.store(1, c, sums.load(1, c) + band.products);
      });
      return;
    }
    for (int64_t first = 0; first < channels_; first += kLanes<Acc>) {
      const auto totals = total_each<Acc>(std::min(kLanes<Acc>, channels_ - first), [&](int64_t k) {
        const auto f = bind_channel(bind, first + k);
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
    part.positions_ = std::min(positions_, kFirstPositions);
    std::memset(moments[2], 0, moments.stride * sizeof(Acc));
    for (int pass = 0;; ++pass) {
      part.template sum<4>(moments, [&](auto get) {
        return [&x, pivot = get(2)](int64_t i, int64_t later, auto lanes) {
          x.prefetch(later);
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
  static constexpr int64_t kAhead = 512;  // In elements: about the latency of main memory.
  static constexpr int64_t kFirstPositions = 16;

  // The f(i, lanes) of one contiguous channel.
  auto bind_channel(const auto& bind, int64_t c) const {
    return [f = bind([&](int row) { return splat(coefficients_[row][c]); }), ahead = ahead_](
               int64_t i, auto lanes) { return f(i, i + ahead, lanes); };
  }

  // Calls visit(c, begin, end, lanes, f) for each vector of channels in each band of rows. A band
  // is read down its columns, but prefetched in the order of memory, which is how that is quickest.
  void for_each_column(const auto& bind, const auto& visit) const {
    const int64_t band = band_rows(channels_);
    int64_t later = band * channels_ + kAhead;
    for (int64_t row = 0; row < positions_; row += band) {
      const int64_t begin = row * channels_, end = std::min(row + band, positions_) * channels_;
      sweep<Acc>(channels_, [&](int64_t c, auto lanes) {
        const auto f = bind([&](int row) { return coefficients_.load(row, c); });
        visit(c, begin + c, end, lanes,
              [&](int64_t i, auto lanes) { return f(i, later += count_of<Acc>(lanes), lanes); });
      });
    }
  }

  Table<Acc> coefficients_;
  int64_t channels_, samples_, positions_, channel_stride_, sample_stride_, ahead_;
  bool channels_last_;
};

}  // namespace warpnorm::cpu::WARPNORM_ISA
