// CMake defines the three paths. For the Python package they are empty, and xqa/_jit/toolchain.py sets its own.
#include <cstdio>

#include "xqa/toolchain.h"

namespace xqa {

Toolchain defaultToolchain() {
  const auto printWarnings = [](bool isWarning, const std::string& message) {
    if (isWarning) std::fprintf(stderr, "%s\n", message.c_str());
  };
  return {XQA_CUBIN_DIR, XQA_SOURCE_DIR, {XQA_NVRTC, "libnvrtc.so.13", "libnvrtc.so.12"}, printWarnings};
}

}  // namespace xqa
