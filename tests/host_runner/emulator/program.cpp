#include "emulator/program.h"

#include <charconv>
#include <map>
#include <stdexcept>
#include <string_view>

#include "emulator/block.h"
#include "emulator/instructions/table.h"

namespace host_runner {
namespace {

std::map<std::string, Kernel> kernels;

const std::map<std::string_view, uint32_t (*)(int)> kSpecialRegisters = {
    {"%tid.x", [](int thread) { return block.shape.at(thread).x; }},
    {"%tid.y", [](int thread) { return block.shape.at(thread).y; }},
    {"%tid.z", [](int thread) { return block.shape.at(thread).z; }},
    {"%ntid.x", [](int) { return block.shape.x; }},
    {"%ntid.y", [](int) { return block.shape.y; }},
    {"%ntid.z", [](int) { return block.shape.z; }},
    {"%ctaid.x", [](int) { return block.index.x; }},
    {"%ctaid.y", [](int) { return block.index.y; }},
    {"%ctaid.z", [](int) { return block.index.z; }},
    {"%nctaid.x", [](int) { return block.grid.x; }},
    {"%nctaid.y", [](int) { return block.grid.y; }},
    {"%nctaid.z", [](int) { return block.grid.z; }},
    {"%laneid", [](int thread) { return static_cast<uint32_t>(thread % kLanes); }},
};

// Takes `text` apart from the front.
struct Reader {
  std::string_view text;

  std::string_view until(char separator) {
    const std::string_view part = text.substr(0, text.find(separator));
    text.remove_prefix(std::min(part.size() + 1, text.size()));
    return part;
  }
  template <typename T = int>
  T number() {
    const std::string_view word = until(' ');
    T value{};
    if (std::from_chars(word.begin(), word.end(), value).ec != std::errc{}) {
      throw std::runtime_error("a number as large as " + std::string(word));
    }
    return value;
  }
};

Instruction read_instruction(std::string_view opcode, Reader line) {
  Instruction instruction{};
  instruction.guard = line.number<int16_t>();
  instruction.negated = line.number();
  instruction.immediate = line.number<int64_t>();
  while (!line.text.empty() && instruction.count < Instruction::kMaxOperands) {
    instruction.operands[instruction.count++] = line.number<uint16_t>();
  }
  const Definition definition = look_up(opcode, instruction.count);
  instruction.run = definition.run;
  instruction.control = definition.control;
  if (instruction.guard != Instruction::kAlways && instruction.control >= Control::MeetWarp) {
    throw std::runtime_error(std::string(opcode) + " under a predicate");
  }
  return instruction;
}

}  // namespace

void define_kernel(const std::string& name, const char* listing) {
  Reader lines{listing}, head{lines.until('\n')};
  Kernel kernel{name, head.number(), head.number(), head.number(), head.number()};
  while (!lines.text.empty()) {
    Reader line{lines.until('\n')};
    const std::string_view kind = line.until(' ');
    if (kind == "parameter") {
      kernel.parameters.push_back({line.number(), line.number()});
    } else if (kind == "constant") {
      kernel.constants.push_back({line.number(), line.number<uint64_t>()});
    } else if (kind == "special") {
      const int slot = line.number();
      if (!kSpecialRegisters.contains(line.text)) throw std::runtime_error(std::string(line.text));
      kernel.specials.push_back({slot, kSpecialRegisters.at(line.text)});
    } else {
      kernel.code.push_back(read_instruction(kind, line));
    }
  }
  kernels[name] = std::move(kernel);
}

const Kernel& kernel_named(const std::string& name) { return kernels.at(name); }

}  // namespace host_runner
