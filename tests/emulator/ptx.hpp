// Reads PTX text into kernels. It knows the syntax and the declarations; instructions.hpp knows what each one does.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <sstream>
#include <string>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;

// Something that would be an error, or undefined, on a GPU.
struct Fault {
  CUresult code;
  std::string message;
};

// `@!%p1 ld.global.v2.f32 {%f1, %f2}, [%rd1+8]` has the words ld, global, v2 and f32, and two operands.
struct Statement {
  std::string text, guard;
  std::vector<std::string> words;
  std::vector<std::vector<std::string>> operands;  // A vector, an address and `a|b` each have several parts.
};

struct Variable {
  size_t offset, size;
};

struct Entry {
  std::string name;
  std::vector<Statement> statements;  // Declarations of registers stay among them, since a block may reuse a name.
  std::map<std::string, size_t> labels, symbols;
  std::vector<Variable> parameters;
  size_t parameter_bytes = 0, shared_bytes = 0, local_bytes = 0, most_threads = 1024;
};

inline std::vector<std::string> split(std::string text, const std::string& separators) {
  for (char& c : text)
    if (separators.find(c) != std::string::npos) c = ' ';
  std::istringstream stream(text);
  std::vector<std::string> parts;
  for (std::string part; stream >> part;) parts.push_back(part);
  return parts;
}

// The bytes of a type such as f32, or 0 for any other word.
inline size_t size_of(const std::string& type) {
  if (type == "pred" || type == "tf32") return 4;
  bool is_type = type.size() > 1 && std::string("busf").find(type[0]) != std::string::npos && isdigit(type[1]);
  return is_type ? std::stoi(type.substr(1)) / 8 : 0;
}

// Gives `.shared .align 16 .b8 name[64]`, or the like, a place at the end of a space that has `used` bytes.
inline Variable declare(Entry& entry, const std::string& text, size_t& used) {
  auto words = split(text, ".[]");
  size_t alignment = 0, element = 1, count = text.find("[]") == std::string::npos;
  if (count && text.find('[') != std::string::npos) count = std::stoul(words.back()), words.pop_back();
  for (size_t k = 0; k + 1 < words.size() && words[k] != "ptr"; k++) {
    if (words[k] == "align") alignment = std::stoul(words[k + 1]);
    if (size_of(words[k])) element = size_of(words[k]);
  }
  alignment = std::max(alignment, element);
  Variable variable{(used + alignment - 1) / alignment * alignment, element * count};
  used = variable.offset + variable.size;
  entry.symbols[words.back()] = variable.offset;
  return variable;
}

inline Statement parse_statement(const std::string& text) {
  Statement statement{text};
  std::istringstream stream(text);
  std::string opcode, rest, operand;
  stream >> opcode;
  if (opcode[0] == '@') statement.guard = opcode.substr(1), stream >> opcode;
  statement.words = split(opcode, ".");
  std::getline(stream, rest, '\0');
  int depth = 0;
  for (char c : rest + ",") {
    depth += (c == '{') - (c == '}');
    if (c != ',' || depth) {
      operand += c;
    } else {
      if (auto parts = split(operand, "{}[]+,|"); !parts.empty()) statement.operands.push_back(parts);
      operand.clear();
    }
  }
  return statement;
}

// Reads from after the opening brace to the closing one.
inline void parse_body(Entry& entry, const std::string& ptx, size_t at) {
  for (int depth = 1; depth;) {
    at = ptx.find_first_not_of(" \t\r\n", at);
    if (ptx.at(at) == '{' || ptx[at] == '}') {
      depth += ptx[at++] == '{' ? 1 : -1;
      continue;
    }
    size_t word_end = ptx.find_first_of(" \t\r\n;", at);
    std::string word = ptx.substr(at, word_end - at);
    if (word.back() == ':') {
      entry.labels[word.substr(0, word.size() - 1)] = entry.statements.size();
      at = word_end;
      continue;
    }
    size_t end = ptx.find(word == ".loc" ? '\n' : ';', at);
    std::string text = ptx.substr(at, end - at);
    std::replace(text.begin(), text.end(), '\t', ' ');
    at = end + 1;
    if (word == ".shared") declare(entry, text, entry.shared_bytes);
    else if (word == ".local") declare(entry, text, entry.local_bytes);
    else if (word != ".loc" && word != ".pragma") entry.statements.push_back(parse_statement(text));
  }
}

inline std::vector<Entry> parse_module(const std::string& source) {
  std::string ptx;
  std::vector<std::string> fixed_shared, dynamic_shared;
  std::istringstream lines(source);
  for (std::string line; std::getline(lines, line);) {
    line = line.substr(0, line.find("//"));
    if (line.rfind(".", 0) == 0 && line.find(".shared ") != std::string::npos)
      (line.find("[]") == std::string::npos ? fixed_shared : dynamic_shared).push_back(line.substr(0, line.find(';')));
    ptx += line + "\n";
  }
  std::vector<Entry> entries;
  for (size_t at = ptx.find(".entry"); at != std::string::npos; at = ptx.find(".entry", at + 1)) {
    size_t open = ptx.find('(', at), close = ptx.find(')', open), body = ptx.find('{', close);
    Entry& entry = entries.emplace_back(Entry{split(ptx.substr(at, open - at), "")[1]});
    std::istringstream parameters(ptx.substr(open + 1, close - open - 1));
    for (std::string text; std::getline(parameters, text, ',') && !split(text, "").empty();)
      entry.parameters.push_back(declare(entry, text, entry.parameter_bytes));
    if (size_t limit = ptx.find(".maxntid", close); limit < body) entry.most_threads = std::stoul(ptx.substr(limit + 8, 9));
    for (auto& text : fixed_shared) declare(entry, text, entry.shared_bytes);
    parse_body(entry, ptx, body + 1);
    for (auto& text : dynamic_shared) declare(entry, text, entry.shared_bytes);
  }
  return entries;
}
