#include "cpu/select.h"

#include <ATen/Version.h>
#include <c10/util/Exception.h>
#include <c10/util/env.h>
#include <dlfcn.h>
#include <sys/auxv.h>

#include <atomic>
#include <deque>
#include <mutex>

namespace warpnorm::cpu {

namespace baseline {
extern const Kernels kernels;
}
// A build may leave these out, and then their addresses are null.
namespace avx2 {
[[gnu::weak]] extern const Kernels kernels;
}
namespace avx512 {
[[gnu::weak]] extern const Kernels kernels;
}
namespace avx512_bf16 {
[[gnu::weak]] extern const Kernels kernels;
}
namespace neon_bf16 {
[[gnu::weak]] extern const Kernels kernels;
}

namespace {

std::vector<KernelSet> detect() {
  std::vector<KernelSet> sets;
  const auto offer = [&](const char* name, const Kernels* kernels, bool supported) {
    if (kernels == nullptr || !supported) return;
    // A build for BF16 instructions leaves the other types to the one before it.
    const bool extends = std::string_view(name).ends_with("_bf16");
    sets.push_back({name, extends ? sets.back().kernels : kernels, kernels, &baseline::kernels});
  };
  offer("baseline", &baseline::kernels, true);
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  offer("avx2", &avx2::kernels, has_avx2);
  offer("avx512", &avx512::kernels, has_avx512);
  offer("avx512_bf16", &avx512_bf16::kernels, has_avx512 && __builtin_cpu_supports("avx512bf16"));
#elif defined(__aarch64__)
  offer("neon_bf16", &neon_bf16::kernels, (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0);
#endif
  return sets;
}

const KernelSet* preferred() {
  const auto& sets = instruction_sets();
#ifdef __aarch64__
  // torch's own capability speaks only of SVE there.
  return c10::utils::get_env("ATEN_CPU_CAPABILITY") == "default" ? &sets.front() : &sets.back();
#else
  const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512") return &sets.back();
  const bool use_avx2 = capability == "AVX2" && sets.size() > 1 && sets[1].name == "avx2";
  return use_avx2 ? &sets[1] : &sets.front();
#endif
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
  current() = &loaded.emplace_back(KernelSet{name, kernels, kernels, kernels});
}

}  // namespace warpnorm::cpu
