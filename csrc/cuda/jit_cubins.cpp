#include "cuda/jit_cubins.h"

#include <sys/stat.h>

#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>

#include "cuda/active_toolchain.h"
#include "cuda/digest.h"
#include "cuda/driver.h"
#include "cuda/nvrtc.h"
#include "xqa/errors.h"

namespace xqa::detail {
namespace {

namespace fs = std::filesystem;

// What the process remembers in place of a cache that does not work.
struct Memory {
  std::mutex mutex;
  std::map<fs::path, Cubin> unstored;
  std::set<fs::path> troubledDirs;
};

Memory& memory() {
  static auto* const instance = new Memory;
  return *instance;
}

fs::path pathFromEnvironment(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : "";
}

bool isPresent(const fs::path& path) {
  std::error_code error;
  return fs::exists(path, error);
}

// A cache entry: no part of its name or contents depends on where the cache is.
struct Entry {
  const Nvrtc* nvrtc;
  fs::path dir;
  std::string name;

  fs::path path() const { return dir / name; }
  bool isOnDisk() const { return !dir.empty() && isPresent(path()); }
};

std::string installHint(int cudaMajor) {
  return cudaMajor == 12 ? "pip install --upgrade nvidia-cuda-nvrtc-cu12" : "pip install --upgrade nvidia-cuda-nvrtc";
}

// The entry of the first NVRTC that can build the spec for this driver.
Entry chooseEntry(const ActiveToolchain& toolchain, const KernelSpec& spec, int cudaMajor) {
  const std::string key = toolchain.keyOf(spec);
  std::string obstacles;
  for (const std::string& library : toolchain.settings.nvrtcLibraries) {
    try {
      const Nvrtc* nvrtc = Nvrtc::find(library);
      if (nvrtc == nullptr) continue;
      if (nvrtc->major() > cudaMajor) {
        throw UnsupportedError("NVRTC " + std::to_string(nvrtc->major()) + " needs " + driverFor(nvrtc->major()));
      }
      const std::string digest = Digest().add(key).add(nvrtc->identity()).hex();
      Entry entry{nvrtc, jitCacheDir(), spec.name() + "." + spec.target() + "." + digest + ".cubin"};
      if (entry.isOnDisk() || nvrtc->supports(spec.arch)) return entry;
      throw UnsupportedError("NVRTC " + nvrtc->version() + " does not know " + spec.target());
    } catch (const UnsupportedError& error) {
      if (obstacles.find(error.what()) == std::string::npos) obstacles.append(error.what()).append("; ");
    }
  }
  if (obstacles.empty()) throw UnsupportedError("NVRTC is not installed: " + installHint(cudaMajor));
  throw UnsupportedError(obstacles + "for an NVRTC that serves: " + installHint(cudaMajor));
}

void makePrivateDirs(const fs::path& dir) {
  if (dir.empty() || isPresent(dir)) return;
  if (dir.has_relative_path()) makePrivateDirs(dir.parent_path());
  if (mkdir(dir.c_str(), S_IRWXU) != 0 && errno != EEXIST) throw std::system_error(errno, std::generic_category());
}

// Returns why it could not, or nothing.
std::string store(const Entry& entry, const Cubin& cubin) {
  if (entry.dir.empty()) return "none of XQA_CACHE_DIR, XDG_CACHE_HOME and HOME is set";
  try {
    makePrivateDirs(entry.dir);
    writeCubin(entry.path(), cubin, S_IRUSR | S_IWUSR);
    return "";
  } catch (const std::system_error& error) {
    return "cannot write to " + entry.dir.string() + " (" + error.code().message() + ")";
  }
}

std::optional<Cubin> recall(const Entry& entry) {
  const std::lock_guard lock(memory().mutex);
  const auto found = memory().unstored.find(entry.path());
  return found != memory().unstored.end() ? std::optional(found->second) : std::nullopt;
}

void remember(const Entry& entry, const Cubin& cubin) {
  const std::lock_guard lock(memory().mutex);
  memory().unstored.emplace(entry.path(), cubin);
}

bool isFirstTrouble(const Entry& entry) {
  const std::lock_guard lock(memory().mutex);
  return memory().troubledDirs.insert(entry.dir).second;
}

Cubin compileAndLog(const ActiveToolchain& toolchain, const Nvrtc& nvrtc, const KernelSpec& spec) {
  using namespace std::chrono;
  const auto start = steady_clock::now();
  Cubin cubin = nvrtc.compile(spec, toolchain.headers());
  const auto elapsed = duration_cast<milliseconds>(steady_clock::now() - start);
  toolchain.log(false, "compiled " + spec.name() + " for " + spec.target() + " with NVRTC " + nvrtc.version() + " in " +
                           std::to_string(elapsed.count()) + " ms");
  return cubin;
}

class JitCubins final : public CubinSource {
 public:
  int archFor(int deviceArch) const override { return deviceArch; }

  void require(const KernelSpec& spec, int cudaMajor) const override {
    chooseEntry(*ActiveToolchain::get(), spec, cudaMajor);
  }

  Cubin fetch(const KernelSpec& spec, int cudaMajor) const override { return jitCompile(spec, cudaMajor).cubin; }
};

}  // namespace

const CubinSource& jitCubins() {
  static const auto* const source = new JitCubins;
  return *source;
}

fs::path jitCacheDir() {
  if (fs::path dir = pathFromEnvironment("XQA_CACHE_DIR"); !dir.empty()) return dir;
  if (const fs::path base = pathFromEnvironment("XDG_CACHE_HOME"); base.is_absolute()) return base / "xqa";
  if (const fs::path home = pathFromEnvironment("HOME"); !home.empty()) return home / ".cache" / "xqa";
  return {};
}

// Processes take no lock, so none can hang another: those that miss together all compile, and the last rename wins.
JitResult jitCompile(const KernelSpec& spec, int cudaMajor) {
  const auto toolchain = ActiveToolchain::get();
  const Entry entry = chooseEntry(*toolchain, spec, cudaMajor);
  const bool wasOnDisk = entry.isOnDisk();
  if (wasOnDisk) {
    if (std::optional<Cubin> cached = readCubin(entry.path())) return {std::move(*cached), false, ""};
  }

  std::optional<Cubin> remembered = recall(entry);
  JitResult result;
  result.compiled = !remembered;
  result.cubin = remembered ? std::move(*remembered) : compileAndLog(*toolchain, *entry.nvrtc, spec);
  result.notStored = store(entry, result.cubin);

  if (!result.notStored.empty()) {
    remember(entry, result.cubin);
    if (isFirstTrouble(entry)) {
      toolchain->log(true, "xqa's JIT cache stays in memory: " + result.notStored +
                               ". Set XQA_CACHE_DIR to a writable folder to keep kernels between runs.");
    }
  } else if (wasOnDisk && isFirstTrouble(entry)) {
    toolchain->log(true, "xqa's JIT cache had a damaged entry, which is compiled again: " + entry.path().string());
  }
  return result;
}

}  // namespace xqa::detail
