// Hands one instruction's modifiers and operands to the function that knows its meaning. That function must take
// every one of them, so nothing that the simulator does not understand is passed over.
#pragma once

#include <initializer_list>

#include "ptx/kernel.h"

namespace ptxsim {

class Symbols;

// [base + offset] in a state space.
struct Address {
  Reg base;
  Space space = Space::kGeneric;
  u64 offset = 0;
};

class Decoder {
 public:
  using Names = std::initializer_list<std::string_view>;

  Decoder(const Statement& statement, Symbols& symbols, Kernel& kernel, int return_label);

  std::string_view opcode() const { return opcode_; }

  // Modifiers, without their dots.
  bool has(std::string_view modifier) const;
  bool take(std::string_view modifier);
  void need(std::string_view modifier);
  int takeOneOf(Names modifiers);  // The index of the one taken, or -1.
  int needOneOf(Names modifiers);
  std::string_view takeStarting(std::string_view prefix);  // What follows the prefix.
  Type type();
  Type peekType() const;
  bool hasType() const;
  Space space();

  // Operands, from left to right.
  bool hasOperand() const { return next_operand_ < statement_.operands.size(); }
  size_t operandsLeft() const { return statement_.operands.size() - next_operand_; }
  const Operand& peek() const;
  const Operand& next();
  bool isPredicate(const Operand& operand);

  // ld, st and cvt accept a register that is wider than their type.
  enum Fit { kExact, kOrWider };
  Reg source(const Operand& operand, Type type, Fit fit = kExact);
  Reg target(const Operand& operand, Type type, Fit fit = kExact);
  Predicate predicate(const Operand& operand);
  Address address(const Operand& operand, Space space);  // Of what is inside the brackets.
  Regs sources(const Operand& operand, Type type, int count, Fit fit = kExact);
  Regs targets(const Operand& operand, Type type, int count, Fit fit = kExact);

  Reg source(Type type, Fit fit = kExact) { return source(next(), type, fit); }
  Reg target(Type type, Fit fit = kExact) { return target(next(), type, fit); }
  Regs sources(Type type, int count, Fit fit = kExact) { return sources(next(), type, count, fit); }
  Regs targets(Type type, int count, Fit fit = kExact) { return targets(next(), type, count, fit); }
  Predicate predicate() { return predicate(next()); }
  Address address(Space space);
  std::pair<Reg, Reg> targetAndPredicate(Type type);  // d or d|p
  s64 immediate();
  Reg constant(u64 value, Type type);

  int label(const Operand& operand);
  const std::vector<Operand>& branchTargets();
  int returnLabel() const { return return_label_; }  // -1 outside a called function.

  // `action` is called as action(warp, lanes) and may return a Step.
  template <class Action>
  Instruction& emit(const Action& action) {
    return append(kernel_.arena.keep(&action), [](const void* closure, Warp& warp, Lanes lanes) {
      const Action& kept = *static_cast<const Action*>(closure);
      if constexpr (std::is_void_v<decltype(kept(warp, lanes))>) {
        kept(warp, lanes);
        return Step{};
      } else {
        return kept(warp, lanes);
      }
    });
  }
  void emitNothing();

  // Fails unless every modifier and operand was taken.
  void finish() const;
  [[noreturn]] static void unsupported(const char* what);

 private:
  Instruction& append(const void* closure, decltype(Instruction::run) run);
  u8 mnemonic();
  Regs list(const Operand& operand, Type type, int count, Fit fit, bool writes);

  const Statement& statement_;
  Symbols& symbols_;
  Kernel& kernel_;
  int return_label_;
  std::string_view opcode_;
  std::vector<std::string_view> modifiers_;
  size_t next_operand_ = 0;
  size_t first_use_;
  Predicate guard_;
  u8 mnemonic_;
  bool emitted_ = false;
};

// Emits the instruction, by way of its family in instructions/.
void decode(Decoder& decoder);

}  // namespace ptxsim
