// What gpu.py calls. A function that can fail returns the error, or null.
#include <stdexcept>

#include "emulator/device.h"
#include "emulator/memory.h"

using namespace host_runner;

namespace {

template <typename F>
const char* error_of(F&& f) {
  static std::string error;
  try {
    f();
    return nullptr;
  } catch (const std::exception& caught) {
    return (error = caught.what()).c_str();
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void host_runner_configure(const Settings* chosen) { settings = *chosen; }

void host_runner_observe(void (*f)(const Record*)) { observer = f; }

const char* host_runner_define(const char* name, const char* listing) {
  return error_of([&] { define_kernel(name, listing); });
}

// With the next one, for kernels that have no host code. An allowance lasts for one launch.
void host_runner_allow(const void* data, int64_t bytes, bool writable) {
  allow(data, bytes, writable ? Use::Other : Use::Data, writable);
}

const char* host_runner_launch(const char* name, const Extent* grid, const Extent* shape,
                               int shared_bytes, void** arguments) {
  const char* error = error_of([&] {
    if (!launch(kernel_named(name), *grid, *shape, shared_bytes, arguments)) {
      throw std::runtime_error("host runner: could not launch outside the device's limits");
    }
  });
  forget_allowances();
  return error;
}

}  // extern "C"
#pragma GCC visibility pop
