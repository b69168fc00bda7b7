// Vocabulary that every part of the simulator shares: integers, lane sets and errors.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <string>
#include <string_view>
#include <vector>

namespace ptxsim {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using s16 = std::int16_t;
using s32 = std::int32_t;
using s64 = std::int64_t;

constexpr int kWarpSize = 32;

// A NaN as fp32, fp16, bf16 and fp8, and far out of range as an index.
constexpr u32 kPoison = 0x7FFF7FFF;
constexpr u64 kWidePoison = u64{kPoison} << 32 | kPoison;

// Fills memory that starts at a multiple of two bytes.
void poison(void* memory, size_t bytes);

template <class To, class From>
To bitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

constexpr u64 lowBits(u64 count) { return count >= 64 ? ~u64{0} : (u64{1} << count) - 1; }
constexpr u64 roundUp(u64 value, u64 step) { return (value + step - 1) / step * step; }

// A set of a warp's lanes, one bit each.
using Lanes = u32;
constexpr Lanes kAllLanes = ~Lanes{0};
constexpr Lanes only(int lane) { return Lanes{1} << lane; }
constexpr bool has(Lanes lanes, int lane) { return (lanes >> lane & 1) != 0; }
inline int firstLane(Lanes lanes) { return __builtin_ctz(lanes); }

// for (int lane : EachLane{lanes})
struct EachLane {
  Lanes rest;
  EachLane begin() const { return *this; }
  static EachLane end() { return {0}; }
  int operator*() const { return firstLane(rest); }
  void operator++() { rest &= rest - 1; }
  bool operator!=(EachLane other) const { return rest != other.rest; }
};

template <class T>
using PerLane = std::array<T, kWarpSize>;

enum class Space : u8 { kGeneric, kGlobal, kShared, kLocal, kParam, kConst, kRegister };

// The driver API's CUresult.
enum class Result : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kNoBinaryForGpu = 209,
  kInvalidPtx = 218,
  kUnsupportedPtxVersion = 222,
  kInvalidHandle = 400,
  kIllegalState = 401,
  kNotFound = 500,
  kIllegalAddress = 700,
  kLaunchOutOfResources = 701,
  kLaunchTimeout = 702,
  kIllegalInstruction = 715,
  kMisalignedAddress = 716,
  kLaunchFailed = 719,
  kNotSupported = 801,
  kCaptureUnsupported = 900,
  kCaptureInvalidated = 901,
  kCaptureImplicit = 906,
  kCaptureWrongThread = 908,
};

struct Error : std::exception {
  explicit Error(Result result = Result::kSuccess, std::string text = {}, int earlier_pc = -1)
      : result(result), text(std::move(text)), earlier_pc(earlier_pc) {}
  const char* what() const noexcept override { return text.c_str(); }

  Result result;
  std::string text;
  int earlier_pc;  // The other instruction of a race.
};

std::string format(const char* pattern, ...) __attribute__((format(printf, 1, 2)));
[[noreturn]] void fail(Result result, const char* pattern, ...) __attribute__((format(printf, 2, 3), cold));

// SplitMix64, so that a seed gives the same schedule with every standard library.
class Random {
 public:
  explicit Random(u64 seed) : state_(seed) {}

  u64 below(u64 bound) {
    u64 z = state_ += 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return (z ^ z >> 31) % bound;
  }

  template <class T>
  void shuffle(std::vector<T>& items) {
    for (size_t left = items.size(); left > 1; --left) std::swap(items[left - 1], items[below(left)]);
  }

 private:
  u64 state_;
};

}  // namespace ptxsim
