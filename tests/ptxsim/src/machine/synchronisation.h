// The state behind barriers, mbarriers and asynchronous copies.
#pragma once

#include "checks/ordering.h"

namespace ptxsim {

struct Block;

// One of a block's sixteen barriers.
struct NamedBarrier {
  u32 threads = 0;               // 0 stands for every warp that has not exited.
  u32 arrived = 0, waiting = 0;  // A bit for each warp.
  u32 votes = 0, voters = 0;     // For bar.red.
  bool reduces = false;
  u32 depth = 0;  // In round trips, of the deepest arrival.
  Clock clock;

  // Lets the waiting warps go if all have arrived.
  void completeIfFull(Block& block);
};

// Up to 16 bytes of an asynchronous copy. What the source does not supply is filled.
struct Chunk {
  u8* to;
  const u8* from;
  u8 bytes, supplied;
  bool fill_with_nan = false;

  void land() const;
};

// A warp's cp.async copies. None lands before a wait forces it to.
struct CopyQueue {
  struct Copy {
    Chunk chunk;
    u32 time;
    int lane;
  };
  u32 now = 0;  // Counts cp.async instructions.
  std::vector<Copy> copies;
  std::vector<u32> depths;           // For each time, in round trips, of the deepest copy until then.
  PerLane<std::vector<u32>> groups;  // The time of each commit not yet waited for.

  void reset();
  void landUntil(const PerLane<u32>& times);
};

// A warp's bulk stores. Their sources stay in use until a wait, when they land.
struct BulkStoreQueue {
  u32 open_group = 1;
  u32 last_pc = 0;
  std::vector<std::pair<u32, Chunk>> chunks;
};

struct Mbarrier {
  // A bulk load, or the arrival that cp.async.mbarrier.arrive has deferred.
  struct Pending {
    u32 pc = 0;
    std::vector<Chunk> chunks;
    u32 time = 0;
    u32 depth = 0;
    int copying_thread = -1;
  };

  u32 address = 0;
  u32 agent = 0;
  bool valid = false;
  s64 expected = 0, missing = 0, bytes_missing = 0;
  u32 phase = 0;
  bool last_phase_seen = true;
  bool awaited = false;
  Clock arrivals, completed;
  u32 arrival_depth = 0, completed_depth = 0;  // In round trips.
  u32 loads = 0;                               // The time of `agent`.
  std::vector<Pending> pending;

  void initialise(s64 count);
  void arrive(Block& block, s64 count);
  void expectBytes(Block& block, s64 bytes);

  // Finishes pending work, oldest first, and only as much as completes the phase.
  void finishPending(Block& block);

 private:
  void completeIfDue(Block& block);
};

}  // namespace ptxsim
