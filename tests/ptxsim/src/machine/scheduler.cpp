// Runs blocks, warps and diverged lanes in a seeded order, and notices when none of them can move.
#include <algorithm>
#include <cfenv>
#include <numeric>

#include "machine/machine.h"

namespace ptxsim {
namespace {

// A block is taken to be spinning for ever after this many instructions, or expired waits, that change nothing.
// Polling memory counts for more than computing does.
constexpr u64 kIdleInstructionLimit = 1 << 27, kPollWeight = 256;
constexpr int kExpiryLimit = 256;

// The caller may be flushing subnormals or rounding another way.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

class Scheduler {
 public:
  Scheduler(Grid& grid, Block& block, std::vector<u32>& register_files)
      : grid_(grid), kernel_(grid.kernel), block_(block), threads_(volume(grid.launch.block)) {
    constexpr size_t kLineWords = 16;
    block.grid = &grid;
    block.warps.resize(roundUp(threads_, kWarpSize) / kWarpSize);
    const size_t words = block.warps.size() * kernel_.register_words + kLineWords;
    if (register_files.size() < words) register_files.resize(words);
    u32* file = reinterpret_cast<u32*>(roundUp(reinterpret_cast<u64>(register_files.data()), kLineWords * sizeof(u32)));
    for (Warp& warp : block.warps) {
      warp.block = &block;
      warp.index = static_cast<int>(turns_.size());
      warp.registers = file + warp.index * size_t{kernel_.register_words};
      warp.local.resize(size_t{kernel_.local_bytes} * kWarpSize);
      for (const Constant& constant : kernel_.constants) warp.fill(constant.reg, constant.value, kAllLanes);
      turns_.push_back(&warp);
    }
  }

  void runBlock(u32 index) {
    startBlock(index);
    try {
      while (block_.live_warps != 0) runRound();
      checkBlockEnd();
    } catch (Error& error) {
      locate(error);
      throw;
    }
    if (grid_.launch.counts_traffic) countBlock(grid_.counts);
  }

 private:
  void countBlock(Counts& counts) const {
    u32 round_trips = 0;
    for (const Warp& warp : block_.warps) {
      counts.warp_instructions += warp.executed;
      counts.block_warp_instructions[block_.index] += warp.executed;
      round_trips = std::max(round_trips, warp.trips.consumed());
    }
    counts.round_trips = std::max(counts.round_trips, round_trips);
    if (const std::optional<u32> before = block_.first_dependency_wait) {
      counts.round_trips_after_dependency =
          std::max(counts.round_trips_after_dependency.value_or(0), round_trips - *before);
    }
    if (!block_.first_copy) return;
    const Progress worst = counts.before_first_copy.value_or(Progress{});
    counts.before_first_copy = {std::max(worst.round_trips, block_.first_copy->round_trips),
                                std::max(worst.instructions, block_.first_copy->instructions)};
  }

  void startBlock(u32 index) {
    block_.index = index;
    block_.live_warps = lowBits(block_.warps.size());
    block_.shared.reset(kernel_.shared_begin, kernel_.dynamic_shared + grid_.launch.dynamic_shared_bytes);
    for (NamedBarrier& barrier : block_.barriers) {
      barrier.arrived = barrier.waiting = barrier.votes = barrier.voters = barrier.depth = 0;
      barrier.clock.clear();
    }
    block_.mbarriers.clear();
    block_.first_copy.reset();
    block_.first_dependency_wait.reset();
    block_.spare_registers = 0;
    block_.waits_expire = false;
    for (Warp& warp : block_.warps) startWarp(warp);
    idle_instructions_ = expiries_ = 0;
  }

  void startWarp(Warp& warp) const {
    warp.alive = lowBits(std::min<u64>(kWarpSize, threads_ - warp.index * kWarpSize));
    warp.paths.assign(1, {0, warp.alive, false});
    warp.executed = 0;
    if (grid_.launch.counts_traffic) warp.trips.reset(kernel_);
    warp.order.reset(warp.index, static_cast<int>(block_.warps.size()));
    warp.copies.reset();
    warp.bulk_stores = {};
    warp.wgmma.reset(kernel_);
    warp.register_limit = roundUp(grid_.launch.registers_per_thread, 8);
    warp.barrier = {};
    warp.meeting = {};
    warp.spin = {};
    warp.warpgroup = {};
    poison(warp.local.data(), warp.local.size());
    for (const Reg reg : kernel_.read_unwritten) warp.fill(reg, kWidePoison, kAllLanes);
    for (const SpecialRegister& special : kernel_.specials) {
      u32* values = warp.row<u32>(special.reg);
      for (int lane = 0; lane < kWarpSize; ++lane) values[lane] = special.value(warp, lane, special.axis);
    }
  }

  // Gives each warp a turn of random length.
  void runRound() {
    const u64 effects = block_.effects;
    u64 steps = 0;
    grid_.random.shuffle(turns_);
    for (Warp* warp : turns_) steps += runWarp(*warp, u64{16} << grid_.random.below(10));
    block_.waits_expire = false;

    if (steps == 0 && !finishAwaitedCopies()) {
      if (++expiries_ > kExpiryLimit) reportDeadlock();
      block_.waits_expire = true;
    }
    idle_instructions_ += steps;
    if (block_.effects != effects) idle_instructions_ = expiries_ = 0;
    if (idle_instructions_ > kIdleInstructionLimit) {
      current_ = *std::max_element(turns_.begin(), turns_.end(),
                                   [](const Warp* a, const Warp* b) { return a->executed < b->executed; });
      fail(Result::kLaunchTimeout,
           "deadlock: the block spins without changing anything (blocks are not promised to run at the same time)");
    }
  }

  // Work that signals an mbarrier is put off until every warp is stuck and one of them waits for it.
  bool finishAwaitedCopies() {
    const size_t count = block_.mbarriers.size();
    for (size_t i = 0, first = grid_.random.below(count + 1); i < count; ++i) {
      Mbarrier& mbarrier = block_.mbarriers[(first + i) % count];
      if (!mbarrier.awaited || mbarrier.pending.empty()) continue;
      current_->pc = mbarrier.pending.front().pc;
      mbarrier.finishPending(block_);
      return true;
    }
    return false;
  }

  // Returns how many instructions were executed.
  u64 runWarp(Warp& warp, u64 budget) {
    current_ = &warp;
    for (Warp::Path& path : warp.paths) path.stalled = false;
    u64 steps = 0;
    while (steps < budget) {
      Warp::Path* next = nullptr;
      for (Warp::Path& path : warp.paths) {
        if (path.stalled) continue;
        if (next == nullptr || kernel_.code[path.pc].rank < kernel_.code[next->pc].rank) next = &path;
      }
      if (next == nullptr) break;
      const Warp::Path path = *next;
      *next = warp.paths.back();
      warp.paths.pop_back();
      // While the warp is split, each step may bring its paths together.
      const u64 share = warp.paths.empty() ? budget - steps : 1;
      steps += grid_.launch.counts_traffic ? runPath<true>(warp, path, share) : runPath<false>(warp, path, share);
    }
    return steps;
  }

  template <bool kCounts>
  u64 runPath(Warp& warp, Warp::Path path, u64 budget) {
    const Instruction* code = kernel_.code.data();
    const bool has_wgmma = kernel_.has_wgmma;
    for (u64 steps = 0; steps < budget; ++steps) {
      const Instruction& instruction = code[path.pc];
      const Lanes active = path.lanes & warp.test(instruction.guard);
      warp.pc = path.pc;
      if (kCounts) warp.trips.begin(kernel_, instruction);
      const Step step = active != 0 ? instruction.run(instruction.closure, warp, active) : Step{};
      if (step.kind == Step::kStall && step.lanes != 0) {
        addPath(warp, path.pc, step.lanes, true);
        addPath(warp, path.pc + 1, path.lanes & ~step.lanes, false);
        return steps + (step.lanes != path.lanes ? 1 : 0);
      }
      warp.executed += instruction.cost;
      if (has_wgmma && active != 0) warp.wgmma.check(kernel_, instruction, warp.pc);
      if (kCounts) count(warp, instruction, active);
      if (step.lanes == 0) {
        ++path.pc;
      } else if (step.kind == Step::kBranch && step.lanes == path.lanes) {
        path.pc = instruction.target;
      } else {
        if (step.kind == Step::kBranch) addPath(warp, instruction.target, step.lanes, false);
        if (step.kind == Step::kYield) {
          addPath(warp, path.pc + 1, step.lanes, true);
          idle_instructions_ += kPollWeight;
        }
        if (step.kind == Step::kExit) exitLanes(warp, step.lanes);
        addPath(warp, path.pc + 1, path.lanes & ~step.lanes, false);
        return steps + 1;
      }
    }
    addPath(warp, path.pc, path.lanes, false);
    return budget;
  }

  void count(Warp& warp, const Instruction& instruction, Lanes active) {
    if (instruction.cost != 0) {
      ++grid_.counts.opcodes[instruction.mnemonic];
      warp.recent_mnemonics[warp.executed % kLongestSpin] = instruction.mnemonic;
    }
    if (instruction.target >= 0 || !instruction.falls_through) warp.trips.waitFor(0);
    if (active == 0) return;
    warp.trips.end(kernel_, instruction, active == warp.alive);
    grid_.traffic.settle(grid_.counts, block_.index);
  }

  static void addPath(Warp& warp, u32 pc, Lanes lanes, bool stalled) {
    if (lanes == 0) return;
    for (Warp::Path& path : warp.paths) {
      if (path.pc != pc) continue;
      path = {pc, path.lanes | lanes, stalled};
      return;
    }
    warp.paths.push_back({pc, lanes, stalled});
  }

  void exitLanes(Warp& warp, Lanes lanes) {
    warp.alive &= ~lanes;
    ++block_.effects;
    if (warp.alive != 0) return;
    block_.live_warps &= ~only(warp.index);
    for (NamedBarrier& barrier : block_.barriers) barrier.completeIfFull(block_);
  }

  void checkBlockEnd() {
    for (const Mbarrier& mbarrier : block_.mbarriers) {
      for (const Mbarrier::Pending& work : mbarrier.pending) {
        if (work.copying_thread >= 0) continue;
        current_->pc = work.pc;
        fail(Result::kLaunchFailed, "the block exits while a bulk copy into its shared memory is in flight");
      }
    }
    for (Warp& warp : block_.warps) {
      current_ = &warp;
      if (!warp.bulk_stores.chunks.empty()) {
        warp.pc = warp.bulk_stores.last_pc;
        fail(Result::kLaunchFailed, "the block exits while a bulk copy out of its shared memory is in flight");
      }
      const Warp& leader = block_.warps[warp.index & ~3];
      if (warp.warpgroup.digest != leader.warpgroup.digest) {
        warp.pc = std::max(warp.warpgroup.last_pc, leader.warpgroup.last_pc);
        fail(Result::kLaunchFailed,
             "partial collective: warps %d and %d differ in their warpgroup instructions or matrix descriptors",
             leader.index, warp.index);
      }
    }
  }

  // Makes the first path that `suspect` accepts the subject of the next error.
  template <class Test>
  const Warp::Path* blame(const Test& suspect) {
    for (Warp& warp : block_.warps) {
      for (const Warp::Path& path : warp.paths) {
        if (!suspect(path)) continue;
        current_ = &warp;
        warp.pc = path.pc;
        return &path;
      }
    }
    return nullptr;
  }

  [[noreturn]] void reportDeadlock() {
    std::string state;
    for (const Warp& warp : block_.warps) {
      for (const Warp::Path& path : warp.paths) {
        state += format("\n  warp %d, lanes 0x%08x: ", warp.index, path.lanes) + describe(path.pc);
      }
    }
    bool waits_on_mbarrier = false;
    for (const Mbarrier& mbarrier : block_.mbarriers) {
      if (!mbarrier.awaited) continue;
      waits_on_mbarrier = true;
      state += format("\n  the mbarrier at 0x%x, in phase %u, lacks %ld arrivals and %ld bytes", mbarrier.address,
                      mbarrier.phase, mbarrier.missing, mbarrier.bytes_missing);
    }
    const auto at_collective = [&](const Warp::Path& p) { return kernel_.code[p.pc].role >= Instruction::kCollective; };
    if (const Warp::Path* path = waits_on_mbarrier ? nullptr : blame(at_collective)) {
      throw Error{Result::kLaunchTimeout,
                  format("partial collective: only lanes 0x%08x reach it, so this is a deadlock", path->lanes) + state};
    }
    blame([](const Warp::Path&) { return true; });
    throw Error{Result::kLaunchTimeout, "deadlock: every warp is waiting" + state};
  }

  std::string describe(u32 pc) const { return grid_.launch.describe_line(kernel_.code[pc].line); }

  void locate(Error& error) const {
    error.text += format("\n  in %s, block %u, warp %d, seed %lu", kernel_.name.c_str(), block_.index, current_->index,
                         grid_.launch.seed);
    error.text += "\n  at " + describe(current_->pc);
    if (error.earlier_pc >= 0) error.text += "\n  after " + describe(error.earlier_pc);
  }

  Grid& grid_;
  const Kernel& kernel_;
  Block& block_;
  u64 threads_;
  std::vector<Warp*> turns_;
  Warp* current_ = nullptr;
  u64 idle_instructions_ = 0;
  int expiries_ = 0;
};

}  // namespace

Grid::Grid(const Launch& launch)
    : launch(launch),
      kernel(*launch.kernel),
      parameters(launch.parameters),
      memory(launch.memory),
      random(launch.seed) {
  if (!launch.counts_traffic) return;
  counts.block_read_bytes.resize(volume(launch.grid));
  counts.block_copied_bytes = counts.block_warp_instructions = counts.block_read_bytes;
  counts.opcodes.resize(kernel.mnemonics.size());
}

Outcome run(const Launch& launch) {
  // Kept between launches, which spares allocating and clearing megabytes for each.
  thread_local Block block;
  thread_local std::vector<u32> register_files;

  const DefaultFloatEnvironment environment;
  Grid grid(launch);
  Scheduler scheduler(grid, block, register_files);
  std::vector<u32> order(volume(launch.grid));
  std::iota(order.begin(), order.end(), 0);
  grid.random.shuffle(order);
  for (const u32 index : order) scheduler.runBlock(index);
  grid.counts.l2_missed_bytes = grid.traffic.l2().missedBytes(launch.l2_bytes);
  return {std::move(grid.counts), !launch.overlaps_previous || (grid.has_waited && !grid.has_released_early)};
}

}  // namespace ptxsim
