// The state spaces. Every access passes through here, to be checked for bounds, alignment and races.
#pragma once

#include "checks/races.h"

namespace ptxsim {

// Global addresses are the host's own. The other spaces appear in generic addresses through windows.
u64 toGeneric(Space space, u64 address);
u64 fromGeneric(Space space, u64 address);
Space spaceOfGeneric(u64 address);

struct Range {
  u64 begin = 0, end = 0;
  bool writable = false;
  bool of_module = false;  // A module's variable, not a buffer of the caller's.
  bool partly_writable = false;
};

// The global memory that a launch may touch.
class GlobalMemory {
 public:
  // Ranges may overlap. A byte is writable if any range that holds it is.
  explicit GlobalMemory(const std::vector<Range>& ranges);

  // Null unless all the bytes are accessible. The result is writable only if they all are.
  const Range* find(u64 address, u64 bytes) {
    return address >= last_.begin && address < last_.end && bytes <= last_.end - address ? &last_
                                                                                         : search(address, bytes);
  }

  // Says where a stray address lies, for an error message.
  std::string whereIs(u64 address) const;

 private:
  const Range* search(u64 address, u64 bytes);

  std::vector<Range> ranges_;  // Sorted and disjoint.
  Range last_, spanning_;
};

// A block's shared memory. Cells are poisoned when first touched, so that starting a block costs next to nothing.
class SharedMemory {
 public:
  void reset(u32 begin, u32 end);

  // The bytes must lie in one cell.
  u8* touch(const Warp& warp, u32 address, u32 bytes, const Access& access, const void* stored = nullptr);

 private:
  u32 begin_ = 0, end_ = 0;
  std::vector<u8> bytes_;
  std::vector<History::List> lists_;
  std::vector<u32> touched_cells_;
  History history_;
};

void checkAlignment(u64 address, u64 alignment, const char* what);

// Checks an access of any length to global memory.
u8* touchGlobal(Warp& warp, u64 address, u64 bytes, const Access& access, const void* stored = nullptr);

// Checks a naturally aligned access that `lane` addresses. A plain store gives the bytes that it is about to write.
u8* touch(Warp& warp, int lane, Space space, u64 address, u32 bytes, const Access& access,
          const void* stored = nullptr);

}  // namespace ptxsim
