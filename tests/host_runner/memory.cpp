// Checks each access to global memory against what the call was given.
#include "emulator.h"

namespace host_runner {
namespace {

struct Allowance {
  uintptr_t begin, end;
  Use use;
  bool writable;
};

std::vector<Allowance> allowances;

}  // namespace

int bytes_in_flight;

void allow(const void* data, int64_t bytes, Use use, bool writable) {
  const auto begin = reinterpret_cast<uintptr_t>(data);
  if (data) allowances.push_back({begin, begin + bytes, use, writable});
}

void forget_allowances() { allowances.clear(); }

void check_access(const void* address, size_t bytes, size_t alignment, bool write) {
  const auto begin = reinterpret_cast<uintptr_t>(address);
  if (begin & (alignment - 1)) fault("misaligned access");
  for (const Allowance& allowance : allowances) {
    if (begin < allowance.begin || begin + bytes > allowance.end) continue;
    if (write && !allowance.writable) continue;
    if (allowance.use == Use::Scratch) record.scratch_bytes += bytes;
    if (allowance.use == Use::Data) {
      record.data_bytes += bytes;
      if (!write) note_bytes_in_flight(bytes_in_flight += bytes);
    }
    return;
  }
  fault(write ? "write outside the outputs" : "read outside the operands");
}

}  // namespace host_runner
