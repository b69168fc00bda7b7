// Reads the ELF container that ptxas writes. With -lineinfo, it holds the PTX that it was made from.
#pragma once

#include "base.h"

namespace ptxsim {

class Cubin {
 public:
  static bool isCubin(const void* image);

  Cubin() = default;
  explicit Cubin(const void* image);

  int architecture() const { return architecture_; }  // 90 for sm_90a.
  const std::string& ptx() const { return ptx_; }

  // 0 if unknown.
  u32 registersPerThread(std::string_view kernel) const;

  // "file:line" of the source that a line of the kernel's PTX came from, or nothing if unknown.
  std::string sourceLine(std::string_view kernel, int ptx_line) const;

 private:
  // A DWARF line table, and the symbol that each of its sequences belongs to.
  struct LineTable {
    std::string program;
    std::vector<u32> sequence_symbols;
  };

  int architecture_ = 0;
  std::string ptx_, attributes_;
  std::vector<std::string> symbols_;
  LineTable source_lines_, ptx_lines_;
};

}  // namespace ptxsim
