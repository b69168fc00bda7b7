#include "checks/races.h"

#include <algorithm>

#include "machine/machine.h"

namespace ptxsim {
namespace {

// Of other blocks' reads and atomics, a cell keeps only the latest few. Else a counter's list would grow with the grid.
constexpr int kForeignRecordsKept = 8;

const char* describe(u8 kind) {
  if ((kind & Access::kAsyncProxy) != 0) return (kind & Access::kWrite) != 0 ? "async write" : "async read";
  return (kind & Access::kWrite) != 0 ? "write" : "read";
}

}  // namespace

void History::clear() {
  records_.resize(1);
  unused_ = 0;
}

inline bool History::ordered(const Record& record, const Warp& warp, const Access& access) {
  const WarpOrder& order = warp.order;
  const bool same_block = record.block == warp.block->index;
  for (const WarpOrder::View& view : order.views()) {
    const Lanes issuers = view.lanes & access.issuers;
    if (issuers == 0) continue;
    for (const int member : EachLane{record.members}) {
      const u32 agent = record.agent + member;
      if (!same_block) {
        if (!warp.block->grid->publications.cover(view.clock.acquired, record.block, agent, record.time)) return false;
      } else if (view.clock.happened[agent] < record.time) {
        const bool own = record.agent == order.threadAgent() ||
                         (record.agent == order.copyAgent() && order.copies_done[member] >= record.time);
        if (!own || issuers != only(member)) return false;
      }
    }
  }
  return true;
}

bool History::proxyFenced(const Record& record, const Warp& warp, Space space, const Access& access) {
  for (const WarpOrder::View& view : warp.order.views()) {
    if ((view.lanes & access.issuers) == 0) continue;
    const Times& proxied = space == Space::kShared ? view.clock.proxied_shared : view.clock.proxied_global;
    for (const int member : EachLane{record.members}) {
      if (proxied[record.agent + member] < record.time) return false;
    }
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

void History::add(List& list, const Warp& warp, Space space, u64 address, u32 bytes, const Access& access,
                  bool same_value) {
  const auto touched = static_cast<u16>(lowBits(bytes) << address % kCellBytes);
  const u32 block = warp.block->index;
  const bool supersedes = (access.kind & (Access::kWrite | Access::kStrong)) == Access::kWrite;
  bool merged = false;
  int foreign = 0;
  for (List* link = &list; *link != 0;) {
    Record& record = records_[*link];
    const bool same_block = record.block == block;
    const u8 both = record.kind & access.kind, either = record.kind | access.kind;
    const bool both_strong = (both & (same_block ? Access::kStrong : Access::kGpuScope)) != 0;
    if ((record.bytes & touched) != 0 && (either & Access::kWrite) != 0 && !both_strong) {
      if ((access.kind & Access::kNonCoherent) != 0) {
        report("non-coherent load of memory that this launch writes", record, warp, space, address, access);
      }
      if (ordered(record, warp, access)) {
        const bool generic_write = (record.kind & (Access::kWrite | Access::kAsyncProxy)) == Access::kWrite;
        if ((access.kind & Access::kAsyncProxy) != 0 && generic_write && same_block &&
            !proxyFenced(record, warp, space, access)) {
          report("missing fence.proxy.async", record, warp, space, address, access);
        }
        if (supersedes) record.bytes &= ~touched;
      } else if (!same_value || record.kind != Access::kWrite || record.agent >= warp.block->warps.size() * kWarpSize) {
        const char* fault = !same_block               ? "race between blocks, with no release and acquire"
                            : space == Space::kShared ? "shared-memory race"
                                                      : "global-memory race";
        report(fault, record, warp, space, address, access);
      }
    }
    if (same_block && record.agent == access.agent && record.kind == access.kind && record.bytes == touched) {
      const bool same_stamp = record.time == access.time && !merged;
      record.members = same_stamp ? record.members | access.members : record.members & ~access.members;
      merged |= same_stamp;
    }
    const bool surplus = !same_block && record.kind != Access::kWrite && ++foreign > kForeignRecordsKept;
    if (record.bytes == 0 || record.members == 0 || surplus) {
      const List dead = *link;
      *link = record.next;
      record.next = unused_;
      unused_ = dead;
    } else {
      link = &record.next;
    }
  }
  if (merged) return;

  const Record record{list, block, access.time, warp.pc, access.members, access.agent, touched, access.kind};
  if (unused_ == 0) {
    list = records_.size();
    records_.push_back(record);
  } else {
    list = unused_;
    unused_ = records_[list].next;
    records_[list] = record;
  }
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
