// The state of a running launch, as instructions see it.
#pragma once

#include "checks/round_trips.h"
#include "checks/wgmma_hazards.h"
#include "machine/launch.h"
#include "machine/synchronisation.h"

namespace ptxsim {

// How a lane's value of type T lies in the register file.
template <class T>
using Slot = std::conditional_t<std::is_floating_point_v<T>, T, std::conditional_t<sizeof(T) == 8, u64, u32>>;

// A loop this short around a failed wait is only spinning, and its instructions are not counted.
constexpr u64 kLongestSpin = 16;

struct Grid {
  explicit Grid(const Launch& launch);

  const Launch& launch;
  const Kernel& kernel;
  std::vector<u8> parameters;
  GlobalMemory memory;
  GlobalHistory history;
  Publications publications;
  std::unordered_map<u64, Flag> flags;  // By generic address.
  Traffic traffic;
  Counts counts;
  Random random;
  bool has_waited = false, has_released_early = false;  // By griddepcontrol.
};

struct Warp {
  // Lanes that are at the same instruction.
  struct Path {
    u32 pc;
    Lanes lanes;
    bool stalled;
  };

  Block* block = nullptr;
  int index = 0;
  u32* registers = nullptr;
  std::vector<u8> local;
  Lanes alive = 0;
  Lanes carry = 0;
  std::vector<Path> paths;
  u32 pc = 0;  // Of the instruction being executed.
  u64 executed = 0;
  std::array<u8, kLongestSpin> recent_mnemonics = {};  // By `executed`, so that a spin can be taken back.
  RoundTrips trips;

  WarpOrder order;
  CopyQueue copies;
  BulkStoreQueue bulk_stores;
  WgmmaHazards wgmma;
  u32 register_limit = 0;  // As setmaxnreg leaves it.

  struct {
    bool waiting;
    u32 votes, voters;
  } barrier = {};

  // Lanes at a bar.warp.sync.
  struct {
    Lanes waiting, released;
    PerLane<Lanes> masks;
  } meeting = {};

  struct {
    Lanes lanes;   // Those whose last mbarrier wait came back false.
    u64 executed;  // The instruction count before it.
  } spin = {};

  // A digest of the warpgroup-wide instructions executed, which the four warps must agree on.
  struct {
    u64 digest;
    u32 last_pc;
  } warpgroup = {};

  template <class T>
  Slot<T>* row(Reg reg) const {
    return reinterpret_cast<Slot<T>*>(registers + reg.word);
  }
  Lanes test(Predicate predicate) const { return registers[predicate.word] ^ predicate.flip; }
  u64 get(Reg reg, int lane) const { return reg.bits > 32 ? row<u64>(reg)[lane] : row<u32>(reg)[lane]; }

  void set(Reg reg, int lane, u64 value) const {
    if (reg.bits > 32) {
      row<u64>(reg)[lane] = value;
    } else {
      row<u32>(reg)[lane] = static_cast<u32>(value);
    }
  }

  void setPredicate(Reg reg, Lanes value, Lanes lanes) const {
    registers[reg.word] = (registers[reg.word] & ~lanes) | (value & lanes);
  }

  // `values` holds a Slot for every lane.
  void write(Reg reg, const void* values, Lanes lanes) const;
  void fill(Reg reg, u64 value, Lanes lanes) const;

  // An ordinary access by these lanes, now.
  Access access(u8 kind, Lanes lanes) const { return {kind, lanes, order.threadAgent(), lanes, order.now()}; }
};

struct Block {
  Grid* grid = nullptr;
  u32 index = 0;
  std::vector<Warp> warps;
  u32 live_warps = 0;  // A bit for each.
  SharedMemory shared;
  std::array<NamedBarrier, 16> barriers;
  std::vector<Mbarrier> mbarriers;
  std::optional<Progress> first_copy;        // The least of any warp at a copy into shared memory.
  std::optional<u32> first_dependency_wait;  // Its least depth.
  u32 spare_registers = 0;                   // What setmaxnreg has given back, per lane.

  u64 effects = 0;            // Counts changes that could end another thread's wait.
  bool waits_expire = false;  // Nothing else can move, so mbarrier waits time out.
};

}  // namespace ptxsim
