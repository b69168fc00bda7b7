// Cuts PTX into words (names, numbers, opcodes with their modifiers), directives, strings and punctuation.
#pragma once

#include <algorithm>

#include "base.h"

namespace ptxsim {

class Lexer {
 public:
  explicit Lexer(std::string_view text) : text_(text) { advance(); }

  // Empty at the end of the text.
  std::string_view peek() const { return token_; }
  int line() const { return line_; }

  std::string_view next() {
    const std::string_view token = token_;
    if (token.empty()) reject("unexpected end");
    advance();
    return token;
  }

  bool take(std::string_view token) {
    if (token_ != token) return false;
    advance();
    return true;
  }

  void expect(std::string_view token) {
    if (!take(token)) reject(("expected '" + std::string(token) + "'").c_str());
  }

  void skipLine() {
    for (const int line = line_; line_ == line && !token_.empty();) advance();
  }

  [[noreturn]] void reject(const char* why) const {
    fail(Result::kInvalidPtx, "PTX line %d: %s at '%s'", line_, why, std::string(token_).c_str());
  }

  static bool isDigit(char c) { return c >= '0' && c <= '9'; }
  static bool isWordPart(char c) {
    return isDigit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || c == '$';
  }

 private:
  char at(size_t index) const { return index < text_.size() ? text_[index] : '\0'; }
  bool pairAt(size_t index, const char* pair) const { return at(index) == pair[0] && at(index + 1) == pair[1]; }
  size_t find(std::string_view end, size_t from) const { return std::min(text_.find(end, from), text_.size()); }

  void skipSpace() {
    while (position_ < text_.size()) {
      size_t end = position_ + 1;
      if (pairAt(position_, "//")) {
        end = find("\n", position_);
      } else if (pairAt(position_, "/*")) {
        end = find("*/", position_) + 2;
      } else if (at(position_) > ' ') {
        return;
      }
      for (; position_ < end; ++position_) line_ += at(position_) == '\n';
    }
  }

  void advance() {
    skipSpace();
    const char first = at(position_);
    size_t end = position_ + 1;
    if (first == '.') {
      while (isWordPart(at(end))) ++end;
    } else if (isWordPart(first) || first == '%') {
      while (isWordPart(at(end)) || at(end) == '.' || pairAt(end, "::")) end += at(end) == ':' ? 2 : 1;
    } else if (first == '"') {
      end = find("\"", end) + 1;
    } else if (pairAt(position_, "<<") || pairAt(position_, ">>")) {
      ++end;
    }
    token_ = text_.substr(std::min(position_, text_.size()), end - position_);
    position_ = end;
  }

  std::string_view text_, token_;
  size_t position_ = 0;
  int line_ = 1;
};

}  // namespace ptxsim
