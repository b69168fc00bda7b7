#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace xqa {

// Where the CUDA implementations find their kernels. The defaults point into the installed tree, or the source and
// build trees, that the program was built against. One that is deployed without those sets its own.
struct Toolchain {
  std::filesystem::path cubinDir;           // the precompiled kernels
  std::filesystem::path sourceDir;          // holds kernels/ and common/
  std::vector<std::string> nvrtcLibraries;  // paths or names, best first

  // Told of each compilation, and once of trouble with the JIT cache. No lock is held during the call.
  std::function<void(bool isWarning, const std::string& message)> log;
};

Toolchain defaultToolchain();

// Call before the first CUDA call: kernels that are already loaded stay.
void setToolchain(Toolchain toolchain);

}  // namespace xqa
