// Remembers who last touched each byte of shared and writable global memory, and reports unordered conflicts.
#pragma once

#include <unordered_map>

#include "base.h"

namespace ptxsim {

struct Warp;

constexpr u32 kCellBytes = 16;

struct Access {
  enum Kind : u8 {
    kRead = 0,
    kWrite = 1,
    kStrong = 2,        // Atomic, volatile, or marked .relaxed, .acquire or .release.
    kGpuScope = 4,      // Strong towards other blocks too.
    kAsyncProxy = 8,    // TMA or wgmma.
    kNonCoherent = 16,  // ld.global.nc
  };
  u8 kind = kRead;
  Lanes issuers = 0;  // Whatever conflicts with the access must be ordered before all of these lanes.
  u32 agent = 0;      // The access belongs to agent + i for each bit i of `members`.
  Lanes members = 0;
  u32 time = 0;
};

// The accesses that a later one could still race with, as one list per 16-byte cell.
class History {
 public:
  // A cell's part of the records, oldest first.
  struct List {
    u32 first = 0;
    u16 size = 0, capacity = 0;
  };

  void clear() { used_ = 0; }

  // `same_value` marks a store of what the bytes already hold, which does not race with the store before it.
  void add(List& list, const Warp& warp, Space space, u64 address, u32 bytes, const Access& access, bool same_value);

 private:
  struct Record {
    u32 block, time, pc;
    Lanes members;
    u16 agent;
    u16 bytes;  // One bit for each byte of the cell.
    u8 kind;
  };

  [[gnu::noinline]] void grow(List& list);
  static bool settle(const Record& record, const Warp& warp, Space space, u64 address, const Access& access,
                     bool same_value);
  static bool ordered(const Record& record, const Warp& warp, const Access& access);
  static bool proxyFenced(const Record& record, const Warp& warp, Space space, const Access& access);
  [[noreturn, gnu::noinline]] static void report(const char* fault, const Record& record, const Warp& warp, Space space,
                                                 u64 address, const Access& access);

  std::vector<Record> records_;
  size_t used_ = 0;
};

class GlobalHistory {
 public:
  void add(const Warp& warp, u64 address, u64 bytes, const Access& access, bool same_value);

 private:
  static constexpr u64 kPageBytes = 1024;
  using Page = std::array<History::List, kPageBytes / kCellBytes>;

  History history_;
  std::unordered_map<u64, Page> pages_;
  u64 last_index_ = 0;
  Page* last_page_ = nullptr;
};

}  // namespace ptxsim
