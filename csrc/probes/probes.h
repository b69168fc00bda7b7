// The most that the CPU can read and multiply, on the kernels' threads and instruction set: the benchmark's floor.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace xqa::probes {

// The sum of the floats in `bytes` at `address`, both multiples of 64. Each thread walks `streams` places at once, and
// prefetches `ahead` bytes on in each, if that is not 0.
double read(uintptr_t address, int64_t bytes, int streams, int ahead, int threads);

// The ways to multiply, each named by its operands ("fp32", "bf16" or "int16") and then its instruction.
std::vector<std::string> multipliers();

// The number of multiply-adds that were done.
double multiply(const std::string& multiplier, int steps, int threads);

}  // namespace xqa::probes
