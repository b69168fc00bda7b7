#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace xqa::detail {

// 128-bit FNV-1a over a list of strings. It finds edits and damage; it is no defence against forgery.
class Digest {
 public:
  static constexpr size_t kHexDigits = 32;

  Digest& add(std::string_view part) {
    mix(std::to_string(part.size()) + ":");  // so that moving a boundary changes the digest
    mix(part);
    return *this;
  }

  std::string hex() const {
    std::string digits(kHexDigits, '0');
    for (size_t i = 0; i < kHexDigits; ++i) digits[i] = "0123456789abcdef"[(state_ >> (124 - 4 * i)) & 15];
    return digits;
  }

 private:
  void mix(std::string_view bytes) {
    constexpr __uint128_t kPrime = (__uint128_t{1} << 88) + 0x13b;
    __uint128_t state = state_;
    for (const unsigned char byte : bytes) state = (state ^ byte) * kPrime;
    state_ = state;
  }

  __uint128_t state_ = (__uint128_t{0x6c62272e07bb0142} << 64) + 0x62b821756295c58d;
};

}  // namespace xqa::detail
