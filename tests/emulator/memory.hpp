// Global and shared memory: bounds, races, and the counts of sectors and bank conflicts.
#pragma once

#include <cstring>

#include "ptx.hpp"

constexpr int LANES = 32;
using Mask = u32;  // A bit for each lane of a warp.
constexpr Mask ALL = ~0u;

#define FOR_LANES(lane, mask) \
  for (Mask remaining = (mask), lane; remaining && (lane = __builtin_ctz(remaining), true); remaining &= remaining - 1)

// A vector clock: for each stream, how many of its tasks are known to be over.
struct Clock : std::map<int, u64> {
  void join(const Clock& other) {
    for (auto [stream, count] : other) (*this)[stream] = std::max((*this)[stream], count);
  }
  bool follows(const Clock& other) const {
    return std::all_of(other.begin(), other.end(), [&](auto& e) { return count(e.first) && at(e.first) >= e.second; });
  }
};

// The kernel or copy that is running.
struct Task {
  int card, stream;
  Clock clock;
};

constexpr int HOST = -1;

struct Allocation {
  u64 start, size;
  int card;  // HOST for pinned memory.
  Clock reads, writes;

  bool holds(u64 address, u64 bytes) const { return address >= start && bytes <= size && address - start <= size - bytes; }

  // Two streams may use one allocation, one of them writing, only if an event or a wait has put them in order.
  void touch(const Task& task, bool writing) {
    if (!task.clock.follows(writes) || (writing && !task.clock.follows(reads)))
      throw Fault{CUDA_ERROR_LAUNCH_FAILED, "a race between streams: no event orders their use of one allocation"};
    (writing ? writes : reads)[task.stream] = task.clock.at(task.stream);
  }
};

inline std::map<u64, Allocation> allocations;

inline Allocation* find_allocation(u64 address, u64 bytes) {
  auto after = allocations.upper_bound(address);
  return after != allocations.begin() && (--after)->second.holds(address, bytes) ? &after->second : nullptr;
}

inline Allocation& use_allocation(const Task& task, u64 address, u64 bytes, bool writing) {
  Allocation* found = find_allocation(address, bytes);
  if (!found) throw Fault{CUDA_ERROR_ILLEGAL_ADDRESS, std::string(writing ? "a write" : "a read") + " out of bounds"};
  if (found->card != task.card && found->card != HOST) throw Fault{CUDA_ERROR_ILLEGAL_ADDRESS, "another card's memory"};
  found->touch(task, writing);
  return *found;
}

// A block's shared memory. It notes who used each word since the last barrier, so a race shows in any order of threads.
class SharedMemory {
 public:
  void reset(size_t size) {
    bytes.assign(size, 0xFF);
    words.assign((size + 3) / 4, {});
    epoch = 1;
  }
  void barrier() { epoch++; }

  u8* use(u64 address, u64 size, u16 thread, bool writing) {
    if (address > bytes.size() || size > bytes.size() - address)
      throw Fault{CUDA_ERROR_ILLEGAL_ADDRESS, "shared memory out of bounds"};
    bool race = false;
    for (Word* word = &words[address / 4]; word <= &words[(address + size - 1) / 4]; word++) {
      race |= word->written == epoch && word->writer != thread;
      if (writing) {
        race |= word->read == epoch && word->reader != thread;
        word->written = epoch, word->writer = thread;
      } else {
        word->reader = word->read == epoch && word->reader != thread ? SEVERAL : thread;
        word->read = epoch;
      }
    }
    if (race) throw Fault{CUDA_ERROR_LAUNCH_FAILED, "a race in shared memory: no barrier between two threads' use"};
    return &bytes[address];
  }

 private:
  static constexpr u16 SEVERAL = 0xFFFF;
  struct Word {
    u32 written, read;
    u16 writer, reader;
  };
  std::vector<u8> bytes;
  std::vector<Word> words;
  u32 epoch;
};

// Sectors of 32 bytes: those that requests touched, and the fewest that could hold the distinct bytes of each.
// A request for a single address cannot waste any, and is left out so that it does not flatter the ratio.
struct Sectors {
  u64 moved = 0, needed = 0;

  void count(const u64* addresses, Mask mask, u64 size) {
    u64 sorted[LANES], *end = sorted;
    FOR_LANES(lane, mask) *end++ = addresses[lane];
    std::sort(sorted, end);
    end = std::unique(sorted, end);
    if (end - sorted == 1) return;
    needed += ((end - sorted) * size + 31) / 32;
    moved += std::unique(sorted, end, [](u64 a, u64 b) { return a / 32 == b / 32; }) - sorted;
  }
};

// The extra passes that a request takes. The banks serve 128 bytes a pass, so 16-byte accesses go 8 lanes at a time.
inline u64 bank_conflicts(const u64* addresses, Mask mask, u64 size) {
  u64 unit = std::max<u64>(size, 4), group = 128 / unit, conflicts = 0;
  for (u64 first = 0; first < LANES; first += group) {
    u64 units[LANES], *end = units, passes[LANES] = {};
    FOR_LANES(lane, mask) if (lane / group == first / group) *end++ = addresses[lane] / unit;
    std::sort(units, end);
    std::for_each(units, std::unique(units, end), [&](u64 each) { passes[each % group]++; });
    conflicts += std::max<u64>(1, *std::max_element(passes, passes + group)) - 1;
  }
  return conflicts;
}

struct Counts {
  Sectors loads, stores;
  u64 shared_requests = 0, conflicts = 0;
};
