#include "ptx/decoder.h"

#include <algorithm>

#include "ptx/symbols.h"

namespace ptxsim {
namespace {

void checkFit(Reg reg, Type type, Decoder::Fit fit) {
  const bool fits = fit == Decoder::kOrWider ? reg.bits >= type.bits : reg.bits == type.bits;
  if (!fits) fail(Result::kInvalidPtx, "a %d-bit register stands for a %d-bit operand", reg.bits, type.bits);
}

u64 literalBits(const Operand& literal, Type type) {
  if (type.kind == Type::kPredicate) return literal.value != 0 ? kAllLanes : 0;
  if (literal.kind == Operand::kDouble && type.bits == 32) {
    return bitCast<u32>(static_cast<float>(bitCast<double>(literal.value)));
  }
  if (literal.kind == Operand::kSingle && type.bits == 64) {
    return bitCast<u64>(static_cast<double>(bitCast<float>(static_cast<u32>(literal.value))));
  }
  if (literal.kind == Operand::kInteger && type.isFloat() && literal.value != 0) {
    Decoder::unsupported("an integer literal for a floating-point operand");
  }
  return literal.value & lowBits(type.bits);
}

}  // namespace

const void* Arena::keepBytes(const void* from, size_t bytes) {
  constexpr size_t kPageWords = 8192;
  const size_t words = bytes / sizeof(u64) + 1;
  if (pages_.empty() || pages_.back().size() + words > pages_.back().capacity()) {
    pages_.emplace_back().reserve(std::max(words, kPageWords));
  }
  std::vector<u64>& page = pages_.back();
  page.resize(page.size() + words);
  return std::memcpy(&page[page.size() - words], from, bytes);
}

Decoder::Decoder(const Statement& statement, Symbols& symbols, Kernel& kernel, int return_label)
    : statement_(statement),
      symbols_(symbols),
      kernel_(kernel),
      return_label_(return_label),
      first_use_(kernel.uses.size()) {
  const std::string_view name = statement.name;
  size_t dot = name.find('.');
  opcode_ = name.substr(0, dot);
  while (dot != std::string_view::npos) {
    const size_t begin = dot + 1;
    dot = name.find('.', begin);
    modifiers_.push_back(name.substr(begin, dot - begin));
  }
  mnemonic_ = mnemonic();
  if (!statement.guard.empty()) guard_ = predicate({Operand::kName, statement.guard_negated, statement.guard, 0, {}});
}

// The opcode, with those leading modifiers that the manual makes part of an instruction's name.
u8 Decoder::mnemonic() {
  const Names copy_words = {"async",    "bulk",         "tensor",     "prefetch",
                            "mbarrier", "commit_group", "wait_group", "wait_all"};
  std::string name(opcode_);
  for (const std::string_view modifier : modifiers_) {
    const bool names_copy = opcode_ == "cp" && std::count(copy_words.begin(), copy_words.end(), modifier) != 0;
    if (!names_copy && name != "wgmma" && name != "mbarrier") break;
    name.append(".").append(modifier);
  }
  std::vector<std::string>& known = kernel_.mnemonics;
  const size_t index = std::find(known.begin(), known.end(), name) - known.begin();
  if (index == known.size()) known.push_back(name);
  return index;
}

void Decoder::unsupported(const char* what) { fail(Result::kInvalidPtx, "unsupported: %s", what); }

bool Decoder::has(std::string_view modifier) const {
  return std::find(modifiers_.begin(), modifiers_.end(), modifier) != modifiers_.end();
}

bool Decoder::take(std::string_view modifier) {
  const auto found = std::find(modifiers_.begin(), modifiers_.end(), modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

void Decoder::need(std::string_view modifier) { needOneOf({modifier}); }

int Decoder::takeOneOf(Names modifiers) {
  int index = 0;
  for (const std::string_view modifier : modifiers) {
    if (take(modifier)) return index;
    ++index;
  }
  return -1;
}

int Decoder::needOneOf(Names modifiers) {
  const int index = takeOneOf(modifiers);
  if (index >= 0) return index;
  std::string wanted = "this instruction without";
  for (const std::string_view modifier : modifiers) wanted.append(" .").append(modifier);
  unsupported(wanted.c_str());
}

std::string_view Decoder::takeStarting(std::string_view prefix) {
  for (const std::string_view modifier : modifiers_) {
    if (modifier.substr(0, prefix.size()) != prefix) continue;
    take(modifier);
    return modifier.substr(prefix.size());
  }
  return {};
}

bool Decoder::hasType() const {
  return std::any_of(modifiers_.begin(), modifiers_.end(), [](auto name) { return typeNamed(name).has_value(); });
}

Type Decoder::peekType() const {
  for (const std::string_view modifier : modifiers_) {
    if (const std::optional<Type> type = typeNamed(modifier)) return *type;
  }
  unsupported("this type");
}

Type Decoder::type() {
  for (const std::string_view modifier : modifiers_) {
    if (const std::optional<Type> type = typeNamed(modifier)) {
      take(modifier);
      return *type;
    }
  }
  unsupported("this type");
}

Space Decoder::space() {
  if (take("global")) return Space::kGlobal;
  // Every cluster is one block, so the cluster's shared memory is the block's.
  if (takeOneOf({"shared", "shared::cta", "shared::cluster"}) >= 0) return Space::kShared;
  if (takeOneOf({"param", "param::entry", "param::func"}) >= 0) return Space::kParam;
  if (take("local")) return Space::kLocal;
  return take("const") ? Space::kConst : Space::kGeneric;
}

const Operand& Decoder::peek() const {
  if (!hasOperand()) fail(Result::kInvalidPtx, "an operand is missing");
  return statement_.operands[next_operand_];
}

const Operand& Decoder::next() {
  const Operand& operand = peek();
  ++next_operand_;
  return operand;
}

bool Decoder::isPredicate(const Operand& operand) {
  return operand.kind == Operand::kName && symbols_.find(operand.name).reg.bits == 1;
}

Reg Decoder::constant(u64 value, Type type) { return symbols_.constant(value, type.bits); }

Reg Decoder::source(const Operand& operand, Type type, Fit fit) {
  if (operand.kind == Operand::kList && operand.items.size() == 1) return source(operand.items[0], type, fit);
  if (operand.kind >= Operand::kList) unsupported("this kind of source operand");
  if (operand.kind != Operand::kName) return constant(literalBits(operand, type), type);
  const Symbol symbol = symbols_.find(operand.name);
  if (symbol.space != Space::kRegister) return symbols_.addressOf(symbol, operand.value, type.bits);
  if (operand.value != 0 || (operand.negated && type.kind != Type::kPredicate)) unsupported("a modified register");
  checkFit(symbol.reg, type, symbol.kind == Symbol::kSpecial ? kOrWider : fit);
  if (symbol.kind == Symbol::kRegister) kernel_.uses.push_back({static_cast<u32>(symbol.value), false});
  return symbol.reg;
}

Reg Decoder::target(const Operand& operand, Type type, Fit fit) {
  if (operand.kind == Operand::kList && operand.items.size() == 1) return target(operand.items[0], type, fit);
  if (operand.kind != Operand::kName) unsupported("this kind of destination");
  if (operand.name == "_") return symbols_.allocate(type.bits);
  const Symbol symbol = symbols_.find(operand.name);
  if (symbol.kind != Symbol::kRegister) fail(Result::kInvalidPtx, "the destination is no register");
  checkFit(symbol.reg, type, fit);
  kernel_.uses.push_back({static_cast<u32>(symbol.value), true});
  return symbol.reg;
}

std::pair<Reg, Reg> Decoder::targetAndPredicate(Type type) {
  const Operand& operand = next();
  if (operand.kind != Operand::kPair) return {target(operand, type), symbols_.allocate(1)};
  return {target(operand.items[0], type), target(operand.items[1], kPred)};
}

Predicate Decoder::predicate(const Operand& operand) {
  return {source(operand, kPred).word, operand.negated ? kAllLanes : 0};
}

Regs Decoder::list(const Operand& operand, Type type, int count, Fit fit, bool writes) {
  const bool is_list = operand.kind == Operand::kList;
  if (count != (is_list ? static_cast<int>(operand.items.size()) : 1)) {
    fail(Result::kInvalidPtx, "expected a vector of %d", count);
  }
  std::vector<Reg> regs;
  for (int i = 0; i < count; ++i) {
    const Operand& item = is_list ? operand.items[i] : operand;
    regs.push_back(writes ? target(item, type, fit) : source(item, type, fit));
  }
  return {kernel_.arena.keep(regs.data(), regs.size()), count};
}

Regs Decoder::sources(const Operand& operand, Type type, int count, Fit fit) {
  return list(operand, type, count, fit, false);
}

Regs Decoder::targets(const Operand& operand, Type type, int count, Fit fit) {
  return list(operand, type, count, fit, true);
}

Address Decoder::address(const Operand& operand, Space space) {
  if (operand.kind != Operand::kName) return {source(operand, kB64), space, 0};
  const Symbol symbol = symbols_.find(operand.name);
  // A variable's own space wins: it may be named in a generic access, and a call's .param is really local.
  if (symbol.space != Space::kRegister) return {symbols_.addressOf(symbol, 0, 64), symbol.space, operand.value};
  return {source({Operand::kName, false, operand.name, 0, {}}, kB32, kOrWider), space, operand.value};
}

Address Decoder::address(Space space) {
  const Operand& brackets = next();
  if (brackets.kind != Operand::kAddress || brackets.items.size() != 1) fail(Result::kInvalidPtx, "expected [address]");
  return address(brackets.items[0], space);
}

s64 Decoder::immediate() {
  if (peek().kind != Operand::kInteger) fail(Result::kInvalidPtx, "expected an integer literal");
  return static_cast<s64>(next().value);
}

int Decoder::label(const Operand& operand) {
  const Symbol symbol = symbols_.find(operand.name);
  if (symbol.kind != Symbol::kLabel) fail(Result::kInvalidPtx, "expected a label");
  return static_cast<int>(symbol.value);
}

const std::vector<Operand>& Decoder::branchTargets() {
  const Symbol symbol = symbols_.find(next().name);
  if (symbol.kind != Symbol::kBranchTargets) fail(Result::kInvalidPtx, "expected a list of branch targets");
  return symbol.targets->operands;
}

Instruction& Decoder::append(const void* closure, decltype(Instruction::run) run) {
  Instruction& instruction = kernel_.code.emplace_back();
  instruction.run = run;
  instruction.closure = closure;
  instruction.guard = guard_;
  instruction.cost = emitted_ ? 0 : 1;
  instruction.mnemonic = mnemonic_;
  instruction.line = statement_.line;
  instruction.first_use = first_use_;
  instruction.end_use = first_use_ = kernel_.uses.size();
  emitted_ = true;
  return instruction;
}

void Decoder::emitNothing() {
  emit([](Warp&, Lanes) {});
}

void Decoder::finish() const {
  if (!modifiers_.empty()) unsupported(("the modifier ." + std::string(modifiers_.front())).c_str());
  if (hasOperand()) unsupported("this many operands");
}

}  // namespace ptxsim
