// A kernel in the form that runs: a flat list of closures over a warp's register file.
#pragma once

#include <memory>
#include <new>
#include <type_traits>

#include "ptx/syntax.h"

namespace ptxsim {

struct Warp;

// A place in a warp's register file. Values of up to 32 bits take a word per lane, 64-bit values two, and a predicate
// is one word of Lanes. Literals and special registers have places too, so instructions see one kind of operand.
struct Reg {
  u32 word = 0;
  u8 bits = 0;
};

struct Predicate {
  u32 word = 0;  // Word 0 holds kAllLanes.
  Lanes flip = 0;
};

// Where lanes go after an instruction. Those not in `lanes` go on to the next one.
struct Step {
  enum Kind : u32 {
    kNext,
    kBranch,
    kStall,  // Try this instruction again later.
    kYield,  // Go on, but let the warp's other lanes run first.
    kExit,
  };
  Kind kind = kNext;
  Lanes lanes = 0;
};

// Owns the closures, which lie side by side in the order in which they run.
class Arena {
 public:
  template <class T>
  const T* keep(const T* items, size_t count = 1) {
    static_assert(std::is_trivially_copyable_v<T> && alignof(T) <= sizeof(u64));
    return static_cast<const T*>(keepBytes(items, count * sizeof(T)));
  }

 private:
  const void* keepBytes(const void* from, size_t bytes);
  std::vector<std::vector<u64>> pages_;
};

// The registers of a {vector} operand.
struct Regs {
  const Reg* first = nullptr;
  int count = 0;
  Reg operator[](int index) const { return first[index]; }
  const Reg* begin() const { return first; }
  const Reg* end() const { return first + count; }
};

struct Instruction {
  Step (*run)(const void* closure, Warp& warp, Lanes lanes) = nullptr;
  const void* closure = nullptr;
  Predicate guard;
  int target = -1;  // Of a branch.
  u32 rank = 0;     // Diverged lanes with the lowest rank run first, which brings them back together.
  u8 cost = 1;      // 0 for the later pieces of one PTX instruction.
  bool falls_through = true;
  enum Role : u8 { kOrdinary, kMove, kCollective, kWgmma } role = kOrdinary;
  u8 mnemonic = 0;  // In Kernel::mnemonics.
  int line = 0;
  u32 first_use = 0, end_use = 0;  // In Kernel::uses.
};

// An instruction's read or write of a declared register.
struct Use {
  u32 id;  // Index in Kernel::registers.
  bool writes;
};

struct Constant {
  Reg reg;
  u64 value;
};

struct SpecialRegister {
  Reg reg;
  u32 (*value)(const Warp& warp, int lane, int axis);
  int axis;
};

struct Parameter {
  u32 offset, bytes;
};

struct Kernel {
  std::string name;
  std::vector<Instruction> code;
  std::vector<std::string> mnemonics;
  Arena arena;

  u32 register_words = 0;
  std::vector<Reg> registers;
  std::vector<Use> uses;
  std::vector<Reg> read_unwritten;  // All that some path reads before writing: only these need poison.
  std::vector<Constant> constants;
  std::vector<SpecialRegister> specials;

  std::vector<Parameter> parameters;
  u32 parameter_bytes = 0;
  u32 local_bytes = 0;
  u32 shared_begin = 0;    // The first address that belongs to the kernel.
  u32 dynamic_shared = 0;  // The address of its dynamic shared memory.
  Dim3 max_threads = {};
  Dim3 required_threads = {};
  bool has_wgmma = false;

  u32 staticSharedBytes() const { return dynamic_shared - shared_begin; }
};

// A module's .global or .const variable.
struct PlacedVariable {
  std::string_view name;
  Space space;
  u64 address;
};

// Decodes `entry`, with every call expanded in place.
Kernel lower(const Program& program, const Function& entry, const std::vector<PlacedVariable>& placed,
             u32 shared_begin);

// Fills in Instruction::rank and Kernel::read_unwritten.
void analyseFlow(Kernel& kernel);

}  // namespace ptxsim
