#pragma once

#include <dlfcn.h>

#include <string>

namespace xqa::detail {

// A library opened at run time. It is never closed: CUDA's libraries keep threads and exit handlers.
class SharedLibrary {
 public:
  explicit SharedLibrary(const std::string& name) : handle_(dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL)) {
    if (handle_ == nullptr) error_ = dlerror();
  }

  explicit operator bool() const { return handle_ != nullptr; }
  const std::string& error() const { return error_; }

  // Null if the library or the symbol is missing.
  template <typename Function>
  Function* find(const char* symbol) const {
    return handle_ != nullptr ? reinterpret_cast<Function*>(dlsym(handle_, symbol)) : nullptr;
  }

 private:
  void* handle_;
  std::string error_;
};

}  // namespace xqa::detail
