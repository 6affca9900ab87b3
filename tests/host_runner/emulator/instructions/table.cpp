#include "emulator/instructions/table.h"

#include <algorithm>
#include <cctype>
#include <functional>
#include <map>
#include <stdexcept>

namespace host_runner {
namespace {

std::map<std::string, std::map<int, Definition>> table;  // By opcode and number of operands.

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts(1);
  for (char letter : text) {
    if (letter == separator) {
      parts.emplace_back();
    } else {
      parts.back() += letter;
    }
  }
  return parts;
}

bool is_type(const std::string& word) {
  const size_t digits = word.find_first_not_of("bsuf");
  return word == "pred" || (digits > 0 && digits < word.size() && std::isdigit(word[digits]));
}

// The name, the modifiers in alphabetical order, and then the types.
std::string canonical(std::string_view opcode) {
  std::vector<std::string> words = split(opcode, '.');
  std::sort(words.begin() + 1,
            std::stable_partition(words.begin() + 1, words.end(), std::not_fn(is_type)));
  std::string key;
  for (const std::string& word : words) key += word + '.';
  return key;
}

bool fill_table() {
  define_integer_instructions();
  define_float_instructions();
  define_half_instructions();
  define_approximate_instructions();
  define_memory_instructions();
  define_control_instructions();
  return true;
}

}  // namespace

void define(const std::string& pattern, int operands, Handler run, Control control) {
  const size_t open = pattern.find('{'), close = pattern.find('}');
  if (open == std::string::npos) {
    table[canonical(pattern)][operands] = {run, control};
    return;
  }
  for (const std::string& choice : split(pattern.substr(open + 1, close - open - 1), ',')) {
    define(pattern.substr(0, open) + choice + pattern.substr(close + 1), operands, run, control);
  }
}

Definition look_up(std::string_view opcode, int operands) {
  [[maybe_unused]] static const bool filled = fill_table();
  static std::map<std::string, const std::map<int, Definition>*, std::less<>> seen;
  if (!seen.contains(opcode)) {
    const auto found = table.find(canonical(opcode));
    if (found == table.end()) throw std::runtime_error(std::string(opcode));
    seen[std::string(opcode)] = &found->second;
  }
  const auto& forms = *seen.find(opcode)->second;
  if (!forms.contains(operands)) {
    throw std::runtime_error(std::string(opcode) + " with " + std::to_string(operands) +
                             " operands");
  }
  return forms.at(operands);
}

}  // namespace host_runner
