// Cubins on disk: the one format of the precompiled set and of the JIT cache.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>

namespace xqa::detail {

struct Cubin {
  std::string image;
  std::string log;  // the compiler's, with registers and spills
};

// At most `limit` bytes; nothing if the file cannot be read.
std::optional<std::string> readFile(const std::filesystem::path& path, size_t limit = std::string::npos);

// Nothing if the file is missing, unreadable, damaged or renamed.
std::optional<Cubin> readCubin(const std::filesystem::path& path);

// A reader sees all of the file or none of it. Throws std::system_error.
void writeCubin(const std::filesystem::path& path, const Cubin& cubin, mode_t permissions);

}  // namespace xqa::detail
