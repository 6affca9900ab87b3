// The Arm process. It reads which kernel to run, and echoes the request when that has returned.
#include <unistd.h>

#include <array>
#include <bit>
#include <cstdlib>
#include <memory>
#include <vector>

#include "arm_runner/arena.h"
#include "core/backend.h"

namespace warpnorm::cpu::baseline {
extern const Kernels kernels;
}
// A build for BF16 instructions has no other type.
namespace warpnorm::cpu::BFLOAT16_ISA {
extern const Kernels kernels;
}

namespace {

class SerialRuntime final : public warpnorm::Runtime {
 public:
  void* scratch(int64_t bytes) override {
    return scratch_.emplace_back(std::aligned_alloc(64, (bytes + 63) / 64 * 64), std::free).get();
  }
  void parallel_for(int64_t count, int64_t, Task task, const void* closure) override {
    task(closure, 0, count);
  }

 private:
  std::vector<std::shared_ptr<void>> scratch_;
};

}  // namespace

int main(int, char** argv) {
  using Kernel = void (*)(const void* arguments, warpnorm::Runtime&);
  using Table = std::array<Kernel, sizeof(warpnorm::Kernels) / sizeof(Kernel)>;
  const auto kernels = std::bit_cast<Table>(warpnorm::cpu::baseline::kernels);
  const auto bfloat16 = std::bit_cast<Table>(warpnorm::cpu::BFLOAT16_ISA::kernels);
  const char* arguments = map_arena(std::atoi(argv[1]));
  for (Request request{}; read(STDIN_FILENO, &request, sizeof request) == sizeof request;) {
    SerialRuntime runtime;
    (request.bfloat16 ? bfloat16 : kernels).at(request.index)(arguments, runtime);
    if (write(STDOUT_FILENO, &request, sizeof request) != sizeof request) return 1;
  }
}
