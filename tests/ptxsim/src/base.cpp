#include "base.h"

#include <cstdarg>
#include <cstdio>

namespace ptxsim {
namespace {

std::string formatList(const char* pattern, va_list arguments) {
  char text[2048];
  std::vsnprintf(text, sizeof text, pattern, arguments);
  return text;
}

}  // namespace

void poison(void* memory, size_t bytes) {
  auto* halves = static_cast<u16*>(memory);
  for (size_t i = 0; i < bytes / 2; ++i) halves[i] = static_cast<u16>(kPoison);
  if (bytes % 2 != 0) static_cast<u8*>(memory)[bytes - 1] = static_cast<u8>(kPoison);
}

std::string format(const char* pattern, ...) {
  va_list arguments;
  va_start(arguments, pattern);
  std::string text = formatList(pattern, arguments);
  va_end(arguments);
  return text;
}

void fail(Result result, const char* pattern, ...) {
  va_list arguments;
  va_start(arguments, pattern);
  std::string text = formatList(pattern, arguments);
  va_end(arguments);
  throw Error{result, std::move(text)};
}

}  // namespace ptxsim
