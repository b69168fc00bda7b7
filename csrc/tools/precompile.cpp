// Builds the precompiled kernels, with the compile path that the JIT uses. Keeps those that are up to date.
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <future>
#include <iostream>
#include <set>
#include <sstream>
#include <thread>
#include <vector>

#include "cuda/nvrtc.h"
#include "cuda/precompiled_cubins.h"

namespace {

namespace fs = std::filesystem;
using namespace xqa::detail;

// All, unless XQA_CUDA_ARCHS lists some, as in "80,90".
std::vector<int> chosenArchs() {
  const char* value = std::getenv("XQA_CUDA_ARCHS");
  if (value == nullptr || *value == 0) return {kPrecompiledArchs.begin(), kPrecompiledArchs.end()};
  std::vector<int> archs;
  std::istringstream list(value);
  for (std::string name; std::getline(list, name, ',');) {
    const auto* arch = std::find_if(kPrecompiledArchs.begin(), kPrecompiledArchs.end(),
                                    [&](int known) { return name == std::to_string(known); });
    if (arch == kPrecompiledArchs.end()) {
      std::string message = "XQA_CUDA_ARCHS has '" + name + "', but must be some of these, with commas between:";
      for (const int known : kPrecompiledArchs) message += " " + std::to_string(known);
      throw std::invalid_argument(message);
    }
    archs.push_back(*arch);
  }
  return archs;
}

std::vector<KernelSpec> specsFor(const Nvrtc& nvrtc, const std::vector<int>& archs) {
  std::vector<KernelSpec> specs;
  for (const int arch : archs) {
    if (nvrtc.supports(arch)) {
      for (const KernelSpec& spec : precompiledSpecs(arch)) specs.push_back(spec);
    } else {
      std::cout << "xqa: NVRTC " << nvrtc.version() << " does not know sm_" << arch << ", so it gets no cubins\n";
    }
  }
  return specs;
}

void removeCubinsExcept(const fs::path& dir, const std::set<fs::path>& kept) {
  for (const auto& entry : fs::directory_iterator(dir)) {
    const fs::path& path = entry.path();
    if (path.filename().native().find(".cubin") != std::string::npos && kept.count(path) == 0) fs::remove(path);
  }
}

void compileInParallel(const Nvrtc& nvrtc, const std::vector<KernelSpec>& specs) {
  std::atomic<size_t> next{0};
  const auto work = [&] {
    const auto toolchain = ActiveToolchain::get();
    for (size_t i = next++; i < specs.size(); i = next++) {
      writeCubin(precompiledPath(specs[i]), nvrtc.compile(specs[i], toolchain->headers()),
                 S_IRUSR | S_IWUSR | S_IRGRP | S_IROTH);
    }
  };
  std::vector<std::future<void>> workers(std::clamp(std::thread::hardware_concurrency(), 1U, 16U));
  for (auto& worker : workers) worker = std::async(std::launch::async, work);
  for (auto& worker : workers) worker.get();
}

void precompile(const std::string& library, const fs::path& sourceDir, const fs::path& cubinDir) {
  const std::vector<int> archs = chosenArchs();
  xqa::setToolchain({cubinDir, sourceDir, {}, nullptr});
  fs::create_directories(cubinDir);
  const Nvrtc* nvrtc = Nvrtc::find(library);
  if (nvrtc == nullptr || readFile(precompiledVersionPath()) != nvrtc->version()) {
    removeCubinsExcept(cubinDir, {});
    fs::remove(precompiledVersionPath());
  }
  if (nvrtc == nullptr) {
    std::cout << "xqa: NVRTC was not found, so this build is CPU-only: it has no precompiled CUDA kernels.\n"
              << "xqa: For a GPU, `pip install nvidia-cuda-nvrtc` lets the JIT compile them on first use.\n";
    return;
  }

  std::set<fs::path> wanted;
  std::vector<KernelSpec> stale;
  for (const KernelSpec& spec : specsFor(*nvrtc, archs)) {
    const fs::path path = precompiledPath(spec);
    if (wanted.insert(path).second && !readCubin(path)) stale.push_back(spec);
  }
  removeCubinsExcept(cubinDir, wanted);
  std::cout << "xqa: compiling " << stale.size() << " of " << wanted.size() << " kernels with NVRTC "
            << nvrtc->version() << '\n'
            << std::flush;
  compileInParallel(*nvrtc, stale);
  std::ofstream(precompiledVersionPath()) << nvrtc->version();
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc != 4) throw std::invalid_argument("usage: xqa_precompile NVRTC_LIBRARY SOURCE_DIR CUBIN_DIR");
    precompile(argv[1], argv[2], argv[3]);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
