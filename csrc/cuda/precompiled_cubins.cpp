#include "cuda/precompiled_cubins.h"

#include <cstdlib>

#include "cuda/active_toolchain.h"
#include "cuda/driver.h"
#include "xqa/errors.h"

namespace xqa::detail {
namespace {

class PrecompiledCubins final : public CubinSource {
 public:
  int archFor(int deviceArch) const override { return deviceArch / 10 * 10; }

  void require(const KernelSpec& spec, int cudaMajor) const override { fetch(spec, cudaMajor); }

  Cubin fetch(const KernelSpec& spec, int cudaMajor) const override {
    const std::optional<std::string> version = readFile(precompiledVersionPath());
    if (!version) {
      throw UnsupportedError("this build has no precompiled kernels: install nvidia-cuda-nvrtc and reinstall xqa");
    }
    const auto builtWith = static_cast<int>(std::strtol(version->c_str(), nullptr, 10));
    if (builtWith > cudaMajor) {
      throw UnsupportedError("the driver supports CUDA " + std::to_string(cudaMajor) +
                             ", and the precompiled kernels need CUDA " + *version + ": install " +
                             driverFor(builtWith));
    }
    const std::filesystem::path path = precompiledPath(spec);
    if (std::optional<Cubin> cubin = readCubin(path)) return std::move(*cubin);
    std::error_code error;
    if (std::filesystem::exists(path, error)) throw UnsupportedError(path.string() + " is damaged: reinstall xqa");
    throw UnsupportedError(spec.name() + " is not among the precompiled kernels for " + spec.target());
  }
};

}  // namespace

const CubinSource& precompiledCubins() {
  static const auto* const source = new PrecompiledCubins;
  return *source;
}

std::filesystem::path precompiledPath(const KernelSpec& spec) {
  const auto toolchain = ActiveToolchain::get();
  return toolchain->settings.cubinDir / (toolchain->keyOf(spec) + ".cubin");
}

std::filesystem::path precompiledVersionPath() { return ActiveToolchain::get()->settings.cubinDir / "nvrtc-version"; }

}  // namespace xqa::detail
