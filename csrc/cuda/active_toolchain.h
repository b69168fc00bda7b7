#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "cuda/kernel_spec.h"
#include "xqa/toolchain.h"

namespace xqa::detail {

// The toolchain in force, with its kernel sources, which are read and hashed once.
class ActiveToolchain {
 public:
  using Headers = std::map<std::string, std::string>;  // text by include path

  static std::shared_ptr<const ActiveToolchain> get();
  explicit ActiveToolchain(Toolchain toolchain) : settings(std::move(toolchain)) {}

  const Toolchain settings;

  // These throw UnsupportedError if the sources are missing.
  const Headers& headers() const;
  // Names a cubin by everything that goes into it but the compiler: the spec, the headers and the options.
  std::string keyOf(const KernelSpec& spec) const;

  void log(bool isWarning, const std::string& message) const;

 private:
  mutable std::mutex mutex_;
  mutable Headers headers_;
  mutable std::string headersDigest_;
};

std::vector<std::string> compileOptions(const KernelSpec& spec);

}  // namespace xqa::detail
