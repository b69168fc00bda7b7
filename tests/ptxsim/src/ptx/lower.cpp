// Walks a kernel's statements: scopes, labels and calls are settled here, instructions by their families.
#include <algorithm>

#include "ptx/decoder.h"
#include "ptx/symbols.h"

namespace ptxsim {
namespace {

class Lowering {
 public:
  Lowering(const Program& program, Kernel& kernel) : program_(program), kernel_(kernel), symbols_(program, kernel) {}

  void run(const Function& entry, const std::vector<PlacedVariable>& placed) {
    for (const PlacedVariable& variable : placed) {
      symbols_.bind(variable.name, {Symbol::kVariable, variable.space, variable.address});
    }
    for (const Variable& parameter : entry.parameters) {
      const u32 offset = roundUp(kernel_.parameter_bytes, parameter.alignment);
      kernel_.parameters.push_back({offset, static_cast<u32>(parameter.bytes)});
      kernel_.parameter_bytes = offset + parameter.bytes;
      symbols_.bind(parameter.name, {Symbol::kVariable, Space::kParam, offset});
    }
    try {
      body(entry, -1);
    } catch (Error& error) {
      error.text =
          format("PTX line %d (%s): %s", current_->line, std::string(current_->name).c_str(), error.text.c_str());
      throw;
    }
    Statement end = entry.body.back();
    end.name = "exit";
    instruction(end, -1);
    symbols_.finish();
    for (Instruction& instruction : kernel_.code) {
      if (instruction.target >= 0) instruction.target = label_pcs_[instruction.target];
      kernel_.has_wgmma |= instruction.role == Instruction::kWgmma;
    }
  }

 private:
  int newLabel() {
    label_pcs_.push_back(-1);
    return static_cast<int>(label_pcs_.size()) - 1;
  }

  void placeLabel(u64 label) { label_pcs_[label] = static_cast<int>(kernel_.code.size()); }

  // A label may be used before it appears, anywhere in its scope.
  void declareLabels(const Statement* open) {
    int depth = 1;
    for (const Statement* statement = open + 1; depth > 0; ++statement) {
      depth += (statement->kind == Statement::kOpenScope) - (statement->kind == Statement::kCloseScope);
      if (depth == 1 && statement->kind == Statement::kLabel) {
        symbols_.bind(statement->name, {Symbol::kLabel, Space::kGeneric, static_cast<u64>(newLabel())});
      } else if (depth == 1 && statement->kind == Statement::kBranchTargets) {
        symbols_.bind(statement->name, {Symbol::kBranchTargets, Space::kGeneric, 0, {}, statement});
      }
    }
  }

  void body(const Function& function, int return_label) {
    if (std::count(callers_.begin(), callers_.end(), &function) != 0) Decoder::unsupported("recursion");
    callers_.push_back(&function);
    for (const Statement& statement : function.body) {
      current_ = &statement;
      switch (statement.kind) {
        case Statement::kOpenScope:
          symbols_.open();
          declareLabels(&statement);
          break;
        case Statement::kCloseScope:
          symbols_.close();
          break;
        case Statement::kDeclaration:
          symbols_.declare(function.variables[statement.variable]);
          break;
        case Statement::kLabel:
          placeLabel(symbols_.find(statement.name).value);
          break;
        case Statement::kBranchTargets:
          break;
        case Statement::kInstruction:
          instruction(statement, return_label);
          break;
      }
    }
    callers_.pop_back();
  }

  void instruction(const Statement& statement, int return_label) {
    Decoder decoder(statement, symbols_, kernel_, return_label);
    if (decoder.opcode() == "call") {
      if (!statement.guard.empty()) Decoder::unsupported("a predicated call");
      call(decoder);
    } else {
      decode(decoder);
    }
    decoder.finish();
  }

  // Expands the callee in place, with its formal parameters as other names for the caller's arguments.
  void call(Decoder& decoder) {
    decoder.take("uni");
    const Operand none;
    const Operand& results = decoder.peek().kind == Operand::kList ? decoder.next() : none;
    const std::string_view name = decoder.next().name;
    const Operand& arguments = decoder.hasOperand() ? decoder.next() : none;
    const auto callee = std::find_if(program_.functions.begin(), program_.functions.end(),
                                     [&](const Function& f) { return f.name == name && !f.body.empty(); });
    if (callee == program_.functions.end()) Decoder::unsupported(("a call to " + std::string(name)).c_str());

    decoder.emitNothing();
    symbols_.open();
    alias(callee->results, results.items);
    alias(callee->parameters, arguments.items);
    const int end = newLabel();
    body(*callee, end);
    placeLabel(end);
    symbols_.close();
  }

  void alias(const std::vector<Variable>& formals, const std::vector<Operand>& actuals) {
    if (formals.size() != actuals.size()) fail(Result::kInvalidPtx, "the call does not match the function");
    for (size_t i = 0; i < formals.size(); ++i) {
      const Symbol actual = symbols_.find(actuals[i].name);
      if (actual.space != Space::kLocal) Decoder::unsupported("an argument outside .param space");
      symbols_.bind(formals[i].name, actual);
    }
  }

  const Program& program_;
  Kernel& kernel_;
  Symbols symbols_;
  std::vector<int> label_pcs_;
  std::vector<const Function*> callers_;
  const Statement* current_ = nullptr;
};

}  // namespace

Kernel lower(const Program& program, const Function& entry, const std::vector<PlacedVariable>& placed,
             u32 shared_begin) {
  Kernel kernel;
  kernel.name = entry.name;
  kernel.max_threads = entry.max_threads;
  kernel.required_threads = entry.required_threads;
  kernel.shared_begin = kernel.dynamic_shared = shared_begin;
  Lowering(program, kernel).run(entry, placed);
  analyseFlow(kernel);
  return kernel;
}

}  // namespace ptxsim
