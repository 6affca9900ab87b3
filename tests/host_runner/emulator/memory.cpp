#include "emulator/memory.h"

#include <cstring>

#include "emulator/block.h"

namespace host_runner {
namespace {

struct Range {
  uint64_t begin = UINT64_MAX, end = 0;

  void include(Range other) { *this = {std::min(begin, other.begin), std::max(end, other.end)}; }
  bool overlaps(Range other) const { return begin < other.end && other.begin < end; }
};

struct Allowance {
  Range range;
  Use use;
  bool writable;
  Range written, read_noncoherently;  // In this launch.
};

std::vector<Allowance> allowances;
std::vector<std::byte> parameters, local_memory;

// The cache behind ld.global.nc does not see the writes of the same launch.
void check_coherence(Allowance& allowance, Range range, const Request& request) {
  if (request.access == Access::Write) allowance.written.include(range);
  if (request.access == Access::ReadNoncoherent) allowance.read_noncoherently.include(range);
  if (allowance.written.overlaps(allowance.read_noncoherently)) {
    fault("non-coherent read of memory that the kernel writes", request.lane);
  }
}

std::byte* within(std::byte* memory, uint64_t size, const Request& request, const char* overrun) {
  if (request.address & (request.bytes - 1)) fault("misaligned access", request.lane);
  if (request.address >= size || request.address + request.bytes > size) {
    fault(overrun, request.lane);
  }
  return memory + request.address;
}

}  // namespace

void allow(const void* data, int64_t bytes, Use use, bool writable) {
  const auto begin = reinterpret_cast<uint64_t>(data);
  if (data) allowances.push_back({{begin, begin + bytes}, use, writable});
}

void forget_allowances() { allowances.clear(); }

const std::vector<std::byte>& begin_launch(const Kernel& kernel, void** arguments) {
  for (Allowance& allowance : allowances) allowance.written = allowance.read_noncoherently = {};
  parameters.clear();
  for (const auto& [offset, bytes] : kernel.parameters) {
    parameters.resize(offset + bytes);
    std::memcpy(&parameters[offset], *arguments++, bytes);
  }
  return parameters;
}

void poison_local_memory() {
  local_memory.assign(block.shape.count() * block.kernel->local_bytes, std::byte{kPoison});
}

std::byte* locate_global(const Request& request, int bytes) {
  if (request.address & (request.bytes - 1)) fault("misaligned access", request.lane);
  const Range range{request.address, request.address + bytes};
  const bool write = request.access == Access::Write;
  for (Allowance& allowance : allowances) {
    if (range.begin < allowance.range.begin || range.begin >= allowance.range.end) continue;
    if (range.end > allowance.range.end || (write && !allowance.writable)) continue;
    if (allowance.writable) check_coherence(allowance, range, request);
    if (allowance.use == Use::Scratch) record.scratch_bytes += bytes;
    if (allowance.use == Use::Data) {
      record.data_bytes += bytes;
      if (!write) block.warp->note_load(request.lane, bytes);
    }
    return reinterpret_cast<std::byte*>(request.address);
  }
  fault(write ? "write outside the outputs" : "read outside the operands", request.lane);
}

std::byte* locate(Space space, const Request& request) {
  switch (space) {
    case Space::Global:
      return locate_global(request, request.bytes);
    case Space::Shared:
      return shared::locate(request);
    case Space::Local: {
      const int size = block.kernel->local_bytes, thread = block.warp->first_thread + request.lane;
      return within(local_memory.data() + thread * size, size, request, "outside local memory");
    }
    case Space::Parameter:
      if (request.access == Access::Write) fault("write to a parameter", request.lane);
      return within(parameters.data(), parameters.size(), request, "read outside the parameters");
    default: {
      const auto named = static_cast<Space>(request.address >> kSpaceShift);
      if (named >= Space::Generic) return locate(Space::Global, request);
      Request inner = request;
      inner.address &= (uint64_t{1} << kSpaceShift) - 1;
      return locate(named, inner);
    }
  }
}

}  // namespace host_runner
