#include "cuda/kernel_spec.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

#include "kernels/params.h"
#include "xqa/errors.h"

namespace xqa::detail {
namespace {

constexpr int kKiB = 1024;

// The tuning table. `xqa bench --sweep` tries other values through Tuning.
struct Defaults {
  int blocksPerSM;
  int ringBytes;   // per SM; sets the number of stages
  int blockBytes;  // the most shared memory that one block may have
};

Defaults defaultsFor(KernelKind kind, int arch) {
  if (kind == KernelKind::kHopper) return {1, 192 * kKiB, 227 * kKiB};
  if (arch >= 90 && arch < 120) return {2, 192 * kKiB, 227 * kKiB};
  // sm_80's cubins also serve sm_86 and sm_89, so they keep to those parts' limit.
  if (arch == 80 || arch == 87) return {2, 128 * kKiB, 99 * kKiB};
  return {2, 192 * kKiB, 99 * kKiB};
}

void requireHopperCanServe(const KernelSpec& spec) {
  const AttentionShape& shape = spec.shape;
  if (spec.arch != 90) throw UnsupportedError("it needs sm_90, not sm_" + std::to_string(spec.arch));
  if (shape.alignment < 16) throw UnsupportedError("TMA needs cached vectors that start and end on 16-byte boundaries");
  if (shape.has(kLists)) throw UnsupportedError("TMA copies runs of tokens, not those of token_indices");
  if (shape.has(kMask | kScores)) throw UnsupportedError("it takes no mask, and gives no scores");
  if (spec.noteBytes() > 0) throw UnsupportedError("it does not copy token scales");
  if (spec.isSliced() && spec.teamWarps() == kMaxComputeWarps && !spec.usesWgmma()) {
    throw UnsupportedError("so many rows and channels leave no registers for a producer warp, but on wgmma");
  }
}

// The widest vectors leave a small shared memory no room for the exchange of 64 rows.
int rowsThatFit(AttentionShape shape, const Defaults& defaults) {
  while (shape.rows > 8 && Geometry{shape, KernelKind::kAmpere, 1, 2}.sharedBytes() > defaults.blockBytes)
    shape.rows /= 2;
  return shape.rows;
}

int defaultTeams(Geometry geometry, const Defaults& defaults) {
  if (geometry.usesWgmma() || (geometry.isSliced() && geometry.isHopper())) return 1;
  // Small tiles mean more arithmetic per byte, and the Hopper type has no second block to share it with. On the Ampere
  // type a second team speeds up many rows as a second block would, without that block's large partial result.
  const int warps = (geometry.isHopper() ? geometry.tileBytes() <= 4 * kKiB : geometry.teamWarps() == 4) ? 8 : 4;
  const int ringBytes = defaults.ringBytes / defaults.blocksPerSM;
  geometry.teams = std::max(1, warps / geometry.teamWarps());
  geometry.stages = geometry.isHopper() ? 3 : 2;
  while (geometry.teams > 1 && (geometry.ringBytes() > ringBytes || geometry.sharedBytes() > defaults.blockBytes)) {
    geometry.teams /= 2;
  }
  return geometry.teams;
}

int defaultStages(KernelSpec spec, const Defaults& defaults) {
  const int blocks = std::min(defaults.blocksPerSM, kMaxComputeWarps / spec.computeWarps());
  spec.stages = std::clamp(defaults.ringBytes / blocks / spec.stageBytes(), 2, 8);
  while (spec.stages > 2 && spec.sharedBytes() > defaults.blockBytes) --spec.stages;
  return spec.stages;
}

int tunedTeams(Geometry geometry, int tileTokens) {
  const int teams = geometry.usesWgmma() ? 1 : tileTokens / kTileTokens;
  geometry.teams = teams;
  const bool powerOfTwo = teams > 0 && (teams & (teams - 1)) == 0;
  if (!powerOfTwo || geometry.stageTiles() * kTileTokens != tileTokens || geometry.computeWarps() > kMaxComputeWarps) {
    throw UnsupportedError("this shape has no kernel with " + std::to_string(tileTokens) + " tokens per stage");
  }
  return teams;
}

std::string describe(const VectorShape& vector, Element queryType) {
  std::string name = std::to_string(vector.dim) + (vector.type == queryType ? "" : nameOf(vector.type));
  if (vector.scaleGroup == 0) return name;
  return name + "_" + nameOf(vector.scaleType) + "per" + std::to_string(vector.scaleGroup) + "a" +
         std::to_string(vector.scaleAlignment);
}

constexpr std::array<std::pair<unsigned, const char*>, 15> kOptionNames{{{kValuesInKeys, "_latent"},
                                                                         {kQv, "_qv"},
                                                                         {kChannelScales, "_channels"},
                                                                         {kDraftMask, "_tree"},
                                                                         {kChunks, "_chunk"},
                                                                         {kLists, "_lists"},
                                                                         {kSharedPrefix, "_prefix"},
                                                                         {kSoftcap, "_softcap"},
                                                                         {kAlibi, "_alibi"},
                                                                         {kSharedMask, "_mask"},
                                                                         {kRowMask, "_rowmask"},
                                                                         {kBias16, "_bias16"},
                                                                         {kBias32, "_bias32"},
                                                                         {kIndexScores, "_index"},
                                                                         {kAttentionScores, "_weights"}}};

struct Entry {
  const char *header, *params;
  int threads;  // 0 where the geometry says
};

const Entry& entryOf(KernelKind kind) {
  static constexpr std::array<Entry, 5> kEntries{{{"ampere", "AttentionParams", 0},
                                                  {"hopper", "HopperParams", 0},
                                                  {"merge", "AttentionParams", kMergeThreads},
                                                  {"append", "AppendParams", kAppendWarps * kWarpSize},
                                                  {"blank", "BlankParams", kBlankThreads}}};
  return kEntries.at(static_cast<size_t>(kind));
}

bool attends(KernelKind kind) { return kind == KernelKind::kAmpere || kind == KernelKind::kHopper; }

// A geometry goes to the compiler, and is compared, as its words.
static_assert(std::has_unique_object_representations_v<KernelSpec>);
using GeometryWords = std::array<int, sizeof(Geometry) / sizeof(int)>;

}  // namespace

AttentionShape canonical(AttentionShape shape) {
  shape.rows = shape.rows <= 8 ? 8 : shape.rows <= 16 ? 16 : shape.rows <= 32 ? 32 : 64;
  if (Geometry{shape, KernelKind::kAmpere, 1, 0}.teamWarps() > kMaxComputeWarps) shape.rows /= 2;
  if (shape.alignment < 4) shape.alignment = 1;
  // A cache that merely passes one tensor twice need not miss the shipped kernels.
  if (shape.values.dim == shape.keys.dim && shape.keys.dim <= 256 && !shape.has(kScores))
    shape.options &= ~kValuesInKeys;
  return shape;
}

KernelSpec attentionSpec(const AttentionShape& shape, XQAKernelType type, int arch, const Tuning& tuning) {
  const KernelKind kind = type == XQAKernelType::kHOPPER_WARP_SPECIALIZED ? KernelKind::kHopper : KernelKind::kAmpere;
  KernelSpec spec{{canonical(shape), kind, 0, 0}, arch, 0};
  if (spec.isHopper()) requireHopperCanServe(spec);

  const Defaults defaults = defaultsFor(kind, arch);
  if (!spec.isHopper()) spec.shape.rows = rowsThatFit(spec.shape, defaults);
  spec.teams = tuning.tileTokens > 0 ? tunedTeams(spec, tuning.tileTokens) : defaultTeams(spec, defaults);
  spec.stages = tuning.stages > 0 ? tuning.stages : defaultStages(spec, defaults);
  // More than eight warps on an SM would each get fewer registers than the widest rows need.
  const int blocksThatFit = kMaxComputeWarps / spec.computeWarps();
  spec.blocksPerSM = tuning.blocksPerSM > 0 ? tuning.blocksPerSM : std::min(defaults.blocksPerSM, blocksThatFit);

  if (spec.stages > kMaxStages || spec.sharedBytes() > defaults.blockBytes) {
    throw UnsupportedError(std::to_string(spec.stages) + " stages of this shape do not fit in shared memory");
  }
  if (spec.usesWgmma() && spec.stages < 2) throw UnsupportedError("wgmma works on two stages at once");
  if (spec.tradesRegisters() && spec.blocksPerSM > 1) throw UnsupportedError("this shape needs an SM's every register");
  return spec;
}

KernelSpec mergeSpec(int arch) { return {{{}, KernelKind::kMerge, 0, 0}, arch, 0}; }
KernelSpec appendSpec(int arch) { return {{{}, KernelKind::kAppend, 0, 0}, arch, 0}; }
KernelSpec blankSpec(int arch) { return {{{}, KernelKind::kBlank, 0, 0}, arch, 0}; }

std::vector<KernelSpec> precompiledSpecs(int arch) {
  std::vector<KernelSpec> specs{mergeSpec(arch), appendSpec(arch)};
  const auto add = [&](const AttentionShape& shape) {
    specs.push_back(attentionSpec(shape, XQAKernelType::kAMPERE_WARP_SPECIALIZED, arch));
    if (arch == 90 && !shape.has(kMask))
      specs.push_back(attentionSpec(shape, XQAKernelType::kHOPPER_WARP_SPECIALIZED, arch));
  };
  for (const Element type : {Element::kFloat16, Element::kBFloat16}) {
    const auto addPlain = [&](const VectorShape& vector, int rows) { add({type, vector, vector, rows}); };
    for (const int rows : {8, 16}) {
      for (const int dim : {64, 128, 256}) addPlain({type, dim}, rows);
      for (const int dim : {64, 128}) addPlain({Element::kFloat8E4M3, dim}, rows);
    }
    for (const int dim : {64, 128}) add({type, {type, dim}, {type, dim}, 8, 16, kSharedMask});  // a padded batch
    for (const int rows : {32, 64}) addPlain({type, 128}, rows);
    for (const int rows : {16, 32, 64}) add({type, {type, 576}, {type, 512}, rows, 16, kValuesInKeys});
  }
  return specs;
}

int KernelSpec::threads() const { return attends(kind) ? warps() * kWarpSize : entryOf(kind).threads; }

std::string KernelSpec::name() const {
  std::string name = std::string("xqa_") + entryOf(kind).header;
  if (!attends(kind)) return name;

  name += std::string("_") + nameOf(shape.type);
  const std::string keys = describe(shape.keys, shape.type), values = describe(shape.values, shape.type);
  name += "_d" + keys + (values == keys ? "" : "_v" + values) + "_rows" + std::to_string(shape.rows);
  if (shape.alignment != 16) name += "_align" + std::to_string(shape.alignment);
  for (const auto& [option, suffix] : kOptionNames) name += shape.has(option) ? suffix : "";
  if (shape.has(kScores)) name += std::to_string(shape.groupFactor);
  return name + "_t" + std::to_string(teams) + "s" + std::to_string(stages) + "b" + std::to_string(blocksPerSM);
}

std::string KernelSpec::target() const {
  const bool readsFp4 = shape.keys.type == Element::kFloat4E2M1 || shape.values.type == Element::kFloat4E2M1;
  return "sm_" + std::to_string(arch) + (isHopper() || (readsFp4 && arch >= 100) ? "a" : "");
}

std::string KernelSpec::source() const {
  const Entry& entry = entryOf(kind);
  std::string source = "#include \"kernels/geometry.h\"\nusing namespace xqa::detail;\n";
  std::string bounds = std::to_string(threads());
  if (attends(kind)) {
    source += "constexpr Geometry kGeometry{";
    for (const int word : bitCast<GeometryWords, Geometry>(*this))
      source += "GeometryWord{" + std::to_string(word) + "}, ";
    source += "};\n";
    source += std::string("#define XQA_USES_WGMMA ") + (usesWgmma() ? "1\n" : "0\n");
    bounds += ", " + std::to_string(blocksPerSM);
  }
  return source + "#include \"kernels/" + entry.header + ".cuh\"\nextern \"C\" __global__ __launch_bounds__(" + bounds +
         ") void " + name() + "(const __grid_constant__ " + entry.params + " params) { runKernel(params); }\n";
}

bool KernelSpec::operator<(const KernelSpec& other) const {
  return std::memcmp(reinterpret_cast<const char*>(this), reinterpret_cast<const char*>(&other), sizeof other) < 0;
}

}  // namespace xqa::detail
