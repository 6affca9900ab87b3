// The Arm process. Each byte that it reads is the index of a kernel to run, which it echoes after.
#include <unistd.h>

#include <array>
#include <bit>
#include <cstdlib>
#include <memory>
#include <vector>

#include "arm_runner/arena.h"
#include "core/backend.h"

namespace warpnorm::cpu::WARPNORM_ISA {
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
  const auto kernels = std::bit_cast<Table>(warpnorm::cpu::WARPNORM_ISA::kernels);
  const char* arguments = map_arena(std::atoi(argv[1]));
  for (uint8_t index = 0; read(STDIN_FILENO, &index, 1) == 1;) {
    SerialRuntime runtime;
    kernels.at(index)(arguments, runtime);
    if (write(STDOUT_FILENO, &index, 1) != 1) return 1;
  }
}
