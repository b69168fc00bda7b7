#include "call/job.h"

#include <algorithm>

#include "call/arguments.h"

namespace xqa::detail {

std::string obstacleTo(const Capabilities& capabilities, const Call& call) {
  const Problem& problem = call.problem;
  const auto& types = capabilities.queryTypes;
  if (call.params.kernelType && !capabilities.hasKernelTypes) return "kernel_type names a CUDA kernel";
  if (Int64{problem.tokens} * problem.heads > capabilities.maxQueryVectors) {
    return "it takes at most " + std::to_string(capabilities.maxQueryVectors) + " query vectors in one call";
  }
  if (!problem.attends) return "";
  if (std::find(types.begin(), types.end(), call.params.q.dtype) == types.end()) {
    std::string names;
    for (const DataType type : types) names.append(names.empty() ? "" : " or ").append(nameOf(type));
    return "it takes " + names + " queries";
  }
  if (problem.dim % capabilities.dimMultiple != 0 || problem.valueDim % capabilities.dimMultiple != 0) {
    return "it takes head dims that are multiples of " + std::to_string(capabilities.dimMultiple);
  }
  return "";
}

}  // namespace xqa::detail
