// What each PTX instruction does, after NVIDIA's "Parallel Thread Execution ISA".
// Each word of an opcode must be understood. One that is left over makes the instruction unknown, which is an error.
#pragma once

#include <bit>
#include <cmath>
#include <limits>
#include <type_traits>

#include "warps.hpp"

// Where shared and local memory lie among generic addresses. No allocation is there.
constexpr u64 SHARED_WINDOW = 1ull << 60, LOCAL_WINDOW = 1ull << 61;

template <class T>
using Wide = std::conditional_t<sizeof(T) == 2, std::conditional_t<std::is_signed_v<T>, s32, u32>,
                                std::conditional_t<std::is_signed_v<T>, s64, u64>>;

inline u64 extend(u64 bits, size_t size, bool is_signed) {
  int unused = 64 - 8 * size;
  return is_signed ? u64(s64(bits << unused) >> unused) : bits << unused >> unused;
}

class Decoder {
 public:
  // With `wrong`, the instructions of that name give wrong results, as a failing card would.
  static Kernel decode(Entry entry, int card, const std::string& wrong) {
    Decoder decoder;
    decoder.kernel = {std::move(entry), card};
    for (const Statement& statement : decoder.kernel.entry.statements) {
      try {
        decoder.kernel.instructions.push_back(decoder.instruction(statement, wrong));
      } catch (std::logic_error&) {
        throw Fault{CUDA_ERROR_INVALID_PTX, "an unknown instruction, `" + statement.text + "`"};
      }
    }
    return std::move(decoder.kernel);
  }

 private:
  Kernel kernel;
  std::map<std::string, Register> registers;
  std::map<std::string, size_t> register_sizes;  // By prefix for `%r<9>`. Only those that are used get memory.
  std::map<std::pair<u64, size_t>, Register> constants;
  std::vector<std::string> words;
  std::vector<std::vector<std::string>> operands;

  [[noreturn]] static void unknown() { throw std::invalid_argument("unknown"); }

  bool take(const std::string& word) { return std::erase(words, word); }

  std::string take_type() {
    if (words.empty() || !size_of(words.back())) unknown();
    std::string type = words.back();
    words.pop_back();
    return type;
  }

  Register fresh(size_t size) {
    Register made{kernel.register_bytes, size};
    kernel.register_bytes += size * LANES;
    return made;
  }

  // `size` is for a constant; a register has its own.
  Register operand(const std::string& text, size_t size) {
    if (text == "_") return fresh(size);
    if (registers.count(text)) return registers[text];
    for (auto& name : {text, text.substr(0, text.find_last_not_of("0123456789") + 1)})
      if (register_sizes.count(name)) return registers[text] = fresh(register_sizes[name]);
    std::string stem = text.substr(0, text.find('.'));
    for (auto special : {"%tid", "%ntid", "%ctaid", "%nctaid", "%laneid", "%dynamic_smem_size"})
      if (stem == special) return registers[text] = kernel.specials[text] = fresh(4);
    u64 value = kernel.entry.symbols.count(text)                       ? kernel.entry.symbols[text]
                : text == "WARP_SZ"                                    ? LANES
                : text.starts_with("0f") || text.starts_with("0d") ? std::stoull(text.substr(2), nullptr, 16)
                                                                       : std::stoull(text, nullptr, 0);
    size = std::max<size_t>(size, 2);
    if (!constants.count({value, size})) kernel.constants.push_back({constants[{value, size}] = fresh(size), value});
    return constants[{value, size}];
  }

  std::vector<Register> vector_operand(size_t position, size_t size) {
    std::vector<Register> parts;
    for (auto& text : operands.at(position)) parts.push_back(operand(text, size));
    return parts;
  }

  Register exact_operand(size_t position, size_t size) {
    auto parts = vector_operand(position, size);
    if (parts.size() != 1 || parts[0].size != size) unknown();
    return parts[0];
  }

  Instruction instruction(const Statement& statement, const std::string& wrong) {
    Instruction made;
    std::string name = statement.words.at(0);
    words.assign(statement.words.begin() + 1, statement.words.end());
    operands = statement.operands;
    if (name == "reg") {
      auto names = split(statement.text.substr(statement.text.find("reg") + 3), ".,");
      for (size_t k = 1; k < names.size(); k++)
        register_sizes[names[k].substr(0, names[k].find('<'))] = std::max<size_t>(2, size_of(names[0])), registers.erase(names[k]);
      return made;
    }
    if (!statement.guard.empty()) {
      made.negated = statement.guard[0] == '!';
      made.guard = operand(statement.guard.substr(made.negated), 4);
    }
    if (name == "bra") {
      take("uni");
      made.kind = Instruction::BRANCH, made.target = kernel.entry.labels.at(operands.at(0)[0]);
    } else if (name == "ret" || name == "exit") {
      made.kind = Instruction::EXIT;
    } else if (name == "bar" || name == "barrier") {
      take("aligned"), take("cta");
      if (!take("sync") || operands.size() != 1) unknown();
      made.kind = Instruction::BARRIER;
    } else if (name == "shfl" || name == "mma") {
      made.kind = Instruction::WHOLE_WARP, made.action = name == "mma" ? matrix_product() : shuffle();
    } else {
      made.action = name == "ld" || name == "st" ? access(name == "st")
                    : name == "cvt"              ? convert()
                    : name == "cvta"             ? convert_address()
                    : name == "mov"              ? move()
                                                 : arithmetic(name);
    }
    if (!words.empty()) unknown();
    if (name == wrong)
      made.action = [right = made.action, result = vector_operand(0, 4)[0]](Warp& warp, Mask mask) {
        right(warp, mask);
        FOR_LANES(lane, mask) warp.set(result, lane, warp.get(result, lane) ^ 1 << 21);
      };
    return made;
  }

  // result = function(sources...) in each lane.
  template <class Result, class... Sources, class Function>
  Action lanewise(Function function) {
    if (operands.size() != 1 + sizeof...(Sources)) unknown();
    return [&]<size_t... K>(std::index_sequence<K...>) -> Action {
      std::array<Register, sizeof...(K)> from{exact_operand(K + 1, sizeof(Sources))...};
      return [function, from, to = exact_operand(0, sizeof(Result))](Warp& warp, Mask mask) {
        [&](Result* result, const Sources*... sources) {
          if (mask == ALL) {
#pragma GCC ivdep
            for (int lane = 0; lane < LANES; lane++) result[lane] = function(sources[lane]...);
          } else {
            FOR_LANES(lane, mask) result[lane] = function(sources[lane]...);
          }
        }(warp(to, Result{}), warp(from[K], Sources{})...);
      };
    }(std::index_sequence_for<Sources...>{});
  }

  Action arithmetic(const std::string& name) {
    std::string type = take_type();
    if (type == "pred") return name == "not" ? lanewise<u32, u32>([](u32 a) { return a ^ 1; }) : whole<u32>(name);
    if (type == "f32") return real<float>(name);
    if (type == "f64") return real<double>(name);
    if (type == "s16") return whole<s16>(name);
    if (type == "s32") return whole<s32>(name);
    if (type == "s64") return whole<s64>(name);
    if (type == "u16" || type == "b16") return whole<u16>(name);
    if (type == "u32" || type == "b32") return whole<u32>(name);
    if (type == "u64" || type == "b64") return whole<u64>(name);
    unknown();
  }

  template <class T>
  Action common(const std::string& name) {
    if (name == "add") return lanewise<T, T, T>([](T a, T b) { return a + b; });
    if (name == "sub") return lanewise<T, T, T>([](T a, T b) { return a - b; });
    if (name == "mul") return lanewise<T, T, T>([](T a, T b) { return a * b; });
    if (name == "neg") return lanewise<T, T>([](T a) { return -a; });
    if (name == "selp") return lanewise<T, T, T, u32>([](T a, T b, u32 first) { return first ? a : b; });
    if (name != "setp") unknown();
    // A bit for each outcome that makes a comparison true: less, equal, greater, unordered.
    static const std::map<std::string, u32> outcomes = {
        {"lt", 1},  {"lo", 1},  {"eq", 2},   {"le", 3},   {"ls", 3},   {"gt", 4},   {"hi", 4},   {"ne", 5},   {"ge", 6},
        {"hs", 6},  {"num", 7}, {"nan", 8},  {"ltu", 9},  {"equ", 10}, {"leu", 11}, {"gtu", 12}, {"neu", 13}, {"geu", 14}};
    u32 wanted = outcomes.at(words.at(0));
    words.erase(words.begin());
    return lanewise<u32, T, T>([wanted](T a, T b) { return (wanted & (a < b ? 1 : a == b ? 2 : a > b ? 4 : 8)) != 0; });
  }

  template <class T>
  Action real(const std::string& name) {
    take("rn");
    if (name == "fma") return lanewise<T, T, T, T>([](T a, T b, T c) { return std::fma(a, b, c); });
    if (name == "div") return lanewise<T, T, T>([](T a, T b) { return a / b; });
    if (name == "rcp") return lanewise<T, T>([](T a) { return 1 / a; });
    if (name == "sqrt") return lanewise<T, T>([](T a) { return std::sqrt(a); });
    if (name == "abs") return lanewise<T, T>([](T a) { return std::abs(a); });
    if (name == "copysign") return lanewise<T, T, T>([](T a, T b) { return std::copysign(b, a); });
    if (name != "min" && name != "max") return common<T>(name);
    return lanewise<T, T, T>([keeps_nan = take("NaN"), larger = name == "max"](T a, T b) {
      return keeps_nan && std::isunordered(a, b) ? T(NAN) : larger ? std::fmax(a, b) : std::fmin(a, b);
    });
  }

  template <class T>
  Action whole(const std::string& name) {
    using U = std::make_unsigned_t<T>;
    using W = Wide<T>;
    constexpr u32 BITS = 8 * sizeof(T);
    if (name == "mul" || name == "mad") {
      auto high = [](T a, T b) { return T(__int128(a) * b >> BITS); };
      if (take("wide"))
        return name == "mul" ? lanewise<W, T, T>([](T a, T b) { return W(a) * b; })
                             : lanewise<W, T, T, W>([](T a, T b, W c) { return W(a) * b + c; });
      if (name == "mul" && take("hi")) return lanewise<T, T, T>(high);
      if (!take("lo")) unknown();
      if (name == "mad") return lanewise<T, T, T, T>([](T a, T b, T c) { return a * b + c; });
    }
    if (name == "div") return lanewise<T, T, T>([](T a, T b) { return b ? T(__int128(a) / b) : T(-1); });
    if (name == "rem") return lanewise<T, T, T>([](T a, T b) { return b ? T(__int128(a) % b) : a; });
    if (name == "abs") return lanewise<T, T>([](T a) { return a < 0 ? -a : a; });
    if (name == "min") return lanewise<T, T, T>([](T a, T b) { return std::min(a, b); });
    if (name == "max") return lanewise<T, T, T>([](T a, T b) { return std::max(a, b); });
    if (name == "and") return lanewise<U, U, U>([](U a, U b) { return a & b; });
    if (name == "or") return lanewise<U, U, U>([](U a, U b) { return a | b; });
    if (name == "xor") return lanewise<U, U, U>([](U a, U b) { return a ^ b; });
    if (name == "not") return lanewise<U, U>([](U a) { return ~a; });
    if (name == "shl") return lanewise<U, U, u32>([](U a, u32 n) { return n < BITS ? a << n : 0; });
    if (name == "shr") return lanewise<T, T, u32>([](T a, u32 n) { return n < BITS ? a >> n : a >> (BITS - 1) >> 1; });
    if (name == "bfe")
      return lanewise<T, T, u32, u32>([](T a, u32 start, u32 length) {
        start = std::min(start, BITS - 1), length = std::min(length, BITS - start);
        return length ? T(U(a) << (BITS - start - length)) >> (BITS - length) : 0;
      });
    if (name == "bfi")
      return lanewise<U, U, U, u32, u32>([](U field, U base, u32 start, u32 length) {
        U place = ((__int128(1) << length) - 1) << start;
        return (base & ~place) | (field << start & place);
      });
    return common<T>(name);
  }

  Action move() {
    std::string type = take_type();
    size_t size = size_of(type), into = operands.at(0).size(), from = operands.at(1).size();
    if (type == "pred") return lanewise<u32, u32>([](u32 a) { return a & 1; });
    if (size == 4 && into == 1 && from == 1) return lanewise<u32, u32>([](u32 a) { return a; });
    // The general form packs or unpacks a vector, lowest part first.
    return [=, targets = vector_operand(0, size / into), sources = vector_operand(1, size / from)](Warp& warp, Mask mask) {
      FOR_LANES(lane, mask) {
        u64 bits = 0;
        for (size_t k = 0; k < from; k++) bits |= warp.get(sources[k], lane) << (8 * size / from * k);
        for (size_t k = 0; k < into; k++) warp.set(targets[k], lane, bits >> (8 * size / into * k));
      }
    };
  }

  Action convert_address() {
    u64 window = take("shared") ? SHARED_WINDOW : take("local") ? LOCAL_WINDOW : 0;
    if ((!window && !take("global")) || !take("u64")) unknown();
    return lanewise<u64, u64>([shift = take("to") ? -window : window](u64 address) { return address + shift; });
  }

  Action convert() {
    std::string from = take_type(), to = take_type();
    if (to == "tf32" && from == "f32" && take("rna"))  // To the nearest of 10 bits, with ties away from zero.
      return lanewise<u32, u32>([](u32 a) { return (std::isnan(std::bit_cast<float>(a)) ? 0x7FFFFFFF : a + 0x1000) & ~0x1FFFu; });
    size_t from_size = size_of(from), to_size = size_of(to);
    if (to == "tf32" || from == "f16" || to == "f16") unknown();
    take("rn");
    char rounding = take("rni") ? 'n' : take("rzi") ? 'z' : take("rmi") ? 'm' : take("rpi") ? 'p' : 0;
    return [=, source_kind = from[0], kind = to[0], target = operand(operands.at(0)[0], to_size),
            source = operand(operands.at(1)[0], from_size)](Warp& warp, Mask mask) {
      FOR_LANES(lane, mask) {
        u64 bits = extend(warp.get(source, lane), from_size, source_kind == 's');
        if (source_kind == 'f' || kind == 'f') {
          long double x = source_kind == 's'   ? (long double)s64(bits)
                          : source_kind != 'f' ? (long double)bits
                          : from_size == 4     ? (long double)std::bit_cast<float>(u32(bits))
                                               : (long double)std::bit_cast<double>(bits);
          if (rounding) x = rounding == 'n' ? rintl(x) : rounding == 'z' ? truncl(x) : rounding == 'm' ? floorl(x) : ceill(x);
          if (kind == 'f') {
            bits = to_size == 4 ? std::bit_cast<u32>(float(x)) : std::bit_cast<u64>(double(x));
          } else {
            long double limit = ldexpl(1, 8 * to_size - (kind == 's'));
            bits = std::isnan(x) ? 0 : u64(__int128(std::clamp(x, kind == 's' ? -limit : 0, limit - 1)));
          }
        }
        warp.set(target, lane, extend(bits, to_size, kind == 's'));
      }
    };
  }

  Action access(bool writing) {
    std::string type = take_type();
    size_t element = size_of(type), count = take("v4") ? 4 : take("v2") ? 2 : 1, size = element * count;
    bool is_parameter = take("param"), is_signed = type[0] == 's';
    u64 window = take("shared") ? SHARED_WINDOW : take("local") ? LOCAL_WINDOW : 0;
    take("global"), take("nc"), take("volatile");
    auto values = vector_operand(writing, element);
    auto& place = operands.at(!writing);
    Register base = operand(place[0], 8);
    u64 offset = place.size() > 1 ? std::stoll(place[1], nullptr, 0) : 0;
    if (values.size() != count || element > 8 || (is_parameter && writing)) unknown();
    return [=](Warp& warp, Mask mask) {
      Block& block = *warp.block;
      Allocation* allocation = nullptr;
      u64 addresses[LANES];
      Mask in_shared = 0, in_global = 0;
      FOR_LANES(lane, mask) {
        u64 address = addresses[lane] = extend(warp.get(base, lane) + offset, base.size, false) + window;
        if (address & (size - 1)) throw Fault{CUDA_ERROR_MISALIGNED_ADDRESS, "a misaligned access"};
        u8* memory;
        if (is_parameter) {
          memory = const_cast<u8*>(&block.parameters.at(address));
        } else if (address >> 60 == SHARED_WINDOW >> 60) {
          memory = block.shared.use(address - SHARED_WINDOW, size, warp.first_thread + lane, writing);
          in_shared |= 1u << lane;
        } else if (address >> 60 == LOCAL_WINDOW >> 60) {
          if (address - LOCAL_WINDOW + size > warp.local.size() / LANES)
            throw Fault{CUDA_ERROR_ILLEGAL_ADDRESS, "local memory out of bounds"};
          memory = &warp.local[lane * warp.local.size() / LANES + address - LOCAL_WINDOW];
        } else {
          if (!allocation || !allocation->holds(address, size)) allocation = &use_allocation(block.task, address, size, writing);
          memory = reinterpret_cast<u8*>(address);
          in_global |= 1u << lane;
        }
        for (Register value : values) {
          u64 bits = writing ? warp.get(value, lane) : 0;
          if (element == 4 && value.size == 4) {  // The usual case, with a copy of known size.
            writing ? memcpy(memory, &bits, 4) : memcpy(warp(value, u32{}) + lane, memory, 4);
          } else {
            writing ? memcpy(memory, &bits, element) : memcpy(&bits, memory, element);
            if (!writing) warp.set(value, lane, extend(bits, element, is_signed));
          }
          memory += element;
        }
      }
      if (block.counts && in_global) (writing ? block.counts->stores : block.counts->loads).count(addresses, in_global, size);
      if (block.counts && in_shared)
        block.counts->shared_requests++, block.counts->conflicts += bank_conflicts(addresses, in_shared, size);
    };
  }

  Action shuffle() {
    char mode = take("bfly") ? 'x' : take("down") ? 'd' : take("up") ? 'u' : take("idx") ? 'i' : 0;
    if (!mode || !take("sync") || !take("b32")) unknown();
    return [mode, results = vector_operand(0, 4), value = exact_operand(1, 4), distance = exact_operand(2, 4),
            limits = exact_operand(3, 4), members = exact_operand(4, 4)](Warp& warp, Mask mask) {
      u32 before[LANES];
      memcpy(before, warp(value, u32{}), sizeof before);
      FOR_LANES(lane, mask) {
        int own = lane, b = warp.get(distance, lane) & 31, c = warp.get(limits, lane), segment = c >> 8 & 31;
        int bound = (own & segment) | (c & 31 & ~segment);
        int other = mode == 'x' ? own ^ b : mode == 'd' ? own + b : mode == 'u' ? own - b : (own & segment) | (b & ~segment);
        bool within = mode == 'u' ? other >= bound : other <= bound;
        if (!within) other = own;
        if (!((mask & warp.get(members, lane)) >> other & 1))
          throw Fault{CUDA_ERROR_LAUNCH_FAILED, "a shuffle reads a lane that takes no part"};
        warp.set(results[0], lane, before[other]);
        if (results.size() > 1) warp.set(results[1], lane, within);
      }
    };
  }

  // D = A·B + C, for A of 16 by 8 and B of 8 by 8. The places are those of "Matrix Fragments for mma.m16n8k8".
  Action matrix_product() {
    if (words != split("sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32", ".")) unknown();
    words.clear();
    return [d = vector_operand(0, 4), a = vector_operand(1, 4), b = vector_operand(2, 4), c = vector_operand(3, 4)](
               Warp& warp, Mask mask) {
      if (mask != ALL) throw Fault{CUDA_ERROR_ILLEGAL_INSTRUCTION, "a matrix instruction in part of a warp"};
      auto factor = [&](Register r, int lane) { return std::bit_cast<float>(u32(warp.get(r, lane)) & ~0x1FFFu); };
      float left[16][8], right[8][8];
      FOR_LANES(lane, ALL) {
        int group = lane / 4, member = lane % 4;
        for (int i = 0; i < 4; i++) left[group + 8 * (i % 2)][member + 4 * (i / 2)] = factor(a.at(i), lane);
        for (int i = 0; i < 2; i++) right[member + 4 * i][group] = factor(b.at(i), lane);
      }
      FOR_LANES(lane, ALL) {
        for (int i = 0; i < 4; i++) {
          double sum = warp(c.at(i), float{})[lane];
          for (int k = 0; k < 8; k++) sum += double(left[lane / 4 + 8 * (i / 2)][k]) * right[k][2 * (lane % 4) + i % 2];
          warp(d.at(i), float{})[lane] = sum;
        }
      }
    };
  }
};
