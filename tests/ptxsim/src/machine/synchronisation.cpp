#include "machine/synchronisation.h"

#include <algorithm>

#include "machine/machine.h"

namespace ptxsim {

void NamedBarrier::completeIfFull(Block& block) {
  const bool full = threads == 0 ? (block.live_warps & ~arrived) == 0
                                 : static_cast<u32>(__builtin_popcount(arrived)) == threads / kWarpSize;
  if (arrived == 0 || !full) return;
  for (const int index : EachLane{waiting}) {
    Warp& warp = block.warps[index];
    warp.order.acquire(warp.alive, clock);
    warp.trips.waitFor(depth);
    warp.barrier = {false, votes, voters};
  }
  arrived = waiting = votes = voters = depth = 0;
  clock.clear();
}

void Chunk::land() const {
  if (supplied == kCellBytes) {
    std::memcpy(to, from, kCellBytes);
    return;
  }
  if (fill_with_nan) {
    poison(to, bytes);
  } else {
    std::memset(to, 0, bytes);
  }
  if (supplied != 0) std::memcpy(to, from, supplied);
}

void CopyQueue::reset() {
  now = 0;
  copies.clear();
  depths.assign(1, 0);
  for (std::vector<u32>& commits : groups) commits.clear();
}

void CopyQueue::landUntil(const PerLane<u32>& times) {
  size_t kept = 0;
  for (const Copy& copy : copies) {
    if (copy.time <= times[copy.lane]) {
      copy.chunk.land();
    } else {
      copies[kept++] = copy;
    }
  }
  copies.resize(kept);
}

void Mbarrier::initialise(s64 count) {
  if (valid) fail(Result::kLaunchFailed, "the mbarrier at 0x%x is initialised again without mbarrier.inval", address);
  if (count < 1 || count >= 1 << 20) fail(Result::kIllegalInstruction, "mbarrier count out of range: %ld", count);
  valid = last_phase_seen = true;
  expected = missing = count;
  bytes_missing = phase = arrival_depth = completed_depth = 0;
  arrivals.clear();
  completed.clear();
}

void Mbarrier::arrive(Block& block, s64 count) {
  if (!last_phase_seen) {
    fail(Result::kLaunchFailed, "mbarrier overrun: an arrival in phase %u, though no wait has seen phase %u complete",
         phase, phase - 1);
  }
  if (count < 1 || count > missing) {
    fail(Result::kLaunchFailed, "mbarrier overrun: %ld arrivals where phase %u lacks %ld", count, phase, missing);
  }
  missing -= count;
  completeIfDue(block);
}

void Mbarrier::expectBytes(Block& block, s64 bytes) {
  bytes_missing += bytes;
  if (std::abs(bytes_missing) >= 1 << 20)
    fail(Result::kLaunchFailed, "mbarrier tx-count out of range: %ld", bytes_missing);
  completeIfDue(block);
}

void Mbarrier::completeIfDue(Block& block) {
  if (missing != 0 || bytes_missing != 0) return;
  ++phase;
  missing = expected;
  completed = arrivals;
  completed_depth = arrival_depth;
  last_phase_seen = awaited = false;
  ++block.effects;
}

void Mbarrier::finishPending(Block& block) {
  size_t finished = 0;
  for (const u32 start = phase; finished < pending.size() && phase == start; ++finished) {
    const Pending& work = pending[finished];
    arrival_depth = std::max(arrival_depth, work.depth);
    if (work.copying_thread >= 0) {
      Warp& warp = block.warps[work.copying_thread / kWarpSize];
      const int lane = work.copying_thread % kWarpSize;
      PerLane<u32> times = {};
      times[lane] = work.time;
      warp.copies.landUntil(times);
      arrivals.happened.raise(warp.order.copyAgent() + lane, work.time);
      arrive(block, 1);
    } else {
      for (const Chunk& chunk : work.chunks) chunk.land();
      arrivals.happened.raise(agent, work.time);
      expectBytes(block, -static_cast<s64>(work.chunks.size() * kCellBytes));
    }
  }
  pending.erase(pending.begin(), pending.begin() + static_cast<s64>(finished));
}

}  // namespace ptxsim
