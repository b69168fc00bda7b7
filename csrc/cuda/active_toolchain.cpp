#include "cuda/active_toolchain.h"

#include "cuda/cubin_file.h"
#include "cuda/digest.h"
#include "xqa/errors.h"

namespace xqa {
namespace {

namespace fs = std::filesystem;

struct Slot {
  std::mutex mutex;
  std::shared_ptr<const detail::ActiveToolchain> toolchain =
      std::make_shared<detail::ActiveToolchain>(defaultToolchain());
};

// Never destroyed: the log function may belong to an interpreter that has already gone.
Slot& slot() {
  static auto* const instance = new Slot;
  return *instance;
}

detail::ActiveToolchain::Headers readHeaders(const fs::path& sourceDir) {
  detail::ActiveToolchain::Headers headers;
  for (const char* folder : {"common", "kernels"}) {
    std::error_code error;
    for (const auto& entry : fs::recursive_directory_iterator(sourceDir / folder, error)) {
      const fs::path& path = entry.path();
      if (path.extension() != ".h" && path.extension() != ".cuh") continue;
      if (auto text = detail::readFile(path)) headers[path.lexically_relative(sourceDir)] = std::move(*text);
    }
    if (error) {
      throw UnsupportedError("cannot read the kernel sources in " + (sourceDir / folder).string() + " (" +
                             error.message() + "): reinstall xqa");
    }
  }
  return headers;
}

}  // namespace

void setToolchain(Toolchain toolchain) {
  std::shared_ptr<const detail::ActiveToolchain> next = std::make_shared<detail::ActiveToolchain>(std::move(toolchain));
  const std::lock_guard lock(slot().mutex);
  slot().toolchain.swap(next);
}

namespace detail {

std::shared_ptr<const ActiveToolchain> ActiveToolchain::get() {
  const std::lock_guard lock(slot().mutex);
  return slot().toolchain;
}

const ActiveToolchain::Headers& ActiveToolchain::headers() const {
  const std::lock_guard lock(mutex_);
  if (headersDigest_.empty()) {
    headers_ = readHeaders(settings.sourceDir);
    Digest digest;
    for (const auto& [path, text] : headers_) digest.add(path).add(text);
    headersDigest_ = digest.hex();
  }
  return headers_;
}

std::string ActiveToolchain::keyOf(const KernelSpec& spec) const {
  headers();
  Digest digest;
  digest.add(headersDigest_).add(spec.source());
  for (const std::string& option : compileOptions(spec)) digest.add(option);
  return spec.name() + "." + spec.target() + "." + digest.hex();
}

void ActiveToolchain::log(bool isWarning, const std::string& message) const {
  if (settings.log) settings.log(isWarning, message);
}

// -lineinfo leaves the machine code as it is, and gives profilers, sanitizers and the simulator the source lines.
// NVRTC 12 takes a generic lambda for host code without -default-device.
std::vector<std::string> compileOptions(const KernelSpec& spec) {
  std::vector<std::string> options{"-std=c++17", "-lineinfo", "-default-device", "--ptxas-options=-v",
                                   "--gpu-architecture=" + spec.target()};
  // Left to itself, ptxas moves loads ahead until these kernels' few free registers are gone, and then spills.
  if (spec.warpRows() == 32) options.emplace_back("--ptxas-options=--register-usage-level=2");
  return options;
}

}  // namespace detail
}  // namespace xqa
