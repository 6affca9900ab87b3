#include "cpu/select.h"

#include <ATen/Version.h>
#include <c10/util/Exception.h>
#include <dlfcn.h>

#include <atomic>
#include <deque>
#include <mutex>

namespace warpnorm::cpu {

namespace baseline {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}
namespace avx512_bf16 {
extern const Kernels kernels;
}

namespace {

std::vector<KernelSet> detect() {
  std::vector<KernelSet> sets = {{"baseline", &baseline::kernels, &baseline::kernels}};
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.push_back({"avx2", &avx2::kernels, &baseline::kernels});
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl")) {
    return sets;
  }
  sets.push_back({"avx512", &avx512::kernels, &baseline::kernels});
  if (!__builtin_cpu_supports("avx512bf16")) return sets;
  sets.push_back({"avx512_bf16", &avx512_bf16::kernels, &baseline::kernels});
#endif
  return sets;
}

const KernelSet* preferred() {
  const auto& sets = instruction_sets();
  const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512") return &sets.back();
  return capability == "AVX2" && sets.size() > 1 ? &sets[1] : &sets.front();
}

std::atomic<const KernelSet*>& current() {
  static std::atomic<const KernelSet*> set = preferred();
  return set;
}

}  // namespace

const std::vector<KernelSet>& instruction_sets() {
  static const std::vector<KernelSet> sets = detect();
  return sets;
}

const KernelSet& selected() { return *current(); }

void select(const std::string& name) {
  for (const KernelSet& set : instruction_sets()) {
    if (set.name == name) {
      current() = &set;
      return;
    }
  }
  const auto* kernels =
      static_cast<const Kernels*>(dlsym(RTLD_DEFAULT, ("warpnorm_kernels_" + name).c_str()));
  TORCH_CHECK_VALUE(kernels, "warpnorm: this machine has no CPU kernels named '", name, "'");
  static std::mutex mutex;
  static std::deque<KernelSet> loaded;  // Never shrinks: another thread may be using an entry.
  const std::scoped_lock lock(mutex);
  current() = &loaded.emplace_back(KernelSet{name, kernels, kernels});
}

}  // namespace warpnorm::cpu
