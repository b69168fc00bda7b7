// Writes what --report asks for.
#pragma once

#include "machine/launch.h"

namespace ptxsim {

// Appends one line of JSON.
void appendReport(const std::string& path, const Launch& launch, const Counts& counts);

}  // namespace ptxsim
