// PTX as it is written. Every string_view points into the text that was parsed.
#pragma once

#include <optional>

#include "base.h"

namespace ptxsim {

// A binary floating-point format.
struct Format {
  u8 exponent_bits = 0;
  u8 fraction_bits = 0;
  bool has_infinity = true;
  bool has_nan = true;
};

struct Type {
  enum Kind : u8 { kBits, kUnsigned, kSigned, kFloat, kPredicate };
  Kind kind = kBits;
  u8 bits = 0;   // Of the whole value.
  u8 parts = 1;  // 2 for .f16x2 and its like.
  Format format = {};

  constexpr bool isFloat() const { return kind == kFloat; }
  constexpr bool isSigned() const { return kind == kSigned; }
  constexpr int partBits() const { return bits / parts; }
  constexpr bool isBf16() const { return format.fraction_bits == 7; }
};

constexpr Type kPred{Type::kPredicate, 1};
constexpr Type kB32{Type::kBits, 32};
constexpr Type kB64{Type::kBits, 64};
constexpr Type kF32{Type::kFloat, 32, 1, {8, 23}};
constexpr Type kF64{Type::kFloat, 64, 1, {11, 52}};

// `name` has no leading dot.
std::optional<Type> typeNamed(std::string_view name);

struct Operand {
  enum Kind : u8 {
    kName,     // %r1, !%p1, table+8
    kInteger,  // 16
    kSingle,   // 0f3F800000
    kDouble,   // 0d3FF0000000000000, 1.0
    kList,     // {a, b}, and (a, b) in a call
    kAddress,  // [a+8], [map, {x, y}]
    kPair,     // d|p
  };
  Kind kind = kName;
  bool negated = false;
  std::string_view name;
  u64 value = 0;  // A literal's bits, or the offset from a name.
  std::vector<Operand> items;
};

struct Variable {
  std::string_view name;
  Space space = Space::kRegister;
  Type type;
  u64 alignment = 1;
  u64 bytes = 0;     // 0 for an array of unstated length.
  u64 numbered = 0;  // N in %r<N>.
  std::vector<Operand> initial;
};

struct Statement {
  enum Kind : u8 { kInstruction, kLabel, kBranchTargets, kDeclaration, kOpenScope, kCloseScope };
  Kind kind = kInstruction;
  bool guard_negated = false;
  int line = 0;
  size_t variable = 0;    // A declaration's index in Function::variables.
  std::string_view name;  // The opcode with its modifiers, or the label.
  std::string_view guard;
  std::vector<Operand> operands;
};

using Dim3 = std::array<u32, 3>;
constexpr u64 volume(const Dim3& size) { return u64{size[0]} * size[1] * size[2]; }

struct Function {
  std::string_view name;
  bool is_entry = false;
  Dim3 max_threads = {};
  Dim3 required_threads = {};
  std::vector<Variable> results, parameters, variables;
  std::vector<Statement> body;
};

struct Program {
  int version = 0;  // 90 for PTX 9.0.
  std::string_view target;
  std::vector<Variable> variables;
  std::vector<Function> functions;
};

Program parse(std::string_view text);

}  // namespace ptxsim
