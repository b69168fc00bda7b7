#include "cuda/kernel_spec.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "xqa/errors.h"

namespace xqa::detail {
namespace {

constexpr int kKiB = 1024;

// The tuning table. `benchmarks` can sweep all three values through Tuning.
struct Defaults {
  int blocksPerSM;
  int ringBytes;   // per block; sets the number of stages
  int blockBytes;  // the most shared memory that one block may have
};

Defaults defaultsFor(KernelKind kind, int arch) {
  if (kind == KernelKind::kHopper) return {1, 192 * kKiB, 227 * kKiB};
  if (arch >= 90 && arch < 120) return {2, 96 * kKiB, 227 * kKiB};
  // sm_80's cubins also serve sm_86 and sm_89, so they keep to those parts' limit.
  if (arch == 80 || arch == 87) return {2, 64 * kKiB, 99 * kKiB};
  return {2, 96 * kKiB, 99 * kKiB};
}

// Merges shapes that one kernel serves, and rounds the rows up to a tile.
AttentionShape canonical(AttentionShape shape) {
  shape.rows = shape.rows <= 8 ? 8 : shape.rows <= 16 ? 16 : shape.rows <= 32 ? 32 : 64;
  if (shape.alignment < 4) shape.alignment = 1;
  // A cache that merely passes one tensor twice need not miss the shipped kernels.
  shape.valuesInKeys = shape.valuesInKeys && (shape.valueDim < shape.dim || shape.dim > 256);
  return shape;
}

void requireServable(const Geometry& geometry, int arch) {
  const AttentionShape& shape = geometry.shape;
  if (arch < 80) throw UnsupportedError("the CUDA kernels need sm_80 or later, not sm_" + std::to_string(arch));
  if (bytesOf(shape.type) != 2) throw UnsupportedError("the CUDA kernels take float16 or bfloat16 queries");
  if (shape.cacheType != shape.type && !geometry.widens()) {
    throw UnsupportedError("the CUDA kernels take a cache of the queries' type, or an 8-bit one");
  }
  if (shape.dim % 8 != 0 || shape.valueDim % 8 != 0) {
    throw UnsupportedError("the CUDA kernels take head dims that are multiples of 8");
  }
  if (!geometry.hopper) return;
  if (arch != 90) throw UnsupportedError("it needs sm_90, not sm_" + std::to_string(arch));
  if (shape.alignment < 16) throw UnsupportedError("TMA needs cached vectors that start and end on 16-byte boundaries");
  if (geometry.teamWarps() == 8 && std::max(shape.dim, shape.valueDim) > 256) {
    throw UnsupportedError("64 rows of more than 256 channels leave no registers for a producer warp");
  }
}

int defaultTeams(Geometry geometry, const Defaults& defaults) {
  if (geometry.usesWgmma()) return 1;
  // Small tiles mean more arithmetic per byte, and the Hopper type has no second block to share it with. On the Ampere
  // type a second team speeds up 64 rows as a second block would, without that block's large partial result.
  const int warps = (geometry.hopper ? geometry.tileBytes() <= 4 * kKiB : geometry.teamWarps() == 4) ? 8 : 4;
  const int fewestStages = geometry.hopper ? 3 : 2;
  geometry.teams = std::max(1, warps / geometry.teamWarps());
  while (geometry.teams > 1 && fewestStages * geometry.stageBytes() > defaults.ringBytes) geometry.teams /= 2;
  return geometry.teams;
}

int defaultStages(Geometry geometry, const Defaults& defaults) {
  geometry.stages = std::clamp(defaults.ringBytes / geometry.stageBytes(), 2, 8);
  while (geometry.stages > 2 && geometry.sharedBytes() > defaults.blockBytes) --geometry.stages;
  return geometry.stages;
}

int tunedTeams(Geometry geometry, int tileTokens) {
  const int teams = geometry.usesWgmma() ? 1 : tileTokens / kTileTokens;
  geometry.teams = teams;
  const bool powerOfTwo = teams > 0 && (teams & (teams - 1)) == 0;
  if (!powerOfTwo || geometry.stageTiles() * kTileTokens != tileTokens || geometry.computeWarps() >= kMaxWarps) {
    throw UnsupportedError("this shape has no kernel with " + std::to_string(tileTokens) + " tokens per stage");
  }
  return teams;
}

}  // namespace

KernelSpec attentionSpec(const AttentionShape& shape, XQAKernelType type, int arch, const Tuning& tuning) {
  KernelSpec spec{type == XQAKernelType::kHOPPER_WARP_SPECIALIZED ? KernelKind::kHopper : KernelKind::kAmpere, arch,
                  canonical(shape)};
  requireServable(spec.geometry(), arch);

  const Defaults defaults = defaultsFor(spec.kind, arch);
  spec.teams =
      tuning.tileTokens > 0 ? tunedTeams(spec.geometry(), tuning.tileTokens) : defaultTeams(spec.geometry(), defaults);
  spec.stages = tuning.stages > 0 ? tuning.stages : defaultStages(spec.geometry(), defaults);
  // More than eight warps on an SM would each get fewer registers than the widest rows need.
  const int blocksThatFit = std::max(1, 8 / spec.geometry().computeWarps());
  spec.blocksPerSM = tuning.blocksPerSM > 0 ? tuning.blocksPerSM : std::min(defaults.blocksPerSM, blocksThatFit);

  if (spec.stages > kMaxStages || spec.geometry().sharedBytes() > defaults.blockBytes) {
    throw UnsupportedError(std::to_string(spec.stages) + " stages of this shape do not fit in shared memory");
  }
  return spec;
}

KernelSpec mergeSpec(int arch) { return {KernelKind::kMerge, arch, {}}; }
KernelSpec appendSpec(int arch) { return {KernelKind::kAppend, arch, {}}; }

std::vector<KernelSpec> precompiledSpecs(int arch) {
  std::vector<KernelSpec> specs{mergeSpec(arch), appendSpec(arch)};
  const auto add = [&](Element type, Element cacheType, int dim, int rows) {
    const AttentionShape shape{type, cacheType, dim, dim, rows};
    specs.push_back(attentionSpec(shape, XQAKernelType::kAMPERE_WARP_SPECIALIZED, arch));
    if (arch == 90) specs.push_back(attentionSpec(shape, XQAKernelType::kHOPPER_WARP_SPECIALIZED, arch));
  };
  for (const Element type : {Element::kFloat16, Element::kBFloat16}) {
    for (const int rows : {8, 16}) {
      for (const int dim : {64, 128, 256}) add(type, type, dim, rows);
      for (const int dim : {64, 128}) add(type, Element::kFloat8E4M3, dim, rows);
    }
    for (const int rows : {32, 64}) add(type, type, 128, rows);
  }
  return specs;
}

int KernelSpec::threads() const {
  return kind == KernelKind::kMerge || kind == KernelKind::kAppend ? kHelperWarps * kWarpSize : geometry().threads();
}

std::string KernelSpec::name() const {
  if (kind == KernelKind::kMerge) return "xqa_merge";
  if (kind == KernelKind::kAppend) return "xqa_append";

  std::string name = kind == KernelKind::kHopper ? "xqa_hopper_" : "xqa_ampere_";
  name += nameOf(shape.type);
  if (shape.cacheType != shape.type) name += std::string("_kv") + nameOf(shape.cacheType);
  name += "_d" + std::to_string(shape.dim);
  if (shape.valueDim != shape.dim) name += "_v" + std::to_string(shape.valueDim);
  name += "_rows" + std::to_string(shape.rows);
  if (shape.alignment != 16) name += "_align" + std::to_string(shape.alignment);
  if (shape.valuesInKeys) name += "_latent";
  if (shape.draftMask) name += "_tree";
  if (shape.softcap) name += "_softcap";
  if (shape.alibi) name += "_alibi";
  return name + "_t" + std::to_string(teams) + "s" + std::to_string(stages) + "b" + std::to_string(blocksPerSM);
}

std::string KernelSpec::target() const {
  return "sm_" + std::to_string(arch) + (kind == KernelKind::kHopper ? "a" : "");
}

std::string KernelSpec::source() const {
  struct Entry {
    const char *header, *params;
  };
  constexpr std::array<Entry, 4> kEntries{{{"ampere", "AttentionParams"},
                                           {"hopper", "HopperParams"},
                                           {"merge", "AttentionParams"},
                                           {"append", "AppendParams"}}};
  const Entry& entry = kEntries.at(static_cast<size_t>(kind));
  const auto element = [](Element type) { return "Element(" + std::to_string(static_cast<int>(type)) + "), "; };
  const auto list = [](std::initializer_list<int> values) {
    std::string text;
    for (const int value : values) text += (text.empty() ? "" : ", ") + std::to_string(value);
    return text;
  };

  std::string source = "#include \"kernels/geometry.h\"\nusing namespace xqa::detail;\n";
  std::string bounds = list({threads()});
  if (kind == KernelKind::kAmpere || kind == KernelKind::kHopper) {
    source += "constexpr Geometry kGeometry{{" + element(shape.type) + element(shape.cacheType) +
              list({shape.dim, shape.valueDim, shape.rows, shape.alignment, shape.valuesInKeys, shape.draftMask,
                    shape.softcap, shape.alibi}) +
              "}, " + list({geometry().hopper, teams, stages}) + "};\n";
    source += "#define XQA_USES_WGMMA " + list({geometry().usesWgmma()}) + "\n";
    bounds = list({threads(), blocksPerSM});
  }
  return source + "#include \"kernels/" + entry.header + ".cuh\"\nextern \"C\" __global__ __launch_bounds__(" + bounds +
         ") void " + name() + "(const __grid_constant__ " + entry.params + " params) { runKernel(params); }\n";
}

bool KernelSpec::operator<(const KernelSpec& other) const {
  const auto key = [](const KernelSpec& spec) {
    const AttentionShape& s = spec.shape;
    return std::tie(spec.kind, spec.arch, s.type, s.cacheType, s.dim, s.valueDim, s.rows, s.alignment, s.valuesInKeys,
                    s.draftMask, s.softcap, s.alibi, spec.teams, spec.stages, spec.blocksPerSM);
  };
  return key(*this) < key(other);
}

}  // namespace xqa::detail
