// Runs a kernel's grid. An instruction acts on a whole warp, as on a GPU, so each access to memory is one request.
#pragma once

#include <array>
#include <functional>

#include "memory.hpp"

// A register holds a value for each lane. Constants and special registers are registers that nothing writes.
struct Register {
  size_t offset = 0, size = 0;
};

struct Block {
  const Task& task;
  const std::vector<u8>& parameters;
  Counts* counts;  // Null unless they are wanted.
  SharedMemory shared;
};

struct Warp {
  Block* block;
  u32 first_thread, counters[LANES];
  Mask live, at_barrier;
  u8* registers;
  std::vector<u8> local;

  template <class T>
  T* operator()(Register r, T) const { return reinterpret_cast<T*>(registers + r.offset); }

  u64 get(Register r, int lane) const {
    return r.size == 4 ? (*this)(r, u32{})[lane] : r.size == 8 ? (*this)(r, u64{})[lane] : (*this)(r, u16{})[lane];
  }
  void set(Register r, int lane, u64 value) {
    if (r.size == 4) (*this)(r, u32{})[lane] = value;
    else if (r.size == 8) (*this)(r, u64{})[lane] = value;
    else (*this)(r, u16{})[lane] = value;
  }
};

using Action = std::function<void(Warp&, Mask)>;

struct Instruction {
  enum Kind { PLAIN, WHOLE_WARP, BRANCH, BARRIER, EXIT } kind = PLAIN;
  Action action;
  Register guard;
  bool negated = false;
  u32 target = 0;
};

struct Kernel {
  Entry entry;
  int card;
  std::vector<Instruction> instructions;  // One for each statement.
  std::vector<std::pair<Register, u64>> constants;
  std::map<std::string, Register> specials;
  size_t register_bytes = 0;
};

struct Grid {
  std::array<u32, 3> blocks, threads;
  size_t dynamic_shared;

  u64 block_count() const { return u64{blocks[0]} * blocks[1] * blocks[2]; }
  u64 thread_count() const { return u64{threads[0]} * threads[1] * threads[2]; }

  u32 special(const std::string& name, u64 block, u32 thread) const {
    if (name == "%laneid") return thread % LANES;
    if (name == "%dynamic_smem_size") return dynamic_shared;
    bool of_blocks = name[name.size() - 5] == 'a';  // %ctaid.x or %nctaid.x, as against %tid.x or %ntid.x.
    auto& sizes = of_blocks ? blocks : threads;
    u64 index = of_blocks ? block : thread;
    int axis = name.back() - 'x';
    for (int k = 0; k < axis; k++) index /= sizes[k];
    return name[1] == 'n' ? sizes[axis] : index % sizes[axis];
  }
};

// Runs until every lane has ended or waits at a barrier. Lanes that have parted run lowest address first, and so meet.
inline void run_warp(const Kernel& kernel, Warp& warp) {
  Mask waiting = 0;  // At an instruction that needs the whole warp.
  u32 at = 0;
  try {
    while (Mask ready = warp.live & ~warp.at_barrier & ~waiting) {
      u32 others = ~0u;
      Mask mask = 0;
      at = ~0u;
      FOR_LANES(lane, ready) at = std::min(at, warp.counters[lane]);
      FOR_LANES(lane, ready | waiting) {
        if (warp.counters[lane] == at) mask |= 1u << lane;
        else if (warp.counters[lane] > at) others = std::min(others, warp.counters[lane]);
      }
      waiting &= ~mask;
      while (at < others) {
        const Instruction& instruction = kernel.instructions.at(at);
        Mask taken = mask;
        if (instruction.guard.size) {
          Mask holds = 0;
          for (int lane = 0; lane < LANES; lane++) holds |= (warp(instruction.guard, u32{})[lane] & 1) << lane;
          taken &= instruction.negated ? ~holds : holds;
        }
        if (instruction.kind == Instruction::WHOLE_WARP && mask != warp.live) {
          waiting |= mask;
          break;
        }
        if (!taken || instruction.kind <= Instruction::WHOLE_WARP) {
          if (taken && instruction.action) instruction.action(warp, taken);
          at++;
        } else if (instruction.kind == Instruction::BRANCH && taken == mask) {
          at = instruction.target;
        } else {
          FOR_LANES(lane, taken) warp.counters[lane] = instruction.kind == Instruction::BRANCH ? instruction.target : at + 1;
          if (instruction.kind == Instruction::BARRIER) warp.at_barrier |= taken;
          if (instruction.kind == Instruction::EXIT) warp.live &= ~taken;
          mask &= ~taken, at++;
          break;
        }
      }
      FOR_LANES(lane, mask) warp.counters[lane] = at;
    }
    if (waiting) throw Fault{CUDA_ERROR_LAUNCH_FAILED, "part of a warp never reaches a shuffle or a matrix instruction"};
  } catch (Fault& fault) {
    fault.message += ", at `" + kernel.entry.statements[at].text + "`";
    throw;
  }
}

inline void run_block(const Kernel& kernel, std::vector<Warp>& warps, Block& block) {
  for (;;) {
    std::for_each(warps.rbegin(), warps.rend(), [&](Warp& warp) { run_warp(kernel, warp); });
    u32 barrier = 0;
    for (Warp& warp : warps) {
      FOR_LANES(lane, warp.at_barrier) {
        if (barrier && barrier != warp.counters[lane])
          throw Fault{CUDA_ERROR_LAUNCH_FAILED, "the threads of a block wait at different barriers"};
        barrier = warp.counters[lane];
      }
      warp.at_barrier = 0;
    }
    if (!barrier) return;
    block.shared.barrier();
  }
}

// Blocks run last first. With `sample`, only so many of them run, spread evenly over the grid.
inline void run_grid(const Kernel& kernel, const Grid& grid, Block block, u64 sample) {
  u64 threads = grid.thread_count(), blocks = grid.block_count(), count = sample ? std::min(sample, blocks) : blocks;
  std::vector<Warp> warps((threads + LANES - 1) / LANES);
  static auto& registers = *new std::vector<std::array<u64, 8>>;  // Never destroyed, since kernels still run at exit.
  registers.resize(std::max(registers.size(), warps.size() * kernel.register_bytes / 64));
  for (size_t k = 0; k < warps.size(); k++) {
    warps[k] = {&block, u32(k * LANES)};
    warps[k].registers = reinterpret_cast<u8*>(registers.data()) + k * kernel.register_bytes;
    for (auto [target, value] : kernel.constants) FOR_LANES(lane, ALL) warps[k].set(target, lane, value);
  }
  for (u64 turn = 0; turn < count; turn++) {
    u64 number = blocks - 1 - turn * (blocks - 1) / std::max<u64>(1, count - 1);
    block.shared.reset(kernel.entry.shared_bytes + grid.dynamic_shared);
    for (Warp& warp : warps) {
      warp.live = ALL >> (LANES - std::min<u64>(LANES, threads - warp.first_thread));
      std::fill_n(warp.counters, LANES, 0);
      warp.local.assign(LANES * kernel.entry.local_bytes, 0xFF);
      for (auto& [name, target] : kernel.specials)
        FOR_LANES(lane, ALL) warp.set(target, lane, grid.special(name, number, warp.first_thread + lane));
    }
    run_block(kernel, warps, block);
  }
}
