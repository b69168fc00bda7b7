// The cubins that are built with the package.
#pragma once

#include <array>
#include <filesystem>
#include <string>

#include "cuda/cubin_source.h"

namespace xqa::detail {

// A cubin also runs on the later minor versions of its architecture.
constexpr std::array<int, 4> kPrecompiledArchs{80, 90, 100, 120};

const CubinSource& precompiledCubins();

// The name holds a digest of the sources, so a cubin that was built from other sources is never found.
std::filesystem::path precompiledPath(const KernelSpec& spec);

// Holds the version of the NVRTC that built the set, such as "13.0". Missing in a build without one.
std::filesystem::path precompiledVersionPath();

}  // namespace xqa::detail
