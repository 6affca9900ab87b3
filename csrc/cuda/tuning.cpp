#include <algorithm>
#include <cstdlib>
#include <sstream>
#include <stdexcept>
#include <string>

#include "cuda/plan.h"

namespace warpnorm::cuda {
namespace {

// A value is a multiple of `step`, from `step` up to `limit`.
struct Setting {
  const char* name;
  int Tuning::* field;
  int step, limit;
};

constexpr Setting kSettings[] = {
    {"row_packs", &Tuning::row_packs, 1, kTilePacks},
    {"row_block", &Tuning::row_block, 32, kContiguousThreads},
    {"row_cache_kb", &Tuning::row_cache_kb, 1, 1024},
    {"backward_elements", &Tuning::backward_elements, 8, 32},
    {"backward_block", &Tuning::backward_block, 32, kBackwardThreads},
    {"pointwise_packs", &Tuning::pointwise_packs, 1, kTilePacks},
    {"pointwise_block", &Tuning::pointwise_block, 32, kBlockThreads},
    {"contiguous_steps", &Tuning::contiguous_steps, 1, 256},
    {"channels_last_steps", &Tuning::channels_last_steps, 1, 256},
};

}  // namespace

Tuning tuning_from_environment() {
  Tuning tuning;
  const char* text = std::getenv("WARPNORM_CUDA_TUNING");
  std::istringstream entries(text ? text : "");
  for (std::string entry; std::getline(entries, entry, ',');) {
    std::istringstream parts(entry);
    std::string name;
    int value = 0;
    std::getline(parts, name, '=') >> value;
    const auto* setting = std::ranges::find(kSettings, name, &Setting::name);
    if (setting == std::end(kSettings) || !parts.eof() || value < setting->step ||
        value > setting->limit || value % setting->step != 0) {
      throw std::runtime_error("warpnorm: WARPNORM_CUDA_TUNING has an invalid entry: " + entry);
    }
    tuning.*setting->field = value;
  }
  return tuning;
}

}  // namespace warpnorm::cuda
