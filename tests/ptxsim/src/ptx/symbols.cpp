#include "ptx/symbols.h"

#include <algorithm>

namespace ptxsim {
namespace {

u64 reserve(u32& end, const Variable& variable) {
  const u64 address = roundUp(end, variable.alignment);
  end = address + variable.bytes;
  return address;
}

}  // namespace

Symbols::Symbols(const Program& program, Kernel& kernel) : program_(program), kernel_(kernel), scopes_(1) {
  kernel_.register_words = kWarpSize;
  kernel_.constants.push_back({Reg{0, 1}, kAllLanes});
}

Reg Symbols::allocate(int bits) {
  Reg reg{kernel_.register_words, static_cast<u8>(bits)};
  if (bits > 1) {
    kernel_.register_words += bits > 32 ? 2 * kWarpSize : kWarpSize;
    return reg;
  }
  if (next_predicate_ % kWarpSize == 0) next_predicate_ = allocate(32).word;
  reg.word = next_predicate_++;
  return reg;
}

Reg Symbols::constant(u64 value, int bits) {
  const auto [entry, is_new] = constants_.try_emplace({value, bits});
  if (is_new) {
    entry->second = allocate(bits);
    kernel_.constants.push_back({entry->second, value});
  }
  return entry->second;
}

Reg Symbols::addressOf(const Symbol& variable, u64 offset, int bits) {
  if (variable.kind == Symbol::kVariable) return constant(variable.value + offset, bits);
  if (variable.kind != Symbol::kDynamicShared) fail(Result::kInvalidPtx, "this name has no address");
  dynamic_offsets_.push_back({allocate(bits), offset});
  return dynamic_offsets_.back().reg;
}

Symbol Symbols::newRegister(int bits) {
  kernel_.registers.push_back(allocate(bits));
  return {Symbol::kRegister, Space::kRegister, kernel_.registers.size() - 1, kernel_.registers.back()};
}

Symbol Symbols::place(const Variable& variable) {
  switch (variable.space) {
    case Space::kRegister:
      if (variable.numbered == 0) return newRegister(variable.type.bits);
      return {Symbol::kNumbered, Space::kRegister, variable.numbered, Reg{0, variable.type.bits}};
    case Space::kShared:
      if (variable.bytes != 0) return {Symbol::kVariable, Space::kShared, reserve(kernel_.dynamic_shared, variable)};
      dynamic_alignment_ = std::max({dynamic_alignment_, variable.alignment, u64{16}});
      return {Symbol::kDynamicShared, Space::kShared};
    case Space::kLocal:
    case Space::kParam:  // A call's arguments are private to the thread.
      return {Symbol::kVariable, Space::kLocal, reserve(kernel_.local_bytes, variable)};
    default:
      fail(Result::kInvalidPtx, "this state space is supported only at module scope");
  }
}

void Symbols::declare(const Variable& variable) { bind(variable.name, place(variable)); }

Symbol Symbols::find(std::string_view name) {
  // Numbered registers, module-level shared memory and special registers get storage on first use.
  const std::string_view stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
  u64 number = 0;
  for (const char digit : name.substr(stem.size())) number = number * 10 + (digit - '0');
  for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
    auto found = scope->find(name);
    if (found != scope->end() && found->second.kind != Symbol::kNumbered) return found->second;
    found = scope->find(stem);
    if (stem != name && found != scope->end() && found->second.kind == Symbol::kNumbered &&
        number < found->second.value) {
      const Symbol symbol = newRegister(found->second.reg.bits);
      return (*scope)[name] = symbol;
    }
  }
  for (const Variable& variable : program_.variables) {
    if (variable.name == name) return scopes_.front()[name] = place(variable);
  }
  if (name == "WARP_SZ") return {Symbol::kSpecial, Space::kRegister, 0, constant(kWarpSize, 32)};
  std::optional<SpecialRegister> special = specialRegisterNamed(name);
  if (!special) fail(Result::kInvalidPtx, "unknown name %s", std::string(name).c_str());
  special->reg = allocate(32);
  kernel_.specials.push_back(*special);
  return scopes_.front()[name] = {Symbol::kSpecial, Space::kRegister, 0, special->reg};
}

void Symbols::finish() {
  kernel_.dynamic_shared = roundUp(kernel_.dynamic_shared, dynamic_alignment_);
  kernel_.local_bytes = roundUp(kernel_.local_bytes, 16);
  for (const Constant& offset : dynamic_offsets_) {
    kernel_.constants.push_back({offset.reg, kernel_.dynamic_shared + offset.value});
  }
}

}  // namespace ptxsim
