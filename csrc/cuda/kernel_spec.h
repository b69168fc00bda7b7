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
};

enum class KernelKind : int { kAmpere, kHopper, kMerge, kAppend };

struct KernelSpec {
  KernelKind kind = KernelKind::kMerge;
  int arch = 80;  // 10 x major + minor

  // Attention kernels only. `shape.rows` is the size of the row tile.
  AttentionShape shape;
  int teams = 0, stages = 0, blocksPerSM = 0;

  Geometry geometry() const { return {shape, kind == KernelKind::kHopper, teams, stages}; }
  int threads() const;

  std::string name() const;    // the entry point; with `target` it identifies the cubin
  std::string target() const;  // for NVRTC: "sm_80", "sm_90a"
  std::string source() const;  // includes headers by their paths under csrc/, such as "kernels/ampere.cuh"
  bool operator<(const KernelSpec& other) const;
};

// Throws UnsupportedError, saying why, if this type of kernel cannot serve the shape.
KernelSpec attentionSpec(const AttentionShape& shape, XQAKernelType type, int arch, const Tuning& tuning = {});
KernelSpec mergeSpec(int arch);
KernelSpec appendSpec(int arch);

// The cubins that ship for one architecture.
std::vector<KernelSpec> precompiledSpecs(int arch);

}  // namespace xqa::detail
