#include "cuda/nvrtc.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <stdexcept>
#include <vector>

#include "cuda/digest.h"
#include "cuda/shared_library.h"
#include "xqa/errors.h"

namespace xqa::detail {
namespace {

namespace fs = std::filesystem;

using Program = struct ProgramTag*;

// The file that the dynamic loader takes for a library name; empty if there is none.
std::string locate(const std::string& library) {
  if (library.find('/') != std::string::npos) return library;
  void* symbol = SharedLibrary(library).find<void>("nvrtcVersion");
  Dl_info info{};
  return symbol != nullptr && dladdr(symbol, &info) != 0 ? info.dli_fname : "";
}

// The size, and the start of the file, which holds the build id and the symbol table.
std::string identityOf(const std::string& path) {
  const std::optional<std::string> start = readFile(path, 16384);
  std::error_code error;
  return start ? Digest().add(std::to_string(fs::file_size(path, error))).add(*start).hex() : "";
}

}  // namespace

// Declared from NVIDIA's documentation. Every function but the last returns 0 on success.
struct Nvrtc::Api {
  template <typename Function>
  Function* need(const char* symbol) const {
    if (Function* function = library.find<Function>(symbol)) return function;
    throw UnsupportedError(library ? path + " has no " + symbol : library.error());
  }

  explicit Api(const std::string& file) : path(file), library(file) {
    check(need<int(int*, int*)>("nvrtcVersion")(&major, &minor));
    int count = 0;
    check(need<int(int*)>("nvrtcGetNumSupportedArchs")(&count));
    archs.resize(count);
    check(need<int(int*)>("nvrtcGetSupportedArchs")(archs.data()));
    // NVRTC opens this by name, and a wheel's folder is not on the loader's path.
    const SharedLibrary builtins(fs::path(path).replace_filename("libnvrtc-builtins.so." + version()));
  }

  std::string version() const { return std::to_string(major) + "." + std::to_string(minor); }

  void check(int result) const {
    if (result != 0) throw std::runtime_error(std::string("NVRTC failed: ") + errorString(result));
  }

  // Reads the log or the cubin.
  std::string output(Program program, const std::string& getter) const {
    size_t bytes = 0;
    check(need<int(Program, size_t*)>((getter + "Size").c_str())(program, &bytes));
    std::string text(bytes, '\0');
    check(need<int(Program, char*)>(getter.c_str())(program, text.data()));
    return text;
  }

  using Names = const char* const*;

  std::string path;
  SharedLibrary library;
  int major = 0, minor = 0;
  std::vector<int> archs;
  int (*createProgram)(Program*, const char*, const char*, int, Names,
                       Names) = need<int(Program*, const char*, const char*, int, Names, Names)>("nvrtcCreateProgram");
  int (*compileProgram)(Program, int, Names) = need<int(Program, int, Names)>("nvrtcCompileProgram");
  int (*destroyProgram)(Program*) = need<int(Program*)>("nvrtcDestroyProgram");
  const char* (*errorString)(int) = need<const char*(int)>("nvrtcGetErrorString");
};

const Nvrtc* Nvrtc::find(const std::string& library) {
  static std::mutex mutex;
  static auto& known = *new std::map<std::string, std::unique_ptr<Nvrtc>>;
  const std::lock_guard lock(mutex);
  if (known.count(library) == 0) {
    const std::string path = library.empty() ? "" : locate(library), identity = identityOf(path);
    known[library].reset(identity.empty() ? nullptr : new Nvrtc(path, identity));
  }
  return known[library].get();
}

Nvrtc::Nvrtc(std::string path, std::string identity) : path_(std::move(path)), identity_(std::move(identity)) {
  const std::string name = fs::path(path_).filename();
  const size_t suffix = name.find(".so.");
  major_ = suffix != std::string::npos ? static_cast<int>(std::strtol(&name[suffix + 4], nullptr, 10)) : api().major;
}

Nvrtc::~Nvrtc() = default;

const Nvrtc::Api& Nvrtc::api() const {
  const std::lock_guard lock(mutex_);
  if (!api_) api_ = std::make_unique<Api>(path_);
  return *api_;
}

std::string Nvrtc::version() const { return api().version(); }

bool Nvrtc::supports(int arch) const { return std::count(api().archs.begin(), api().archs.end(), arch) != 0; }

Cubin Nvrtc::compile(const KernelSpec& spec, const ActiveToolchain::Headers& headers) const {
  const Api& nvrtc = api();
  std::vector<const char*> names, texts, options;
  for (const auto& [name, text] : headers) {
    names.push_back(name.c_str());
    texts.push_back(text.c_str());
  }
  const std::vector<std::string> optionStrings = compileOptions(spec);
  options.reserve(optionStrings.size() + 1);
  for (const std::string& option : optionStrings) options.push_back(option.c_str());
  // NVRTC's own cache would initialise the driver, after which a process may not fork, and would drop the log.
  if (std::pair(nvrtc.major, nvrtc.minor) >= std::pair(12, 9)) options.push_back("--no-cache");

  const std::string source = spec.source(), fileName = spec.name() + ".cu";
  Program program = nullptr;
  nvrtc.check(nvrtc.createProgram(&program, source.c_str(), fileName.c_str(), static_cast<int>(names.size()),
                                  texts.data(), names.data()));
  const std::unique_ptr<Program, int (*)(Program*)> owner(&program, nvrtc.destroyProgram);

  const int result = nvrtc.compileProgram(program, static_cast<int>(options.size()), options.data());
  std::string log = nvrtc.output(program, "nvrtcGetProgramLog");
  log.erase(std::remove(log.begin(), log.end(), '\0'), log.end());
  if (result != 0) {
    throw std::runtime_error("NVRTC " + version() + " cannot compile " + spec.name() + " for " + spec.target() + " (" +
                             nvrtc.errorString(result) + "):\n" + log);
  }
  return {nvrtc.output(program, "nvrtcGetCUBIN"), log};
}

}  // namespace xqa::detail
