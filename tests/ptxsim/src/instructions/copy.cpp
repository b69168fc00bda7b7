// Asynchronous copies: cp.async, and the bulk and tensor copies of the TMA unit.
#include <algorithm>

#include "instructions/families.h"
#include "machine/tensor_map.h"

namespace ptxsim {
namespace {

// Counts bytes on their way from global to shared memory. Returns the depth, in round trips, at which they land.
u32 countCopy(Warp& warp, u64 bytes) {
  Block& block = *warp.block;
  if (!block.grid->launch.counts_traffic || bytes == 0) return 0;
  block.grid->counts.block_copied_bytes[block.index] += bytes;
  const Progress now{warp.trips.start(), warp.executed};
  block.first_copy = std::min(now, block.first_copy.value_or(now));
  return now.round_trips + 1;
}

void copyAsync(Decoder& d) {
  d.needOneOf({"ca", "cg"});
  d.needOneOf({"shared", "shared::cta"});
  d.need("global");
  d.takeOneOf({"L2::64B", "L2::128B", "L2::256B"});
  const Address to = d.address(Space::kShared), from = d.address(Space::kGlobal);
  const auto bytes = static_cast<u8>(d.immediate());
  Reg source_size = d.constant(bytes, kB32);
  Predicate ignore_source{0, kAllLanes};
  if (d.operandsLeft() > (d.has("L2::cache_hint") ? 1 : 0)) {
    if (d.isPredicate(d.peek())) {
      ignore_source = d.predicate();
    } else {
      source_size = d.source(kB32);
    }
  }
  skipCachePolicy(d);
  d.emit([=](Warp& warp, Lanes lanes) {
    const u32 time = ++warp.copies.now;
    u64 copied = 0;
    for (const int lane : EachLane{lanes}) {
      const u64 supplied = has(warp.test(ignore_source), lane) ? 0 : warp.get(source_size, lane);
      if (supplied > bytes) fail(Result::kIllegalInstruction, "cp.async's src-size %lu exceeds its cp-size", supplied);
      Chunk chunk{nullptr, nullptr, bytes, static_cast<u8>(supplied)};
      if (supplied != 0) {
        const u64 address = addressOf(warp, from, lane);
        checkAlignment(address, bytes, "source");
        chunk.from = touchGlobal(warp, address, supplied, warp.access(Access::kRead, only(lane)));
      }
      const Access write{Access::kWrite, only(lane), warp.order.copyAgent(), only(lane), time};
      chunk.to = touch(warp, lane, Space::kShared, addressOf(warp, to, lane), bytes, write);
      warp.copies.copies.push_back({chunk, time, lane});
      copied += supplied;
    }
    warp.copies.depths.push_back(std::max(warp.copies.depths.back(), countCopy(warp, copied)));
    ++warp.block->effects;
  });
}

void commitCopies(Warp& warp, Lanes lanes) {
  for (const int lane : EachLane{lanes}) warp.copies.groups[lane].push_back(warp.copies.now);
}

void waitForCopies(Warp& warp, Lanes lanes, s64 groups_left) {
  for (const int lane : EachLane{lanes}) {
    std::vector<u32>& groups = warp.copies.groups[lane];
    if (static_cast<s64>(groups.size()) <= groups_left) continue;
    const auto end = groups.end() - groups_left;
    warp.order.copies_done[lane] = *(end - 1);
    warp.trips.waitFor(warp.copies.depths[*(end - 1)]);
    groups.erase(groups.begin(), end);
  }
  warp.copies.landUntil(warp.order.copies_done);
}

void arriveAfterCopies(Decoder& d) {
  d.need("arrive");
  d.need("b64");
  d.emit([counted = d.take("noinc"), place = d.address(d.space())](Warp& warp, Lanes lanes) {
    for (const int lane : EachLane{lanes}) {
      Mbarrier& mbarrier = mbarrierAt(warp, sharedAddressOf(warp, place, lane), only(lane));
      if (!counted) ++mbarrier.missing;
      const u32 depth = std::max(warp.copies.depths.back(), warp.trips.consumed());
      mbarrier.pending.push_back({warp.pc, {}, warp.copies.now, depth, warp.index * kWarpSize + lane});
    }
  });
}

// One lane's bulk copy, in either direction, built up from rows that are contiguous in global memory.
class BulkCopy {
 public:
  // A load signals `mbarrier`. A store has none.
  BulkCopy(Warp& warp, int lane, Mbarrier* mbarrier) : warp_(warp), mbarrier_(mbarrier) {
    const u32 agent = mbarrier != nullptr ? mbarrier->agent : warp.order.bulkStoreAgent();
    const u32 time = mbarrier != nullptr ? ++mbarrier->loads : warp.bulk_stores.open_group;
    shared_ = global_ = {Access::kAsyncProxy, only(lane), agent, 1, time};
    (mbarrier != nullptr ? shared_ : global_).kind |= Access::kWrite;
  }

  // Only the bytes from `begin` to `end` of the row lie inside the tensor. `begin` is a multiple of 16.
  void addRow(u32 shared, u64 global, u32 bytes, u32 begin, u32 end, const TensorMap& map = {}) {
    if (begin < end) touchGlobal(warp_, global + begin, end - begin, global_);
    for (u32 offset = 0; offset < bytes; offset += kCellBytes) {
      u8* cell = warp_.block->shared.touch(warp_, swizzle(shared + offset, map.swizzle_bytes), kCellBytes, shared_);
      u8* memory = reinterpret_cast<u8*>(global + offset);
      const auto inside = static_cast<u8>(offset >= begin && offset < end ? std::min(end - offset, kCellBytes) : 0);
      if (mbarrier_ != nullptr) {
        chunks_.push_back({cell, memory, kCellBytes, inside, map.fill_with_nan});
        loaded_ += inside;
      } else if (inside != 0) {
        warp_.bulk_stores.chunks.push_back({shared_.time, {memory, cell, inside, inside}});
      }
    }
  }

  void addBox(u32 shared, const TensorMap& map, const std::array<s64, TensorMap::kMaxRank>& corner) {
    const auto element = static_cast<s64>(map.strides[0]);
    const s64 row_bytes = map.box[0] * element;
    checkAlignment(shared, 128, "shared address of a tensor copy");
    checkAlignment(corner[0] * element, kCellBytes, "start of a tensor copy's box");
    if (row_bytes < map.swizzle_bytes) fail(Result::kNotSupported, "unsupported: a box narrower than its swizzle");
    const s64 begin = std::clamp<s64>(-corner[0] * element, 0, row_bytes);
    const s64 end = std::clamp<s64>((static_cast<s64>(map.sizes[0]) - corner[0]) * element, 0, row_bytes);
    std::array<s64, TensorMap::kMaxRank> within = {};
    for (int carry = 0; carry < map.rank; shared += row_bytes) {
      u64 global = map.base + corner[0] * element;
      bool inside = true;
      for (int axis = 1; axis < map.rank; ++axis) {
        const auto index = static_cast<u64>(corner[axis] + within[axis]);
        inside = inside && index < map.sizes[axis];
        global += index * map.strides[axis];
      }
      addRow(shared, global, row_bytes, begin, inside ? end : begin, map);
      for (carry = 1; carry < map.rank && (within[carry] += map.steps[carry]) >= map.box[carry]; ++carry)
        within[carry] = 0;
    }
  }

  void issue() {
    if (mbarrier_ != nullptr) {
      mbarrier_->pending.push_back({warp_.pc, std::move(chunks_), shared_.time, countCopy(warp_, loaded_)});
    } else {
      warp_.bulk_stores.last_pc = warp_.pc;
    }
    ++warp_.block->effects;
  }

 private:
  Warp& warp_;
  Mbarrier* mbarrier_;
  Access shared_, global_;
  std::vector<Chunk> chunks_;
  u64 loaded_ = 0;
};

// The global side of a bulk copy: [address] or [map, {coordinates}].
struct GlobalOperand {
  Address address;
  Regs coordinates;

  static GlobalOperand take(Decoder& d, int rank) {
    if (rank == 0) return {d.address(Space::kGlobal), {}};
    const Operand& operand = d.next();
    if (operand.items.size() != 2) fail(Result::kInvalidPtx, "expected [map, {coordinates}]");
    return {d.address(operand.items[0], Space::kGeneric), d.sources(operand.items[1], kB32, rank)};
  }

  TensorMap tensorMap(Warp& warp, int lane) const {
    const u64 place = addressOf(warp, address, lane);
    checkAlignment(place, TensorMap::kAlignment, "tensor map");
    TensorMap map;
    const u8* memory =
        touch(warp, lane, address.space, place, TensorMap::kAlignment, warp.access(Access::kRead, only(lane)));
    touch(warp, lane, address.space, place + TensorMap::kAlignment, TensorMap::kAlignment,
          warp.access(Access::kRead, only(lane)));
    std::memcpy(&map, memory, sizeof map);
    const Space space = spaceOfGeneric(toGeneric(address.space, place));
    if (map.signature != TensorMap::kSignature || space == Space::kLocal) {
      fail(Result::kIllegalInstruction, "there is no tensor map in parameter, constant or global memory at 0x%lx",
           place);
    }
    if (map.rank != coordinates.count) fail(Result::kIllegalInstruction, "the tensor map has rank %d", map.rank);
    return map;
  }
};

void bulkTransfer(Decoder& d, int rank) {
  const bool loads = d.needOneOf({"bulk_group", "mbarrier::complete_tx::bytes"}) == 1;
  d.need("global");
  d.needOneOf({"shared::cta", "shared::cluster"});
  Address shared = loads ? d.address(Space::kShared) : Address{};
  const GlobalOperand global = GlobalOperand::take(d, rank);
  if (!loads) shared = d.address(Space::kShared);
  const Reg size = rank == 0 ? d.source(kB32) : Reg{};
  const Address signal = loads ? d.address(Space::kShared) : Address{};
  skipCachePolicy(d);
  d.emit([=](Warp& warp, Lanes lanes) {
    for (const int lane : EachLane{lanes}) {
      BulkCopy copy(warp, lane, loads ? &mbarrierAt(warp, addressOf(warp, signal, lane), only(lane)) : nullptr);
      const u32 near = addressOf(warp, shared, lane);
      if (rank == 0) {
        const u64 far = addressOf(warp, global.address, lane), bytes = warp.get(size, lane);
        for (const u64 value : {u64{near}, far, bytes})
          checkAlignment(value, kCellBytes, "address or size of a bulk copy");
        copy.addRow(near, far, bytes, 0, bytes);
      } else {
        std::array<s64, TensorMap::kMaxRank> corner = {};
        for (int axis = 0; axis < rank; ++axis)
          corner[axis] = static_cast<s32>(warp.get(global.coordinates[axis], lane));
        copy.addBox(near, global.tensorMap(warp, lane), corner);
      }
      copy.issue();
    }
  });
}

void waitForBulkStores(Warp& warp, Lanes lanes, s64 groups_left) {
  BulkStoreQueue& queue = warp.bulk_stores;
  const s64 finished = std::max<s64>(queue.open_group - 1 - groups_left, 0);
  auto chunk = queue.chunks.begin();
  for (; chunk != queue.chunks.end() && chunk->first <= finished; ++chunk) chunk->second.land();
  queue.chunks.erase(queue.chunks.begin(), chunk);
  warp.order.learn(lanes, warp.order.bulkStoreAgent(), finished);
}

void bulkInstruction(Decoder& d) {
  if (d.take("commit_group")) {
    d.emit([](Warp& warp, Lanes) { ++warp.bulk_stores.open_group; });
    return;
  }
  if (d.take("wait_group")) {
    d.take("read");
    d.emit([left = d.immediate()](Warp& warp, Lanes lanes) { waitForBulkStores(warp, lanes, left); });
    return;
  }
  const int rank = d.take("tensor") ? d.needOneOf({"1d", "2d", "3d", "4d", "5d"}) + 1 : 0;
  if (rank != 0) d.take("tile");
  if (!d.take("prefetch")) return bulkTransfer(d, rank);
  d.need("L2");
  d.need("global");
  GlobalOperand::take(d, rank);
  if (rank == 0) d.source(kB32);
  skipCachePolicy(d);
  d.emitNothing();
}

}  // namespace

bool decodeCopy(Decoder& d) {
  if (d.opcode() != "cp") return false;
  d.need("async");
  if (d.take("bulk")) {
    bulkInstruction(d);
  } else if (d.take("mbarrier")) {
    arriveAfterCopies(d);
  } else if (d.take("commit_group")) {
    d.emit([](Warp& warp, Lanes lanes) { commitCopies(warp, lanes); });
  } else if (d.take("wait_group")) {
    d.emit([left = d.immediate()](Warp& warp, Lanes lanes) { waitForCopies(warp, lanes, left); });
  } else if (d.take("wait_all")) {
    d.emit([](Warp& warp, Lanes lanes) {
      commitCopies(warp, lanes);
      waitForCopies(warp, lanes, 0);
    });
  } else {
    copyAsync(d);
  }
  return true;
}

}  // namespace ptxsim
