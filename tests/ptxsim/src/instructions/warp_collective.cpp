// Instructions that exchange values between the lanes that a mask names.
#include <algorithm>

#include "instructions/numbers.h"

namespace ptxsim {
namespace {

// Takes the member mask, which must be the next operand, and calls attempt(warp, group, mask) for each group of lanes
// that share one. It returns those that must wait and try again.
template <class Attempt>
void emitForGroups(Decoder& d, const Attempt& attempt) {
  d.need("sync");
  d.emit([attempt, members = d.source(kB32)](Warp& warp, Lanes lanes) {
     const u32* masks = warp.row<u32>(members);
     Lanes waiting = 0;
     for (Lanes left = lanes; left != 0;) {
       const Lanes mask = masks[firstLane(left)], group = lanesHolding(masks, mask) & left;
       left &= ~group;
       if ((group & ~mask) != 0) {
         fail(Result::kLaunchFailed, "partial collective: lanes 0x%08x are not in their member mask 0x%08x",
              group & ~mask, mask);
       }
       waiting |= attempt(warp, group, mask);
     }
     return Step{Step::kStall, waiting};
   }).role = Instruction::kCollective;
}

// Calls `action` once every member that has not exited is at this instruction.
template <class Action>
void emitForMembers(Decoder& d, const Action& action) {
  emitForGroups(d, [action](Warp& warp, Lanes group, Lanes mask) -> Lanes {
    if ((mask & warp.alive) != group) return group;
    action(warp, group, mask);
    return 0;
  });
}

// Of this family, only bar.warp.sync orders memory, and only its members may meet at different instructions.
void synchroniseWarp(Decoder& d) {
  emitForGroups(d, [](Warp& warp, Lanes group, Lanes mask) {
    auto& meeting = warp.meeting;
    const Lanes arriving = group & ~meeting.released, members = mask & warp.alive;
    meeting.released &= ~group;
    meeting.waiting |= arriving;
    for (const int lane : EachLane{arriving}) meeting.masks[lane] = mask;
    if (arriving == 0 || (lanesHolding(meeting.masks.data(), mask) & meeting.waiting) != members) return arriving;
    warp.order.synchronise(members);
    meeting.waiting &= ~members;
    meeting.released |= members & ~arriving;
    return Lanes{0};
  });
}

void shuffle(Decoder& d) {
  enum { kUp, kDown, kButterfly };
  const int mode = d.needOneOf({"up", "down", "bfly", "idx"});
  d.need("b32");
  const std::pair<Reg, Reg> targets = d.targetAndPredicate(kB32);
  const Reg to = targets.first, in_range = targets.second;
  const Reg a = d.source(kB32), b = d.source(kB32), c = d.source(kB32);
  emitForMembers(d, [=](Warp& warp, Lanes group, Lanes mask) {
    PerLane<u32> sources, values;
    Lanes valid = 0, read = 0;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const int offset = warp.row<u32>(b)[lane] & 31, clamp = warp.row<u32>(c)[lane] & 31;
      const int segment = warp.row<u32>(c)[lane] >> 8 & 31, first = lane & segment, bound = first | (clamp & ~segment);
      const int indexed = mode == kButterfly ? lane ^ offset : first | (offset & ~segment);
      const int source = mode == kUp ? lane - offset : mode == kDown ? lane + offset : indexed;
      const bool inside = mode == kUp ? source >= bound : source <= bound;
      sources[lane] = inside ? source : lane;
      valid |= Lanes{inside} << lane;
      read |= (group >> lane & 1) << sources[lane];
    }
    if (const Lanes exited = read & mask & ~group) {
      fail(Result::kLaunchFailed, "partial collective: it reads lanes 0x%08x, which have exited", exited);
    }
    for (int lane = 0; lane < kWarpSize; ++lane) values[lane] = warp.row<u32>(a)[sources[lane]];
    for (int lane = 0; (read & ~group) != 0 && lane < kWarpSize; ++lane) {
      if (!has(group, sources[lane])) values[lane] = kPoison;
    }
    warp.write(to, values.data(), group);
    warp.setPredicate(in_range, valid, group);
  });
}

void vote(Decoder& d) {
  enum { kAll, kAny, kUniform, kBallot };
  const int mode = d.needOneOf({"all", "any", "uni", "ballot"});
  const Reg to = d.target(d.type());
  const Predicate ballot = d.predicate();
  emitForMembers(d, [=](Warp& warp, Lanes group, Lanes) {
    const Lanes votes = warp.test(ballot) & group;
    const bool holds = mode == kAny ? votes != 0 : votes == group || (mode == kUniform && votes == 0);
    warp.fill(to, mode == kBallot ? votes : holds ? kAllLanes : 0, group);
  });
}

void reduce(Decoder& d) {
  enum { kAdd, kMin, kMax, kAnd, kOr };
  const int operation = d.needOneOf({"add", "min", "max", "and", "or", "xor"});
  const Type type = d.type();
  if (type.isFloat()) Decoder::unsupported("a floating-point reduction");
  const Reg to = d.target(type), from = d.source(type);
  emitForMembers(d, [=](Warp& warp, Lanes group, Lanes) {
    Integers values;
    readIntegers(warp, from, type, values);
    auto total = static_cast<s64>(values[firstLane(group)]);
    for (const int lane : EachLane{group & (group - 1)}) {
      const auto value = static_cast<s64>(values[lane]);
      switch (operation) {
        case kAdd:
          total += value;
          break;
        case kMin:
          total = std::min(total, value);
          break;
        case kMax:
          total = std::max(total, value);
          break;
        case kAnd:
          total &= value;
          break;
        case kOr:
          total |= value;
          break;
        default:
          total ^= value;
      }
    }
    warp.fill(to, total, group);
  });
}

void match(Decoder& d) {
  const bool all = d.needOneOf({"any", "all"}) == 1;
  const std::pair<Reg, Reg> targets = d.targetAndPredicate(kB32);
  const Reg to = targets.first, unanimous = targets.second, from = d.source(d.type());
  emitForMembers(d, [=](Warp& warp, Lanes group, Lanes) {
    PerLane<u32> peers = {};
    for (const int lane : EachLane{group}) {
      for (const int other : EachLane{group})
        peers[lane] |= warp.get(from, lane) == warp.get(from, other) ? only(other) : 0;
    }
    const bool agree = peers[firstLane(group)] == group;
    if (all && !agree) peers = {};
    warp.write(to, peers.data(), group);
    warp.setPredicate(unanimous, agree ? kAllLanes : 0, group);
  });
}

void elect(Decoder& d) {
  const std::pair<Reg, Reg> targets = d.targetAndPredicate(kB32);
  emitForMembers(d, [leader = targets.first, is_leader = targets.second](Warp& warp, Lanes group, Lanes) {
    warp.fill(leader, firstLane(group), group);
    warp.setPredicate(is_leader, only(firstLane(group)), group);
  });
}

}  // namespace

bool decodeWarpCollective(Decoder& d) {
  const std::string_view opcode = d.opcode();
  if (opcode == "shfl") {
    shuffle(d);
  } else if (opcode == "vote") {
    vote(d);
  } else if (opcode == "redux") {
    reduce(d);
  } else if (opcode == "match") {
    match(d);
  } else if (opcode == "elect") {
    elect(d);
  } else if (opcode == "activemask") {
    d.emit([to = d.target(d.type())](Warp& warp, Lanes lanes) { warp.fill(to, lanes, lanes); });
  } else if (opcode == "bar" && d.take("warp")) {
    synchroniseWarp(d);
  } else {
    return false;
  }
  return true;
}

}  // namespace ptxsim
