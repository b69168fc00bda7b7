#include "checks/races.h"

#include <algorithm>

#include "machine/machine.h"

namespace ptxsim {
namespace {

// Of other blocks' reads and atomics, a cell keeps only a few. Else a counter's list would grow with the grid.
constexpr int kForeignRecordsKept = 8;

const char* describe(u8 kind) {
  if ((kind & Access::kAsyncProxy) != 0) return (kind & Access::kWrite) != 0 ? "async write" : "async read";
  return (kind & Access::kWrite) != 0 ? "write" : "read";
}

}  // namespace

void History::grow(List& list) {
  const size_t first = used_;
  list.capacity = std::min(2 * list.capacity + 2, int{UINT16_MAX});
  used_ += list.capacity;
  if (used_ > records_.size()) records_.resize(2 * used_);
  std::copy_n(&records_[list.first], list.size, &records_[first]);
  list.first = first;
}

inline bool History::ordered(const Record& record, const Warp& warp, const Access& access) {
  const WarpOrder& order = warp.order;
  const bool same_block = record.block == warp.block->index;
  for (const WarpOrder::View& view : order.views()) {
    const Lanes issuers = view.lanes & access.issuers;
    if (issuers == 0) continue;
    if (!same_block) {
      const Publications& publications = warp.block->grid->publications;
      for (const int member : EachLane{record.members}) {
        if (!publications.cover(view.clock.acquired, record.block, record.agent + member, record.time)) return false;
      }
    } else if (const Lanes unknown = view.clock.happened.behind(record.agent, record.members, record.time)) {
      // A thread's own past is not in its view.
      const int lane = firstLane(unknown);
      const bool own = record.agent == order.threadAgent() ||
                       (record.agent == order.copyAgent() && order.copies_done[lane] >= record.time);
      if (!own || unknown != only(lane) || issuers != unknown) return false;
    }
  }
  return true;
}

inline bool History::proxyFenced(const Record& record, const Warp& warp, Space space, const Access& access) {
  for (const WarpOrder::View& view : warp.order.views()) {
    if ((view.lanes & access.issuers) == 0) continue;
    const Times& proxied = space == Space::kShared ? view.clock.proxied_shared : view.clock.proxied_global;
    if (proxied.behind(record.agent, record.members, record.time) != 0) return false;
  }
  return true;
}

void History::report(const char* fault, const Record& record, const Warp& warp, Space space, u64 address,
                     const Access& access) {
  const u32 threads = warp.block->warps.size() * kWarpSize;
  const u32 agent = record.agent + firstLane(record.members);
  std::string author = agent < threads       ? format("thread %u", agent)
                       : agent < 2 * threads ? format("a cp.async of thread %u", agent - threads)
                                             : "an asynchronous operation";
  if (record.block != warp.block->index) author += format(" of block %u", record.block);
  throw Error{Result::kLaunchFailed,
              format("%s: lane %d's %s of %s address 0x%lx conflicts with the %s by %s", fault,
                     firstLane(access.issuers), describe(access.kind), space == Space::kShared ? "shared" : "global",
                     address, describe(record.kind), author.c_str()),
              static_cast<int>(record.pc)};
}

// For two accesses that conflict: reports a fault, or returns whether they are ordered.
inline bool History::settle(const Record& record, const Warp& warp, Space space, u64 address, const Access& access,
                            bool same_value) {
  const bool same_block = record.block == warp.block->index;
  if ((access.kind & Access::kNonCoherent) != 0) {
    report("non-coherent load of memory that this launch writes", record, warp, space, address, access);
  }
  if (ordered(record, warp, access)) {
    const bool generic_write = (record.kind & (Access::kWrite | Access::kAsyncProxy)) == Access::kWrite;
    if ((access.kind & Access::kAsyncProxy) != 0 && generic_write && same_block &&
        !proxyFenced(record, warp, space, access)) {
      report("missing fence.proxy.async", record, warp, space, address, access);
    }
    return true;
  }
  if (same_value && record.kind == Access::kWrite && record.agent < warp.block->warps.size() * kWarpSize) return false;
  const char* within_block = space == Space::kShared ? "shared-memory race" : "global-memory race";
  report(same_block ? within_block : "race between blocks, with no release and acquire", record, warp, space, address,
         access);
}

[[gnu::flatten]] void History::add(List& list, const Warp& warp, Space space, u64 address, u32 bytes,
                                   const Access& access, bool same_value) {
  const auto touched = static_cast<u16>(lowBits(bytes) << address % kCellBytes);
  const u32 block = warp.block->index;
  const bool supersedes = (access.kind & (Access::kWrite | Access::kStrong)) == Access::kWrite;
  bool merged = false;
  int foreign = 0;
  Record* records = records_.data() + list.first;
  u32 kept = 0;
  for (u32 i = 0, size = list.size; i < size; ++i) {
    Record& record = records[i];
    const bool same_block = record.block == block;
    const bool both_strong = (record.kind & access.kind & (same_block ? Access::kStrong : Access::kGpuScope)) != 0;
    const bool conflicts =
        (record.bytes & touched) != 0 && ((record.kind | access.kind) & Access::kWrite) != 0 && !both_strong;
    if (conflicts && settle(record, warp, space, address, access, same_value) && supersedes) record.bytes &= ~touched;
    if (same_block && record.agent == access.agent && record.kind == access.kind && record.bytes == touched) {
      const bool same_stamp = record.time == access.time && !merged;
      record.members = same_stamp ? record.members | access.members : record.members & ~access.members;
      merged |= same_stamp;
    }
    const bool surplus = !same_block && record.kind != Access::kWrite && ++foreign > kForeignRecordsKept;
    if (record.bytes == 0 || record.members == 0 || surplus) continue;
    if (kept != i) records[kept] = record;
    ++kept;
  }
  list.size = kept;
  if (merged) return;
  if (list.size == list.capacity) grow(list);
  records_[list.first + list.size++] = {block,   access.time, warp.pc, access.members, static_cast<u16>(access.agent),
                                        touched, access.kind};
}

void GlobalHistory::add(const Warp& warp, u64 address, u64 bytes, const Access& access, bool same_value) {
  for (const u64 end = address + bytes; address < end;) {
    if (last_page_ == nullptr || last_index_ != address / kPageBytes) {
      last_index_ = address / kPageBytes;
      last_page_ = &pages_[last_index_];
    }
    const u64 stop = std::min(end, roundUp(address + 1, kCellBytes));
    history_.add((*last_page_)[address % kPageBytes / kCellBytes], warp, Space::kGlobal, address, stop - address,
                 access, same_value);
    address = stop;
  }
}

}  // namespace ptxsim
