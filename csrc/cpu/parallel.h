// Threads: the process's OpenMP runtime if it has one, and otherwise a private pool.
#pragma once

#include <atomic>
#include <cstddef>

namespace xqa::detail::cpu {

// `requested`, or for 0 the number of cores that this thread may use.
int threadCount(int requested);

// Calls `work(context)` on this thread and on up to `threads - 1` others, and waits for those that started.
void runOnThreads(int threads, void (*work)(void*), void* context);

// Calls `body(worker, index)` for each index below `count`, handing them out in order to whichever worker is free.
// Workers are numbered below both `threads` and `count`. `body` must not throw.
template <typename Body>
void parallelFor(int threads, size_t count, const Body& body) {
  if (threads <= 1 || count <= 1) {
    for (size_t index = 0; index < count; ++index) body(0, index);
    return;
  }
  std::atomic<size_t> next{0};
  std::atomic<int> workers{0};
  auto work = [&] {
    size_t index = next++;
    if (index >= count) return;
    for (const int worker = workers++; index < count; index = next++) body(worker, index);
  };
  runOnThreads(threads, [](void* context) { (*static_cast<decltype(work)*>(context))(); }, &work);
}

}  // namespace xqa::detail::cpu
