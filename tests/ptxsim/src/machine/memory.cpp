#include "machine/memory.h"

#include <algorithm>

#include "machine/machine.h"

namespace ptxsim {
namespace {

// No host address is this high. The low bits are not zero, so that truncating is no substitute for cvta.
constexpr u64 kWindows = 0x7100'0000'0000'0000, kWindowOffset = 0x0100'0000;

u64 windowOf(Space space) {
  const bool is_host_address = space == Space::kGeneric || space == Space::kGlobal || space == Space::kConst;
  return is_host_address ? 0 : kWindows + (static_cast<u64>(space) << 40) + kWindowOffset;
}

const char* verb(const Access& access) { return (access.kind & Access::kWrite) != 0 ? "writes" : "reads"; }

// Memory that is read-only here was so for the previous launch too, if `follows_alone`.
void checkGridDependency(const Warp& warp, const Access& access, const Range& range) {
  const Launch& launch = warp.block->grid->launch;
  const bool is_at_rest = !range.partly_writable && (range.of_module || launch.follows_alone);
  if (!launch.overlaps_previous || (is_at_rest && (access.kind & Access::kWrite) == 0)) return;
  if (const Lanes early = warp.order.aheadOfGridDependency(access.issuers)) {
    fail(Result::kLaunchFailed,
         "global access before griddepcontrol.wait: lane %d %s memory that the previous kernel may still be using",
         firstLane(early), verb(access));
  }
}

void checkBounds(u64 address, u64 bytes, u64 size, const char* space, int lane) {
  if (address < size && bytes <= size - address) return;
  fail(Result::kIllegalAddress, "out of bounds: lane %d touches %lu bytes at offset %ld of %lu bytes of %s memory",
       lane, bytes, static_cast<s64>(address), size, space);
}

}  // namespace

u64 toGeneric(Space space, u64 address) { return address + windowOf(space); }
u64 fromGeneric(Space space, u64 address) { return address - windowOf(space); }

Space spaceOfGeneric(u64 address) {
  for (const Space space : {Space::kShared, Space::kLocal, Space::kParam}) {
    if (address >> 32 == windowOf(space) >> 32) return space;
  }
  return Space::kGlobal;
}

GlobalMemory::GlobalMemory(const std::vector<Range>& ranges) {
  std::vector<u64> edges;
  for (const Range& range : ranges) edges.insert(edges.end(), {range.begin, range.end});
  std::sort(edges.begin(), edges.end());
  for (size_t i = 0; i + 1 < edges.size(); ++i) {
    Range piece{edges[i], edges[i + 1]};
    bool covered = false;
    for (const Range& range : ranges) {
      if (range.begin > piece.begin || range.end < piece.end) continue;
      covered = true;
      piece.partly_writable = piece.writable |= range.writable;
      piece.of_module |= range.of_module;
    }
    if (covered && piece.begin != piece.end) ranges_.push_back(piece);
  }
}

const Range* GlobalMemory::search(u64 address, u64 bytes) {
  auto piece =
      std::upper_bound(ranges_.begin(), ranges_.end(), address, [](u64 a, const Range& r) { return a < r.end; });
  if (piece == ranges_.end() || piece->begin > address) return nullptr;
  Range found = *piece;
  const bool spans_pieces = bytes > found.end - address;
  while (bytes > found.end - address) {
    ++piece;
    if (piece == ranges_.end() || piece->begin != found.end) return nullptr;
    found.end = piece->end;
    found.writable &= piece->writable;
    found.partly_writable |= piece->writable;
  }
  return &((spans_pieces ? spanning_ : last_) = found);
}

std::string GlobalMemory::whereIs(u64 address) const {
  const auto distance = [&](const Range& r) {
    return address < r.begin ? r.begin - address : address - std::min(address, r.end);
  };
  const auto nearest = std::min_element(ranges_.begin(), ranges_.end(),
                                        [&](const Range& a, const Range& b) { return distance(a) < distance(b); });
  if (nearest == ranges_.end()) return "no memory is accessible";
  return format("offset %ld from the nearest buffer, which has %lu bytes", static_cast<s64>(address - nearest->begin),
                nearest->end - nearest->begin);
}

void SharedMemory::reset(u32 begin, u32 end) {
  for (const u32 cell : touched_cells_) lists_[cell] = {};
  touched_cells_.clear();
  history_.clear();
  begin_ = begin;
  end_ = end;
  if (bytes_.size() >= end) return;
  bytes_.resize(roundUp(end, kCellBytes));
  lists_.resize(bytes_.size() / kCellBytes);
}

u8* SharedMemory::touch(const Warp& warp, u32 address, u32 bytes, const Access& access, const void* stored) {
  checkBounds(u64{address} - begin_, bytes, end_ - begin_, "shared", firstLane(access.issuers));
  const u32 cell = address / kCellBytes;
  if (lists_[cell].capacity == 0) {
    const u32 poisoned[] = {kPoison, kPoison, kPoison, kPoison};
    std::memcpy(&bytes_[cell * kCellBytes], poisoned, kCellBytes);
    touched_cells_.push_back(cell);
  }
  u8* memory = &bytes_[address];
  const bool same_value = stored != nullptr && std::memcmp(memory, stored, bytes) == 0;
  history_.add(lists_[cell], warp, Space::kShared, address, bytes, access, same_value);
  return memory;
}

void checkAlignment(u64 address, u64 alignment, const char* what) {
  if ((address & (alignment - 1)) == 0) return;
  fail(Result::kMisalignedAddress, "misaligned %s: 0x%lx is no multiple of %lu", what, address, alignment);
}

u8* touchGlobal(Warp& warp, u64 address, u64 bytes, const Access& access, const void* stored) {
  Grid& grid = *warp.block->grid;
  const bool writes = (access.kind & Access::kWrite) != 0;
  const Range* range = grid.memory.find(address, bytes);
  if (range == nullptr) {
    fail(Result::kIllegalAddress, "out of bounds: lane %d %s %lu bytes at global address 0x%lx (%s)",
         firstLane(access.issuers), verb(access), bytes, address, grid.memory.whereIs(address).c_str());
  }
  if (writes && !range->writable) {
    fail(Result::kIllegalAddress, "write to read-only memory: lane %d writes %lu bytes at global address 0x%lx (%s)",
         firstLane(access.issuers), bytes, address, grid.memory.whereIs(address).c_str());
  }
  checkGridDependency(warp, access, *range);
  if (grid.launch.counts_traffic) {
    grid.traffic.noteGlobal(address, bytes, writes);
    warp.trips.touchGlobal(writes);
  }
  u8* memory = reinterpret_cast<u8*>(address);
  if (range->writable) {
    grid.history.add(warp, address, bytes, access, stored != nullptr && std::memcmp(memory, stored, bytes) == 0);
  }
  return memory;
}

u8* touch(Warp& warp, int lane, Space space, u64 address, u32 bytes, const Access& access, const void* stored) {
  if (space == Space::kGeneric) {
    space = spaceOfGeneric(address);
    address = fromGeneric(space, address);
  }
  checkAlignment(address, bytes, "address");
  Grid& grid = *warp.block->grid;
  const bool writes = (access.kind & Access::kWrite) != 0;
  if (grid.launch.counts_traffic && (space == Space::kShared || space == Space::kLocal)) {
    warp.trips.touchSharedOrLocal(writes);
  }
  switch (space) {
    case Space::kShared:
      if (bytes > kCellBytes) fail(Result::kIllegalInstruction, "shared memory has no access of %u bytes", bytes);
      if (grid.launch.counts_traffic) grid.traffic.noteShared(lane, address, bytes);
      return warp.block->shared.touch(warp, address, bytes, access, stored);
    case Space::kLocal:
      checkBounds(address, bytes, grid.kernel.local_bytes, "local", lane);
      return &warp.local[lane * grid.kernel.local_bytes + address];
    case Space::kParam:
      if (writes) fail(Result::kIllegalAddress, "write to read-only memory: lane %d writes a kernel parameter", lane);
      checkBounds(address, bytes, grid.parameters.size(), "parameter", lane);
      return &grid.parameters[address];
    case Space::kConst: {
      const Range* range = grid.memory.find(address, bytes);
      if (range != nullptr && range->of_module && !writes) return reinterpret_cast<u8*>(address);
      fail(Result::kIllegalAddress, "out of bounds: lane %d %s constant memory (%s)", lane, verb(access),
           grid.memory.whereIs(address).c_str());
    }
    default:
      return touchGlobal(warp, address, bytes, access, stored);
  }
}

}  // namespace ptxsim
