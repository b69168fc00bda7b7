#include "checks/l2.h"

#include <algorithm>
#include <list>
#include <unordered_map>

namespace ptxsim {
namespace {

constexpr u64 kLineSectors = 4;

// Fully associative. The line that was used longest ago makes room.
class Cache {
 public:
  explicit Cache(u64 bytes) : capacity_(std::max<u64>(bytes / (kLineSectors * kSectorBytes), 1)) {}

  // Brings in the sectors, and returns those of them that were absent.
  u32 visit(u64 number, u32 sectors) {
    const auto [place, is_new] = places_.try_emplace(number);
    if (is_new) {
      place->second = lines_.insert(lines_.begin(), {number, 0});
    } else {
      lines_.splice(lines_.begin(), lines_, place->second);
    }
    if (lines_.size() > capacity_) {
      places_.erase(lines_.back().number);
      lines_.pop_back();
    }
    const u32 absent = sectors & ~lines_.front().sectors;
    lines_.front().sectors |= sectors;
    return absent;
  }

 private:
  struct Line {
    u64 number;
    u32 sectors;
  };

  u64 capacity_;
  std::list<Line> lines_;  // The latest first.
  std::unordered_map<u64, std::list<Line>::iterator> places_;
};

}  // namespace

void L2Model::note(u32 block, const std::vector<u64>& sectors, bool writes) {
  if (block >= of_block_.size()) of_block_.resize(block + 1);
  std::vector<Visit>& visits = of_block_[block];
  for (size_t i = 0; i < sectors.size(); ++i) {
    const u64 line = sectors[i] / kLineSectors;
    if (i == 0 || line != visits.back().line) visits.push_back({line, 0, writes});
    visits.back().sectors |= 1 << sectors[i] % kLineSectors;
  }
}

u64 L2Model::missedBytes(u64 cache_bytes) const {
  std::vector<const std::vector<Visit>*> running;
  running.reserve(of_block_.size());
  for (const std::vector<Visit>& visits : of_block_) running.push_back(&visits);

  Cache cache(cache_bytes);
  u64 missed = 0;
  for (size_t step = 0; !running.empty(); ++step) {
    const auto has_ended = [&](const std::vector<Visit>* visits) { return step == visits->size(); };
    running.erase(std::remove_if(running.begin(), running.end(), has_ended), running.end());
    for (const std::vector<Visit>* visits : running) {
      const Visit visit = (*visits)[step];
      const u32 absent = cache.visit(visit.line, visit.sectors);
      if (visit.writes == 0) missed += __builtin_popcount(absent) * kSectorBytes;
    }
  }
  return missed;
}

}  // namespace ptxsim
