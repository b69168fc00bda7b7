#include "cpu/parallel.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <condition_variable>
#include <fstream>
#include <mutex>
#include <sstream>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

namespace xqa::detail::cpu {
namespace {

// Shared by every calling thread. A caller never waits for a helper to become free: it does the work itself.
class Pool {
 public:
  void run(int helpers, void (*work)(void*), void* context) {
    Offer offer{work, context, helpers, 0};
    std::unique_lock lock(mutex_);
    grow(helpers);
    offers_.push_back(&offer);
    lock.unlock();
    offered_.notify_all();

    work(context);

    lock.lock();
    offers_.erase(std::remove(offers_.begin(), offers_.end(), &offer), offers_.end());
    finished_.wait(lock, [&] { return offer.running == 0; });
  }

 private:
  struct Offer {
    void (*work)(void*);
    void* context;
    int vacancies, running;
  };

  void grow(int helpers) {
    try {
      for (; helpers_ < helpers; ++helpers_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      return;  // out of threads: those that exist do the work
    }
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      offered_.wait(lock, [&] { return !offers_.empty(); });
      Offer& offer = *offers_.front();
      if (--offer.vacancies == 0) offers_.erase(offers_.begin());
      ++offer.running;
      lock.unlock();
      offer.work(offer.context);
      lock.lock();
      if (--offer.running == 0) finished_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable offered_, finished_;
  std::vector<Offer*> offers_;
  int helpers_ = 0;
};

// Never destroyed, since its threads outlive main. A forked child has none of them, and starts a new one.
std::atomic<Pool*> currentPool{nullptr};
std::atomic<bool> forked{false};

[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] {
  currentPool = nullptr;
  forked = true;
});

Pool& pool() {
  Pool* existing = currentPool;
  if (existing != nullptr) return *existing;
  auto* created = new Pool;
  if (currentPool.compare_exchange_strong(existing, created)) return *created;
  delete created;
  return *existing;
}

// Sees a fork that came before this library was loaded, by Linux's "forked but did not exec" flag.
bool startedByFork() {
  constexpr int kFieldsBeforeFlags = 6;
  constexpr unsigned kForkedWithoutExec = 0x40;
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string skipped;
  for (int field = 0; field < kFieldsBeforeFlags; ++field) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkedWithoutExec) != 0;
}

using OpenMpParallel = void (*)(void (*work)(void*), void* context, unsigned threads, unsigned flags);

// PyTorch's workers spin between its operators, so other threads would have to fight them for the cores.
// GNU, LLVM and Intel runtimes all have this entry point. After a fork, GNU's waits for threads that are gone.
OpenMpParallel sharedOpenMp() {
  if (forked) return nullptr;
  static const auto parallel =
      startedByFork() ? nullptr : reinterpret_cast<OpenMpParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  return parallel;
}

}  // namespace

int threadCount(int requested) {
  if (requested > 0) return requested;
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return static_cast<int>(std::max(1U, std::thread::hardware_concurrency()));
}

void runOnThreads(int threads, void (*work)(void*), void* context) {
  if (const OpenMpParallel parallel = sharedOpenMp()) {
    parallel(work, context, threads, 0);
  } else {
    pool().run(threads - 1, work, context);
  }
}

}  // namespace xqa::detail::cpu
