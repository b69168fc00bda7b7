// A file is the image, a NUL, the log and a checksum. The image comes first so that cuobjdump reads the file as it is.
#include "cuda/cubin_file.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <system_error>

#include "cuda/digest.h"

namespace xqa::detail {
namespace {

namespace fs = std::filesystem;

std::string checksumOf(const fs::path& path, std::string_view body) {
  return Digest().add(path.filename().native()).add(body).hex();
}

bool writeAll(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) bytes.remove_prefix(written);
  }
  return true;
}

}  // namespace

std::optional<std::string> readFile(const fs::path& path, size_t limit) {
  std::error_code error;
  const size_t size = fs::file_size(path, error);
  if (error) return std::nullopt;
  std::string bytes(std::min(size, limit), '\0');
  if (!std::ifstream(path, std::ios::binary).read(bytes.data(), bytes.size())) return std::nullopt;
  return bytes;
}

std::optional<Cubin> readCubin(const fs::path& path) {
  const std::optional<std::string> file = readFile(path);
  if (!file || file->size() <= Digest::kHexDigits) return std::nullopt;
  const std::string_view body(file->data(), file->size() - Digest::kHexDigits);
  if (file->substr(body.size()) != checksumOf(path, body)) return std::nullopt;
  const size_t imageBytes = body.rfind('\0');
  return Cubin{std::string(body.substr(0, imageBytes)), std::string(body.substr(imageBytes + 1))};
}

void writeCubin(const fs::path& path, const Cubin& cubin, mode_t permissions) {
  std::string file = cubin.image + '\0' + cubin.log;
  file += checksumOf(path, file);

  std::string partial = path.native() + ".XXXXXX";
  const int descriptor = mkstemp(partial.data());
  if (descriptor < 0) throw std::system_error(errno, std::generic_category());
  fchmod(descriptor, permissions);  // some network file systems have none, and the file is good all the same

  // No fsync: what a power cut leaves fails its checksum, and is compiled again.
  int error = writeAll(descriptor, file) ? 0 : errno;
  if (close(descriptor) != 0 && error == 0) error = errno;
  if (error == 0 && std::rename(partial.c_str(), path.c_str()) != 0) error = errno;
  if (error != 0) {
    unlink(partial.c_str());
    throw std::system_error(error, std::generic_category());
  }
}

}  // namespace xqa::detail
