// How the channel norms divide their work.
//
// A GroupSet is some whole groups: some channels of one sample, or of all samples if statistics
// span the batch. It is cut into slices, and goes through three phases: reduce each slice to
// partial sums per channel, combine those into coefficients per channel, apply them to each slice.
// The cuts depend on the shape alone, so the bits do not depend on which thread does what.
#pragma once

#include "cpu/kernels/column_sums.h"
#include "cpu/kernels/loops.h"

namespace warpnorm::cpu::WARPNORM_ISA {

// Channels-last rows go in bands, which share one load of the coefficients and one update of the
// sums. Long rows often lie a multiple of 4 KB apart, where more would evict each other from L1.
inline int64_t band_rows(int64_t channels) { return channels < 128 ? 16 : channels < 512 ? 8 : 4; }

// Rows of per-channel values. A vector may be stored at any channel of one.
template <typename Acc>
struct Table {
  Acc* data;
  int64_t stride;

  Acc* operator[](int64_t row) const { return data + row * stride; }
  Vec<Acc> load(int64_t row, int64_t i) const {
    return load_lanes<Vec<Acc>>((*this)[row] + i, Full{});
  }
  void store(int64_t row, int64_t i, Vec<Acc> v) const { store_lanes((*this)[row] + i, v, Full{}); }
};

template <typename Acc>
struct GroupSet {
  static constexpr int kCoefficientRows = 7, kPartialRows = 3;

  int64_t block, sample;  // A block of samples shares its sums for the parameter gradients.
  int64_t channel, channels;
  Table<Acc> coefficients;  // Followed in memory by each slice's partials.

  Table<Acc> partials(int64_t slice) const {
    return {coefficients[kCoefficientRows + slice * kPartialRows], coefficients.stride};
  }
};

struct Slice {
  int64_t offset;  // Of the first element.
  int64_t samples, positions;
};

class Tiling {
 public:
  // A call that `sums` nothing is cut so that it passes through memory in order.
  Tiling(const ChannelArguments& args, bool sums)
      : args_(args),
        per_sample_(args.reduction == Reduction::Group),
        sums_(sums),
        group_channels(args.channels / args.groups),
        group_size(group_channels * args.positions * (per_sample_ ? 1 : args.samples)),
        blocks(per_sample_ ? RowBlocks::for_sums(args.samples, args.channels * args.positions)
                           : RowBlocks(1, 1)) {
    const int64_t set_samples = per_sample_ ? 1 : args.samples;
    if (args.channels_last) {
      span_ = args.channels;
      slice_positions_ = slice_rows();
    } else {
      const int64_t size = sums ? group_size : args.positions;
      span_ = group_channels * std::clamp<int64_t>(kSetElements / size, 1, args.groups);
      slice_positions_ = std::min(args.positions, kSliceElements);
      const int64_t run = sums ? args.positions : span_ * args.positions;
      slice_samples_ = std::clamp<int64_t>(kSliceElements / run, 1, set_samples);
    }
    // With enough positions, sums for every single sample are small, and spread the work best.
    if (per_sample_ && args.positions >= kFewestRows) blocks = RowBlocks(args.samples, 1);
    spans_ = ceil_div(args.channels, span_);
    position_slices_ = ceil_div(args.positions, slice_positions_);
    slices = position_slices_ * ceil_div(set_samples, slice_samples_);
    if (!args.channels_last && slices == 1) pooled = group_channels;
  }

  template <typename Acc>
  Slice slice(const GroupSet<Acc>& set, int64_t index) const {
    const int64_t step = index < position_slices_ ? 0 : index / position_slices_;
    const int64_t sample = set.sample + step * slice_samples_;
    const int64_t position = (index - step * position_slices_) * slice_positions_;
    return {args_.channels_last
                ? (sample * args_.positions + position) * args_.channels
                : (sample * args_.channels + set.channel) * args_.positions + position,
            std::min(slice_samples_, args_.samples - sample),
            std::min(slice_positions_, args_.positions - position)};
  }

  // The index of the statistics of a set's first group.
  template <typename Acc>
  int64_t first_group(const GroupSet<Acc>& set) const {
    return set.sample * args_.groups + set.channel / group_channels;
  }

  // Calls process(for_each_set, for_each_slice) until every set has been through it. With sets
  // enough, each thread takes whole ones, which then stay in its cache between the phases. Else
  // all threads share each phase, so that one large image still uses them all.
  template <typename Acc, typename F>
  void run(Runtime& runtime, const F& process) const {
    const int64_t jobs = blocks.count * spans_, threads = runtime.threads;
    const int64_t set_elements = span_ / group_channels * group_size;
    const bool whole = jobs % threads == 0 || jobs >= 8 * threads || slices == 1;
    const int64_t workers = whole ? std::min(jobs, threads) : jobs;

    const int64_t stride = (ceil_div(span_, kLanes<Acc>) + 1) * kLanes<Acc>;
    const int64_t partial_rows = (sums_ ? slices : 1) * GroupSet<Acc>::kPartialRows;
    const int64_t size = stride * (GroupSet<Acc>::kCoefficientRows + partial_rows);
    auto* const memory = static_cast<Acc*>(runtime.scratch(workers * size * sizeof(Acc)));
    const auto with_set = [&](int64_t worker, int64_t job, int64_t round, const auto& f) {
      const int64_t block = job / spans_, channel = job % spans_ * span_;
      const int64_t sample = blocks.begin(block) + round;
      if (sample >= blocks.end(block)) return;
      f(GroupSet<Acc>{block,
                      sample,
                      channel,
                      std::min(span_, args_.channels - channel),
                      {memory + worker * size, stride}});
    };
    const auto each = [&](int64_t count, int64_t elements, const auto& f) {
      parallel_for(runtime, count, elements, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) f(i);
      });
    };

    if (whole) {
      each(workers, jobs / workers * blocks.size * set_elements, [&](int64_t worker) {
        const int64_t begin = jobs * worker / workers, end = jobs * (worker + 1) / workers;
        for (int64_t i = begin * blocks.size; i < end * blocks.size; ++i) {
          with_set(worker, i / blocks.size, i % blocks.size, [&](const GroupSet<Acc>& set) {
            process([&](const auto& f) { f(set); },
                    [&](const auto& f) {
                      for (int64_t index = 0; index < slices; ++index) f(set, index);
                    });
          });
        }
      });
      return;
    }
    for (int64_t round = 0; round < blocks.size; ++round) {
      process(
          [&](const auto& f) {
            each(jobs, span_ * slices, [&](int64_t job) { with_set(job, job, round, f); });
          },
          [&](const auto& f) {
            each(jobs * slices, ceil_div(set_elements, slices), [&](int64_t i) {
              with_set(i / slices, i / slices, round,
                       [&](const GroupSet<Acc>& set) { f(set, i % slices); });
            });
          });
    }
  }

 private:
  // Of a channels-last slice. Few slices come to a power of two, which threads share evenly.
  int64_t slice_rows() const {
    const int64_t band = band_rows(args_.channels);
    const int64_t fewest = sums_ ? kFewestRows : ceil_div(kSliceElements, args_.channels);
    int64_t count = 1;
    while (count < kSlicesWanted && count * fewest < args_.positions) count *= 2;
    return std::min(ceil_div(args_.positions, count * band), kMostBands) * band;
  }

  // A set of small groups fits the L2 cache with its gradients.
  static constexpr int64_t kSetElements = 16384;
  // One channel's share of a contiguous slice.
  static constexpr int64_t kSliceElements = 16384;
  // A channels-last slice has rows enough to outweigh its partials, and bands few enough for one
  // float accumulator. Between the two, there are slices enough for several threads.
  static constexpr int64_t kFewestRows = 128, kMostBands = 64, kSlicesWanted = 16;

  const ChannelArguments& args_;
  bool per_sample_, sums_;
  int64_t span_ = 0, spans_ = 0;  // Channels to a set, and sets across the channels.
  int64_t slice_samples_ = 1, slice_positions_ = 0, position_slices_ = 0;

 public:
  int64_t group_channels, group_size;
  RowBlocks blocks;
  int64_t slices = 0;  // To a set.
  int64_t pooled = 1;  // Adjacent channels of a group that forward measures as one.
};

}  // namespace warpnorm::cpu::WARPNORM_ISA
