#include "checks/ordering.h"

#include <algorithm>

namespace ptxsim {

void Times::raise(size_t agent, u32 time) {
  if (time <= (*this)[agent]) return;
  if (agent >= times_.size()) times_.resize(roundUp(agent + 1, kWarpSize));
  times_[agent] = time;
}

void Times::join(const Times& other) {
  const size_t count = other.times_.size();
  if (times_.size() < count) times_.resize(count);
  u32* mine = times_.data();
  const u32* theirs = other.times_.data();
  for (size_t agent = 0; agent < count; ++agent) mine[agent] = std::max(mine[agent], theirs[agent]);
}

void PublicationSet::insert(size_t index) {
  if (index / 64 >= words_.size()) words_.resize(index / 64 + 1);
  words_[index / 64] |= u64{1} << index % 64;
}

void PublicationSet::join(const PublicationSet& other) {
  if (words_.size() < other.words_.size()) words_.resize(other.words_.size());
  for (size_t i = 0; i < other.words_.size(); ++i) words_[i] |= other.words_[i];
}

void Clock::join(const Clock& other) {
  happened.join(other.happened);
  proxied_shared.join(other.proxied_shared);
  proxied_global.join(other.proxied_global);
  flushed.join(other.flushed);
  observed.join(other.observed);
  acquired.join(other.acquired);
  grid_dependency_met |= other.grid_dependency_met;
}

void Clock::clear() {
  for (Times* times : {&happened, &proxied_shared, &proxied_global, &flushed}) times->clear();
  observed.clear();
  acquired.clear();
  grid_dependency_met = false;
}

size_t Publications::add(u32 block, Times flushed) {
  if (block >= of_block_.size()) of_block_.resize(block + 1);
  of_block_[block].push_back(times_.size());
  times_.push_back(std::move(flushed));
  return times_.size() - 1;
}

bool Publications::cover(const PublicationSet& acquired, u32 block, size_t agent, u32 time) const {
  if (block >= of_block_.size()) return false;
  return std::any_of(of_block_[block].begin(), of_block_[block].end(),
                     [&](size_t index) { return acquired.contains(index) && times_[index][agent] >= time; });
}

void WarpOrder::reset(int warp, int warps) {
  warp_ = warp;
  warps_ = warps;
  now_ = 1;
  copies_done = {};
  views_.resize(1);
  views_[0].lanes = kAllLanes;
  for (Clock* clock : {&views_[0].clock, &views_[0].fenced, &views_[0].seen}) clock->clear();
}

// Applies `change` to what `lanes` know, first parting them from lanes that share their views.
template <class Change>
void WarpOrder::update(Lanes lanes, const Change& change) {
  for (size_t i = 0, count = views_.size(); i < count; ++i) {
    if ((views_[i].lanes & lanes) == 0) continue;
    if ((views_[i].lanes & ~lanes) != 0) {
      views_.push_back(views_[i]);
      views_.back().lanes &= ~lanes;
      views_[i].lanes &= lanes;
    }
    change(views_[i]);
  }
}

void WarpOrder::addOwn(Lanes lanes, Times& times) const {
  for (const int lane : EachLane{lanes}) {
    times.raise(threadAgent() + lane, now_);
    times.raise(copyAgent() + lane, copies_done[lane]);
  }
}

void WarpOrder::release(Lanes lanes, Clock& into) {
  for (const View& view : views_) {
    if ((view.lanes & lanes) != 0) into.join(view.clock);
  }
  addOwn(lanes, into.happened);
  ++now_;
}

void WarpOrder::acquire(Lanes lanes, const Clock& from) {
  update(lanes, [&](View& view) { view.clock.join(from); });
}

void WarpOrder::learn(Lanes lanes, size_t agent, u32 time) {
  update(lanes, [&](View& view) { view.clock.happened.raise(agent, time); });
}

void WarpOrder::synchronise(Lanes lanes) {
  View* merged = nullptr;
  update(lanes, [](View&) {});
  for (View& view : views_) {
    if ((view.lanes & lanes) == 0) continue;
    if (merged == nullptr) {
      merged = &view;
      continue;
    }
    merged->clock.join(view.clock);
    merged->fenced.join(view.fenced);
    merged->seen.join(view.seen);
    view.lanes = 0;
  }
  if (merged == nullptr) return;
  merged->lanes = lanes;
  addOwn(lanes, merged->clock.happened);
  ++now_;
  views_.erase(std::remove_if(views_.begin(), views_.end(), [](const View& view) { return view.lanes == 0; }),
               views_.end());
}

void WarpOrder::releaseFence(Lanes lanes, bool gpu_scope) {
  update(lanes, [&](View& view) {
    if (gpu_scope) {
      view.clock.flushed.join(view.clock.happened);
      addOwn(view.lanes, view.clock.flushed);
    }
    view.fenced = view.clock;
    addOwn(view.lanes, view.fenced.happened);
  });
  ++now_;
}

void WarpOrder::acquireFence(Lanes lanes, bool gpu_scope) {
  update(lanes, [&](View& view) {
    view.clock.join(view.seen);
    if (gpu_scope) view.clock.acquired.join(view.clock.observed);
  });
}

void WarpOrder::proxyFence(Lanes lanes, bool shared, bool global) {
  update(lanes, [&](View& view) {
    const auto catchUp = [&](Times& proxied) {
      proxied.join(view.clock.happened);
      addOwn(view.lanes, proxied);
    };
    if (shared) catchUp(view.clock.proxied_shared);
    if (global) catchUp(view.clock.proxied_global);
  });
  ++now_;
}

void WarpOrder::meetGridDependency(Lanes lanes) {
  update(lanes, [](View& view) { view.clock.grid_dependency_met = true; });
}

Lanes WarpOrder::aheadOfGridDependency(Lanes lanes) const {
  for (const View& view : views_) lanes &= view.clock.grid_dependency_met ? ~view.lanes : kAllLanes;
  return lanes;
}

void WarpOrder::strongWrite(int lane, bool gpu_scope, u32 block, Flag& flag, Publications& publications) {
  const View& view = *std::find_if(views_.begin(), views_.end(), [&](const View& v) { return has(v.lanes, lane); });
  if (flag.block != block) flag.clock.clear();
  flag.block = block;
  flag.clock.join(view.fenced);
  if (!gpu_scope || view.clock.flushed.empty()) return;

  // Lanes that fenced side by side share a view, yet vouch for each other only if they have also synchronised.
  Times vouched;
  for (u32 agent = 0; agent < warps_ * kWarpSize; ++agent) {
    const u32 known = agent == threadAgent() + lane ? now_ : view.clock.happened[agent];
    vouched.raise(agent, std::min(known, view.clock.flushed[agent]));
  }
  flag.publications.insert(publications.add(block, std::move(vouched)));
  flag.publications.join(view.clock.acquired);
}

void WarpOrder::strongRead(Lanes lanes, bool gpu_scope, u32 block, const Flag& flag) {
  update(lanes, [&](View& view) {
    if (flag.block == block) view.seen.join(flag.clock);
    if (gpu_scope) view.clock.observed.join(flag.publications);
  });
}

}  // namespace ptxsim
