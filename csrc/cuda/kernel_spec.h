// What a cubin is specialised on. Pure functions of shapes and an architecture: none needs a GPU.
#pragma once

#include <string>
#include <vector>

#include "kernels/geometry.h"
#include "xqa/decoder_xqa_impl.h"

namespace xqa::detail {

// 0 leaves a value to the tuning table.
struct Tuning {
  int stages = 0;
  int tileTokens = 0;  // per block and pipeline stage
  int blocksPerSM = 0;
  int shortestRun = 0;  // of one block, in tiles
};

// Kernels that do not attend use only `kind` of their geometry.
struct KernelSpec : Geometry {
  int arch;  // 10 x major + minor
  int blocksPerSM;

  int threads() const;

  std::string name() const;    // the entry point; with `target` it identifies the cubin
  std::string target() const;  // for NVRTC: "sm_80", "sm_90a"
  std::string source() const;  // includes headers by their paths under csrc/, such as "kernels/ampere.cuh"
  bool operator<(const KernelSpec& other) const;
};

// Merges shapes that one kernel serves, and rounds the rows to a tile.
AttentionShape canonical(AttentionShape shape);

// Throws UnsupportedError, saying why, if this type of kernel cannot serve the shape.
KernelSpec attentionSpec(const AttentionShape& shape, XQAKernelType type, int arch, const Tuning& tuning = {});
KernelSpec mergeSpec(int arch);
KernelSpec appendSpec(int arch);
KernelSpec blankSpec(int arch);

// The cubins that ship for one architecture.
std::vector<KernelSpec> precompiledSpecs(int arch);

}  // namespace xqa::detail
