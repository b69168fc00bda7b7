// Named barriers and mbarriers.
#include <algorithm>

#include "instructions/families.h"

namespace ptxsim {
namespace {

constexpr u32 kMbarrierBytes = 8;

NamedBarrier& arriveAtBarrier(Warp& warp, u32 number, u32 threads, bool reduces) {
  Block& block = *warp.block;
  const u32 all_threads = block.warps.size() * kWarpSize;
  if (number >= block.barriers.size() || threads % kWarpSize != 0 || threads > all_threads) {
    fail(Result::kIllegalInstruction, "there is no barrier %u for %u threads", number, threads);
  }
  if (threads == all_threads) threads = 0;
  NamedBarrier& barrier = block.barriers[number];
  if (barrier.arrived != 0 && barrier.threads != threads) {
    fail(Result::kLaunchFailed, "partial collective: warps disagree on the thread count of barrier %u", number);
  }
  if (barrier.arrived != 0 && barrier.reduces != reduces) {
    fail(Result::kLaunchFailed, "partial collective: bar.red meets another form at barrier %u", number);
  }
  if (has(barrier.arrived, warp.index)) fail(Result::kLaunchFailed, "the warp arrives twice at barrier %u", number);
  barrier.threads = threads;
  barrier.reduces = reduces;
  barrier.arrived |= only(warp.index);
  barrier.depth = std::max(barrier.depth, warp.trips.consumed());
  warp.order.release(warp.alive, barrier.clock);
  return barrier;
}

void namedBarrier(Decoder& d) {
  enum { kSync, kArrive, kReduce };
  enum { kCount, kAll, kAny };
  d.take("cta");
  d.take("aligned");
  const int form = d.needOneOf({"sync", "arrive", "red"});
  const int reduction = form == kReduce ? d.needOneOf({"popc", "and", "or"}) : -1;
  const Reg to = form == kReduce ? d.target(d.type()) : Reg{};
  const Reg number = d.source(kB32);
  const Reg threads = d.operandsLeft() > (form == kReduce ? 1 : 0) ? d.source(kB32) : d.constant(0, kB32);
  const Predicate ballot = form == kReduce ? d.predicate() : Predicate{};

  d.emit([=](Warp& warp, Lanes lanes) {
     if (lanes != warp.alive) return Step{Step::kStall, lanes};
     const int first = firstLane(lanes);
     if ((lanes & lanesLike(warp, number, first) & lanesLike(warp, threads, first)) != lanes) {
       fail(Result::kLaunchFailed, "partial collective: lanes disagree on a barrier's number or thread count");
     }
     const u32 count = warp.get(threads, first);
     if (form == kArrive && count == 0) fail(Result::kIllegalInstruction, "bar.arrive needs a thread count above 0");
     NamedBarrier& barrier = arriveAtBarrier(warp, warp.get(number, first), count, form == kReduce);
     barrier.votes += __builtin_popcount(warp.test(ballot) & lanes);
     barrier.voters += __builtin_popcount(lanes);
     if (form != kArrive) {
       barrier.waiting |= only(warp.index);
       warp.barrier.waiting = true;
       warp.order.synchronise(lanes);
     }
     barrier.completeIfFull(*warp.block);
     return Step{};
   }).role = Instruction::kCollective;
  if (form == kArrive) return;

  d.emit([=](Warp& warp, Lanes lanes) {
    if (warp.barrier.waiting) return Step{Step::kStall, lanes};
    const u32 votes = warp.barrier.votes;
    const bool holds = reduction == kAll ? votes == warp.barrier.voters : votes != 0;
    if (form == kReduce) warp.fill(to, reduction == kCount ? votes : holds ? kAllLanes : 0, lanes);
    return Step{};
  });
}

Mbarrier* findMbarrier(Block& block, u32 address) {
  const auto found = std::find_if(block.mbarriers.begin(), block.mbarriers.end(),
                                  [&](const Mbarrier& mbarrier) { return mbarrier.address == address; });
  return found == block.mbarriers.end() ? nullptr : &*found;
}

void initialise(Decoder& d, Space space) {
  const Address place = d.address(space);
  const Reg count = d.source(kB32);
  d.emit([=](Warp& warp, Lanes lanes) {
    Block& block = *warp.block;
    for (const int lane : EachLane{lanes}) {
      const u32 address = sharedAddressOf(warp, place, lane);
      checkAlignment(address, kMbarrierBytes, "mbarrier");
      poison(block.shared.touch(warp, address, kMbarrierBytes, warp.access(Access::kWrite, only(lane))),
             kMbarrierBytes);
      Mbarrier* mbarrier = findMbarrier(block, address);
      if (mbarrier == nullptr) {
        mbarrier = &block.mbarriers.emplace_back();
        mbarrier->address = address;
        mbarrier->agent = warp.order.mbarrierAgent(block.mbarriers.size() - 1);
      }
      mbarrier->initialise(static_cast<s64>(warp.get(count, lane)));
    }
  });
}

void invalidate(Decoder& d, Space space) {
  d.emit([place = d.address(space)](Warp& warp, Lanes lanes) {
    for (const int lane : EachLane{lanes}) {
      const u32 address = sharedAddressOf(warp, place, lane);
      Mbarrier& mbarrier = mbarrierAt(warp, address, only(lane));
      if (!mbarrier.pending.empty()) fail(Result::kLaunchFailed, "the mbarrier is invalidated with a copy in flight");
      mbarrier.valid = false;
    }
  });
}

void arrive(Decoder& d, Space space, bool drops) {
  const bool expects = d.take("expect_tx"), must_not_complete = d.take("noComplete");
  const bool releases = d.takeOneOf({"release", "relaxed"}) != 1;
  const Reg state = d.target(kB64);
  const Address place = d.address(space);
  const Reg amount = d.hasOperand() ? d.source(kB32) : d.constant(1, kB32);
  d.emit([=](Warp& warp, Lanes lanes) {
    for (const int lane : EachLane{lanes}) {
      Mbarrier& mbarrier = mbarrierAt(warp, sharedAddressOf(warp, place, lane), only(lane));
      const auto given = static_cast<s64>(warp.get(amount, lane)), count = expects ? 1 : given;
      const u32 phase = mbarrier.phase;
      if (releases) warp.order.release(only(lane), mbarrier.arrivals);
      mbarrier.arrival_depth = std::max(mbarrier.arrival_depth, warp.trips.consumed());
      if (expects) mbarrier.expectBytes(*warp.block, given);
      if (drops) mbarrier.expected -= count;
      mbarrier.arrive(*warp.block, count);
      if (must_not_complete && mbarrier.phase != phase) fail(Result::kLaunchFailed, ".noComplete completes the phase");
      warp.set(state, lane, phase);
    }
  });
}

void adjustBytes(Decoder& d, Space space, int sign) {
  d.take("relaxed");
  const Address place = d.address(space);
  const Reg bytes = d.source(kB32);
  d.emit([=](Warp& warp, Lanes lanes) {
    for (const int lane : EachLane{lanes}) {
      mbarrierAt(warp, sharedAddressOf(warp, place, lane), only(lane))
          .expectBytes(*warp.block, sign * static_cast<s64>(warp.get(bytes, lane)));
    }
  });
}

void takeBackSpin(Warp& warp) {
  std::vector<u64>& opcodes = warp.block->grid->counts.opcodes;
  for (; warp.executed > warp.spin.executed; --warp.executed) {
    if (!opcodes.empty()) --opcodes[warp.recent_mnemonics[warp.executed % kLongestSpin]];
  }
}

// The first try comes back false at once, so that code which ignores the answer is caught. The next one blocks.
void wait(Decoder& d, Space space) {
  const bool by_parity = d.take("parity"), acquires = d.takeOneOf({"acquire", "relaxed"}) != 1;
  const Reg done = d.target(kPred);
  const Address place = d.address(space);
  const Reg phase = d.source(by_parity ? kB32 : kB64);
  if (d.hasOperand()) d.source(kB32);
  d.emit([=](Warp& warp, Lanes lanes) {
    Lanes complete = 0;
    for (Lanes left = lanes; left != 0;) {
      const u32 address = sharedAddressOf(warp, place, firstLane(left));
      const u64 wanted = warp.get(phase, firstLane(left));
      const Lanes group = left & lanesLike(warp, place.base, firstLane(left)) & lanesLike(warp, phase, firstLane(left));
      left &= ~group;
      Mbarrier& mbarrier = mbarrierAt(warp, address, group);
      if (wanted % 2 == mbarrier.phase % 2) {
        mbarrier.awaited = true;
        continue;
      }
      complete |= group;
      mbarrier.last_phase_seen = true;
      warp.trips.waitFor(mbarrier.completed_depth);
      if (acquires) warp.order.acquire(group, mbarrier.completed);
    }
    const Lanes retrying = lanes & warp.spin.lanes;
    const Lanes blocked = warp.block->waits_expire ? 0 : retrying & ~complete;
    if (blocked == lanes) return Step{Step::kStall, blocked};
    if (retrying != 0 && warp.executed - warp.spin.executed <= kLongestSpin) takeBackSpin(warp);
    warp.spin = {(warp.spin.lanes | lanes) & ~complete, warp.executed};
    warp.setPredicate(done, complete, lanes & ~blocked);
    return Step{Step::kStall, blocked};
  });
}

void mbarrierInstruction(Decoder& d) {
  enum { kInit, kInval, kArrive, kArriveDrop, kTestWait, kTryWait, kExpect, kComplete };
  const Space space = d.space();
  d.need("b64");
  d.takeOneOf({"cta", "cluster"});
  const int form =
      d.needOneOf({"init", "inval", "arrive", "arrive_drop", "test_wait", "try_wait", "expect_tx", "complete_tx"});
  if (form == kInit) return initialise(d, space);
  if (form == kInval) return invalidate(d, space);
  if (form <= kArriveDrop) return arrive(d, space, form == kArriveDrop);
  if (form <= kTryWait) return wait(d, space);
  adjustBytes(d, space, form == kExpect ? 1 : -1);
}

}  // namespace

Mbarrier& mbarrierAt(Warp& warp, u32 address, Lanes lanes) {
  checkAlignment(address, kMbarrierBytes, "mbarrier");
  // Counting it as a read puts it after the initialisation, and before any reuse of the memory.
  const u8* bytes = warp.block->shared.touch(warp, address, kMbarrierBytes, warp.access(Access::kRead, lanes));
  Mbarrier* mbarrier = findMbarrier(*warp.block, address);
  if (mbarrier == nullptr || !mbarrier->valid) {
    fail(Result::kLaunchFailed, "no mbarrier has been initialised at shared address 0x%x", address);
  }
  if (*reinterpret_cast<const u64*>(bytes) != kWidePoison) {
    fail(Result::kLaunchFailed, "the mbarrier at shared address 0x%x has been overwritten", address);
  }
  return *mbarrier;
}

bool decodeBarrier(Decoder& d) {
  if (d.opcode() == "bar" || d.opcode() == "barrier") {
    namedBarrier(d);
  } else if (d.opcode() == "mbarrier") {
    mbarrierInstruction(d);
  } else {
    return false;
  }
  return true;
}

}  // namespace ptxsim
