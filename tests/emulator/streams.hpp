// Streams that run as late as CUDA allows: a task runs only when the host, or a task that is running, waits for it.
// So work that lacks an event runs before what it should have followed.
#pragma once

#include <deque>
#include <functional>

#include "memory.hpp"

using Work = std::function<void(const Task&)>;

struct Stream {
  static constexpr size_t LONGEST_QUEUE = 1024;
  static inline std::deque<Stream> all;  // They are never removed, since clocks name them by number.
  static inline Clock host;              // What the host has seen finish.

  int card, number;
  bool blocking;  // Whether the default stream waits for it.
  Clock clock;
  std::deque<std::pair<Task, Work>> queue;
  u64 finished = 0;

  static Stream& create(int card, bool blocking) { return all.emplace_back(Stream{card, int(all.size()), blocking}); }

  // Runs all that `clock` counts as over.
  static void reach(const Clock& clock) {
    for (auto [number, count] : clock) all[number].run_until(count);
  }

  static void synchronize(Clock clock) {
    reach(clock);
    host.join(clock);
  }

  static void synchronize_card(int card, bool only_blocking) {
    for (auto stream = all.rbegin(); stream != all.rend(); stream++)
      if ((card == HOST || stream->card == card) && (stream->blocking || !only_blocking)) synchronize(stream->clock);
  }

  void add(Work work) {
    clock.join(host);
    clock[number]++;
    queue.push_back({{card, number, clock}, std::move(work)});
    if (queue.size() > LONGEST_QUEUE) run_until(finished + 1);
  }

  void run_until(u64 count) {
    while (finished < count) {
      auto [task, work] = std::move(queue.front());
      queue.pop_front();
      finished++;
      reach(task.clock);
      work(task);
    }
  }
};
