// What names mean while a kernel is decoded, and the storage that they are given.
#pragma once

#include <map>
#include <unordered_map>

#include "ptx/kernel.h"

namespace ptxsim {

struct Symbol {
  enum Kind : u8 { kRegister, kNumbered, kSpecial, kVariable, kDynamicShared, kLabel, kBranchTargets };
  Kind kind = kRegister;
  Space space = Space::kRegister;
  u64 value = 0;  // A register's or label's id, an address, or how many registers are numbered.
  Reg reg = {};
  const Statement* targets = nullptr;
};

class Symbols {
 public:
  Symbols(const Program& program, Kernel& kernel);

  void open() { scopes_.emplace_back(); }
  void close() { scopes_.pop_back(); }
  void bind(std::string_view name, const Symbol& symbol) { scopes_.back()[name] = symbol; }
  void declare(const Variable& variable);
  Symbol find(std::string_view name);

  Reg allocate(int bits);
  Reg constant(u64 value, int bits);
  Reg addressOf(const Symbol& variable, u64 offset, int bits);

  // Places dynamic shared memory, once all static shared memory is known.
  void finish();

 private:
  using Scope = std::unordered_map<std::string_view, Symbol>;

  Symbol newRegister(int bits);
  Symbol place(const Variable& variable);

  const Program& program_;
  Kernel& kernel_;
  std::vector<Scope> scopes_;
  std::map<std::pair<u64, int>, Reg> constants_;
  std::vector<Constant> dynamic_offsets_;
  u64 dynamic_alignment_ = 1;
  u32 next_predicate_ = 1;
};

// Nothing if `name` is no special register.
std::optional<SpecialRegister> specialRegisterNamed(std::string_view name);

}  // namespace ptxsim
