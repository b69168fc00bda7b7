#pragma once

#include <stdexcept>
#include <string>

inline void expect(bool condition, const std::string& what) {
  if (!condition) throw std::logic_error("expected " + what);
}
