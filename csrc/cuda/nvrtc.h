#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "cuda/active_toolchain.h"
#include "cuda/cubin_file.h"

namespace xqa::detail {

// One copy of NVIDIA's run-time compiler. Opening it takes longer than loading a cached kernel, so `major` and
// `identity` go by its file.
class Nvrtc {
 public:
  // By path or by library name; null if it is not there. The result lasts as long as the process.
  static const Nvrtc* find(const std::string& library);
  ~Nvrtc();

  const std::string& path() const { return path_; }
  int major() const { return major_; }
  const std::string& identity() const { return identity_; }  // differs between any two releases

  // These open the library, and throw UnsupportedError if that fails.
  std::string version() const;
  bool supports(int arch) const;
  // Throws std::runtime_error, with the log, if the source does not compile.
  Cubin compile(const KernelSpec& spec, const ActiveToolchain::Headers& headers) const;

 private:
  struct Api;

  Nvrtc(std::string path, std::string identity);
  const Api& api() const;

  std::string path_, identity_;
  int major_ = 0;
  mutable std::mutex mutex_;
  mutable std::unique_ptr<Api> api_;
};

}  // namespace xqa::detail
