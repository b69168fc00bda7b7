#pragma once

#include <stdexcept>

namespace xqa {

// A wrong argument, named in the message as Python spells it. Nothing has been written.
struct ArgumentError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// An argument of the wrong data type.
struct ArgumentTypeError : ArgumentError {
  using ArgumentError::ArgumentError;
};

// The call is valid, but the implementation asked for cannot serve it here. Nothing has been written.
struct UnsupportedError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace xqa
