#include <cstdlib>

#include "ptx/lexer.h"
#include "ptx/syntax.h"

namespace ptxsim {
namespace {

std::optional<Space> spaceNamed(std::string_view directive) {
  if (directive == ".reg") return Space::kRegister;
  if (directive == ".global") return Space::kGlobal;
  if (directive == ".shared") return Space::kShared;
  if (directive == ".local") return Space::kLocal;
  if (directive == ".param") return Space::kParam;
  if (directive == ".const") return Space::kConst;
  return std::nullopt;
}

// 0 for a token that is no binary operator.
int precedence(std::string_view token) {
  if (token == "*" || token == "/") return 6;
  if (token == "+" || token == "-") return 5;
  if (token == "<<" || token == ">>") return 4;
  if (token == "&") return 3;
  if (token == "^") return 2;
  return token == "|" ? 1 : 0;
}

class Parser : Lexer {
 public:
  using Lexer::Lexer;

  Program program() {
    Program program;
    while (!peek().empty()) {
      if (take(".visible") || take(".extern") || take(".weak") || skipAnnotation()) continue;
      if (take(".version")) {
        const std::string_view version = next();
        program.version = (version.front() - '0') * 10 + (version.back() - '0');
      } else if (take(".target")) {
        program.target = next();
        while (take(",")) next();
      } else if (take(".address_size")) {
        expect("64");
      } else if (peek() == ".entry" || peek() == ".func") {
        program.functions.push_back(function());
      } else {
        declarations(program.variables);
      }
    }
    return program;
  }

 private:
  // Directives that do not change what a program does.
  bool skipAnnotation() {
    if (peek() == ".loc" || peek() == ".file") {
      skipLine();
    } else if (take(".pragma")) {
      while (next() != ";") continue;
    } else if (take(".section")) {
      while (next() != "}") continue;
    } else {
      return false;
    }
    return true;
  }

  Operand number() {
    if (peek().empty() || !isDigit(peek()[0])) reject("expected a number");
    const std::string text(peek());
    const char marker = static_cast<char>(text[0] == '0' && text.size() > 2 ? text[1] | 0x20 : 0);
    Operand literal;
    literal.kind = Operand::kInteger;
    char* end = nullptr;
    if (marker == 'f' || marker == 'd') {
      literal.kind = marker == 'f' ? Operand::kSingle : Operand::kDouble;
      literal.value = std::strtoull(text.c_str() + 2, &end, 16);
    } else if (marker == 'b') {
      literal.value = std::strtoull(text.c_str() + 2, &end, 2);
    } else if (text.find('.') != std::string::npos) {
      literal.kind = Operand::kDouble;
      literal.value = bitCast<u64>(std::strtod(text.c_str(), &end));
    } else {
      literal.value = std::strtoull(text.c_str(), &end, 0);
    }
    if (*end != '\0' && *end != 'U') reject("malformed number");
    next();
    return literal;
  }

  Operand unary() {
    if (take("+")) return unary();
    if (take("(")) {
      Operand inner = constant();
      expect(")");
      return inner;
    }
    if (peek() != "-" && peek() != "~") return number();
    const bool negate = next() == "-";
    Operand literal = unary();
    if (literal.kind == Operand::kInteger) {
      literal.value = ~literal.value + (negate ? 1 : 0);
    } else {
      literal.value ^= u64{1} << (literal.kind == Operand::kSingle ? 31 : 63);
    }
    return literal;
  }

  Operand constant(int above = 0) {
    Operand left = unary();
    while (precedence(peek()) > above) {
      const std::string_view sign = next();
      const Operand right = constant(precedence(sign));
      if (left.kind != Operand::kInteger || right.kind != Operand::kInteger) reject("arithmetic on float literals");
      left.value = apply(sign[0], left.value, right.value);
    }
    return left;
  }

  u64 apply(char sign, u64 a, u64 b) const {
    switch (sign) {
      case '+':
        return a + b;
      case '-':
        return a - b;
      case '*':
        return a * b;
      case '&':
        return a & b;
      case '^':
        return a ^ b;
      case '|':
        return a | b;
      case '<':
        return a << (b & 63);
      case '>':
        return static_cast<s64>(a) >> (b & 63);
      default:
        if (b == 0) reject("division by zero");
        return static_cast<s64>(a) / static_cast<s64>(b);
    }
  }

  std::vector<Operand> operandsUntil(std::string_view close, bool in_call = false) {
    std::vector<Operand> items;
    if (take(close)) return items;
    items.reserve(4);
    do {
      items.push_back(operand(in_call));
    } while (take(","));
    expect(close);
    return items;
  }

  Operand operand(bool in_call) {
    Operand result;
    if (peek() == "{" || peek() == "[" || (in_call && peek() == "(")) {
      const char open = next()[0];
      result.kind = open == '[' ? Operand::kAddress : Operand::kList;
      result.items = operandsUntil(open == '[' ? "]" : open == '{' ? "}" : ")");
      return result;
    }
    result.negated = take("!");
    const char first = peek().empty() ? '\0' : peek()[0];
    if (isDigit(first) || !(isWordPart(first) || first == '%')) return constant();
    result.name = next();
    if (peek() == "+" || peek() == "-") result.value = constant().value;
    if (!take("|")) return result;
    Operand pair;
    pair.kind = Operand::kPair;
    pair.items = {result, operand(false)};
    return pair;
  }

  // Everything before a variable's name.
  Variable variableHead() {
    Variable variable;
    const std::optional<Space> space = spaceNamed(peek());
    if (!space) reject("unknown directive");
    next();
    variable.space = *space;
    u64 alignment = 0;
    bool of_pointee = false;
    while (!peek().empty() && peek()[0] == '.') {
      if (const std::optional<Type> type = typeNamed(peek().substr(1))) {
        variable.type = *type;
        next();
      } else if (take(".align")) {
        const u64 stated = number().value;
        if (!of_pointee) alignment = stated;
      } else if (take(".ptr")) {
        of_pointee = true;
        if (spaceNamed(peek())) next();
      } else {
        reject("unknown attribute");
      }
    }
    if (variable.type.bits == 0) reject("expected a type");
    variable.bytes = (variable.type.bits + 7) / 8;
    variable.alignment = alignment != 0 ? alignment : variable.bytes;
    return variable;
  }

  Variable named(Variable variable) {
    variable.name = next();
    if (take("<")) {
      variable.numbered = number().value;
      expect(">");
    }
    while (take("[")) {
      variable.bytes *= peek() == "]" ? 0 : constant().value;
      expect("]");
    }
    if (take("=")) variable.initial = take("{") ? operandsUntil("}") : std::vector{operand(false)};
    if (variable.bytes == 0) variable.bytes = variable.initial.size() * variable.type.bits / 8;
    return variable;
  }

  void declarations(std::vector<Variable>& variables) {
    const Variable head = variableHead();
    do {
      variables.push_back(named(head));
    } while (take(","));
    expect(";");
  }

  std::vector<Variable> parameters() {
    std::vector<Variable> variables;
    if (!take("(") || take(")")) return variables;
    do {
      variables.push_back(named(variableHead()));
    } while (take(","));
    expect(")");
    return variables;
  }

  Dim3 extent() {
    Dim3 size = {1, 1, 1};
    size_t axis = 0;
    do {
      size[axis++] = number().value;
    } while (axis < size.size() && take(","));
    return size;
  }

  Function function() {
    Function function;
    function.is_entry = next() == ".entry";
    function.results = parameters();
    function.name = next();
    function.parameters = parameters();
    while (peek() != "{") {
      if (take(";")) return function;
      if (take(".maxntid")) {
        function.max_threads = extent();
      } else if (take(".reqntid")) {
        function.required_threads = extent();
      } else if (take(".minnctapersm") || take(".maxnreg")) {
        number();
      } else if (!take(".noreturn") && !skipAnnotation()) {
        reject("unknown directive");
      }
    }
    int depth = 0;
    do {
      if (skipAnnotation()) continue;
      depth += (peek() == "{") - (peek() == "}");
      statement(function);
    } while (depth > 0);
    return function;
  }

  void statement(Function& function) {
    Statement statement;
    statement.line = line();
    if (take(";")) return;
    if (peek() == "{" || peek() == "}") {
      statement.kind = next() == "{" ? Statement::kOpenScope : Statement::kCloseScope;
    } else if (!peek().empty() && peek()[0] == '.') {
      statement.kind = Statement::kDeclaration;
      statement.variable = function.variables.size();
      declarations(function.variables);
      for (; statement.variable + 1 < function.variables.size(); ++statement.variable) {
        function.body.push_back(statement);
      }
    } else {
      if (take("@")) {
        statement.guard_negated = take("!");
        statement.guard = next();
      }
      statement.name = next();
      if (take(":")) statement.kind = take(".branchtargets") ? Statement::kBranchTargets : Statement::kLabel;
      if (statement.kind != Statement::kLabel) {
        statement.operands = operandsUntil(";", statement.name.substr(0, 4) == "call");
      }
    }
    function.body.push_back(std::move(statement));
  }
};

}  // namespace

std::optional<Type> typeNamed(std::string_view name) {
  struct Named {
    std::string_view name;
    Type type;
  };
  static constexpr Named kTypes[] = {
      {"b32", kB32},
      {"f32", kF32},
      {"s32", {Type::kSigned, 32}},
      {"u32", {Type::kUnsigned, 32}},
      {"b64", kB64},
      {"f64", kF64},
      {"s64", {Type::kSigned, 64}},
      {"u64", {Type::kUnsigned, 64}},
      {"pred", kPred},
      {"b16", {Type::kBits, 16}},
      {"s16", {Type::kSigned, 16}},
      {"u16", {Type::kUnsigned, 16}},
      {"b8", {Type::kBits, 8}},
      {"s8", {Type::kSigned, 8}},
      {"u8", {Type::kUnsigned, 8}},
      {"f16", {Type::kFloat, 16, 1, {5, 10}}},
      {"f16x2", {Type::kFloat, 32, 2, {5, 10}}},
      {"bf16", {Type::kFloat, 16, 1, {8, 7}}},
      {"bf16x2", {Type::kFloat, 32, 2, {8, 7}}},
      {"f32x2", {Type::kFloat, 64, 2, {8, 23}}},
      {"e4m3x2", {Type::kFloat, 16, 2, {4, 3, false}}},
      {"e5m2x2", {Type::kFloat, 16, 2, {5, 2}}},
      {"e2m1x2", {Type::kFloat, 8, 2, {2, 1, false, false}}},
  };
  for (const Named& named : kTypes) {
    if (named.name == name) return named.type;
  }
  return std::nullopt;
}

Program parse(std::string_view text) { return Parser(text).program(); }

}  // namespace ptxsim
