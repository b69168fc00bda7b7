// Decodes a DWARF line-number program (version 2 or 3, as ptxas writes).
#pragma once

#include "base.h"

namespace ptxsim {

struct LineRow {
  size_t sequence;
  u64 address;
  std::string_view file;
  s64 line;
};

std::vector<LineRow> decodeLineTable(std::string_view program);

}  // namespace ptxsim
