// Happens-before, lane by lane, as vector clocks.
//
// An agent is anything whose accesses are ordered among themselves: a thread, a thread's cp.async copies, a warp's
// wgmma operations, a warp's bulk stores, or the bulk loads that signal one mbarrier. Each access is stamped with its
// agent's time, and is ordered before a thread's next step if that thread's clock has reached the stamp.
#pragma once

#include "base.h"

namespace ptxsim {

// A time for each agent of a block. Agents past the end are at 0.
class Times {
 public:
  u32 operator[](size_t agent) const { return agent < times_.size() ? times_[agent] : 0; }

  // Those members whose agents, counted from `first`, have not reached `time`. If there are several, `first` is a
  // multiple of 32.
  Lanes behind(size_t first, Lanes members, u32 time) const {
    if ((members & (members - 1)) == 0) return (*this)[first + firstLane(members)] < time ? members : 0;
    if (first >= times_.size()) return members;
    const u32* times = &times_[first];
    Lanes late = 0;
    for (u32 lane = 0; lane < kWarpSize; ++lane) late |= Lanes{times[lane] < time} << lane;
    return late & members;
  }

  void raise(size_t agent, u32 time);
  void join(const Times& other);
  void clear() { times_.clear(); }
  bool empty() const { return times_.empty(); }

 private:
  std::vector<u32> times_;  // For whole warps.
};

// A set of indices into Publications.
class PublicationSet {
 public:
  bool contains(size_t index) const {
    return index / 64 < words_.size() && (words_[index / 64] >> index % 64 & 1) != 0;
  }
  void insert(size_t index);
  void join(const PublicationSet& other);
  void clear() { words_.clear(); }

 private:
  std::vector<u64> words_;
};

// What a thread knows to have happened.
struct Clock {
  Times happened;
  Times proxied_shared, proxied_global;  // The part that a fence.proxy.async has followed.
  Times flushed;                         // The part that a release at GPU scope has followed.
  PublicationSet observed;               // Other blocks' releases that a strong read has seen...
  PublicationSet acquired;               // ...and those of them that an acquire has followed.
  bool grid_dependency_met = false;

  void join(const Clock& other);
  void clear();
};

// What each block had flushed at each of its strong writes, for other blocks to acquire.
class Publications {
 public:
  size_t add(u32 block, Times flushed);
  bool cover(const PublicationSet& acquired, u32 block, size_t agent, u32 time) const;

 private:
  std::vector<Times> times_;
  std::vector<std::vector<size_t>> of_block_;
};

// A location that strong writes have released through.
struct Flag {
  PublicationSet publications;
  u32 block = 0;  // `clock` is for this block's threads only.
  Clock clock;
};

// The clocks of one warp's lanes. Lanes that know the same things share a View, so there is usually just one.
class WarpOrder {
 public:
  struct View {
    Lanes lanes = kAllLanes;
    Clock clock;
    Clock fenced;  // The clock at the last release fence: what a relaxed write passes on.
    Clock seen;    // What relaxed reads have met: the next acquire fence takes it in.
  };

  void reset(int warp, int warps);

  u32 threadAgent() const { return warp_ * kWarpSize; }  // Lane 0's, as is the next.
  u32 copyAgent() const { return (warps_ + warp_) * kWarpSize; }
  u32 wgmmaAgent() const { return 2 * warps_ * kWarpSize + warp_; }
  u32 bulkStoreAgent() const { return wgmmaAgent() + warps_; }
  u32 mbarrierAgent(size_t index) const { return 2 * warps_ * (kWarpSize + 1) + index; }

  u32 now() const { return now_; }
  const std::vector<View>& views() const { return views_; }

  // A lane's knowledge of itself is not in its View, which other lanes share.
  PerLane<u32> copies_done = {};

  void release(Lanes lanes, Clock& into);
  void acquire(Lanes lanes, const Clock& from);
  void learn(Lanes lanes, size_t agent, u32 time);
  void synchronise(Lanes lanes);

  void releaseFence(Lanes lanes, bool gpu_scope);
  void acquireFence(Lanes lanes, bool gpu_scope);
  void proxyFence(Lanes lanes, bool shared, bool global);
  void meetGridDependency(Lanes lanes);
  Lanes aheadOfGridDependency(Lanes lanes) const;

  void strongWrite(int lane, bool gpu_scope, u32 block, Flag& flag, Publications& publications);
  void strongRead(Lanes lanes, bool gpu_scope, u32 block, const Flag& flag);

 private:
  template <class Change>
  void update(Lanes lanes, const Change& change);
  void addOwn(Lanes lanes, Times& times) const;

  u32 warp_ = 0, warps_ = 0, now_ = 1;
  std::vector<View> views_;
};

}  // namespace ptxsim
