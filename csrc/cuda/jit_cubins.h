// Cubins that NVRTC compiles on first use, and their cache on disk.
#pragma once

#include <filesystem>

#include "cuda/cubin_source.h"

namespace xqa::detail {

const CubinSource& jitCubins();

// XQA_CACHE_DIR, or "xqa" in the user's cache folder. Empty if the environment names neither.
std::filesystem::path jitCacheDir();

struct JitResult {
  Cubin cubin;
  bool compiled = false;
  std::string notStored;  // why the cache on disk does not hold it; empty if it does
};

// From the cache, or else compiled and added to it.
JitResult jitCompile(const KernelSpec& spec, int cudaMajor);

}  // namespace xqa::detail
