#include "driver/report.h"

#include <cstdio>

namespace ptxsim {
namespace {

template <class Numbers>
std::string jsonList(const Numbers& numbers) {
  std::string text;
  for (const u64 number : numbers) text += (text.empty() ? "" : ", ") + std::to_string(number);
  return "[" + text + "]";
}

using Fields = std::vector<std::pair<std::string, std::string>>;

std::string jsonObject(const Fields& fields) {
  std::string text;
  for (const auto& [name, value] : fields)
    text.append(text.empty() ? "\"" : ", \"").append(name).append("\": ").append(value);
  return "{" + text + "}";
}

std::string jsonOf(const Launch& launch, const Counts& counts) {
  using std::to_string;
  const Kernel& kernel = *launch.kernel;
  const std::optional<Progress>& start = counts.before_first_copy;
  const std::optional<u32>& after_dependency = counts.round_trips_after_dependency;
  Fields opcodes;
  for (size_t i = 0; i < counts.opcodes.size(); ++i) {
    if (counts.opcodes[i] != 0) opcodes.emplace_back(kernel.mnemonics[i], to_string(counts.opcodes[i]));
  }
  return jsonObject({
      {"kernel", '"' + kernel.name + '"'},
      {"grid", jsonList(launch.grid)},
      {"block", jsonList(launch.block)},
      {"shared_bytes", to_string(kernel.staticSharedBytes() + launch.dynamic_shared_bytes)},
      {"warp_instructions", to_string(counts.warp_instructions)},
      {"opcodes", jsonObject(opcodes)},
      {"global_read_bytes", to_string(counts.global_read_bytes)},
      {"global_write_bytes", to_string(counts.global_write_bytes)},
      {"l2_missed_bytes", to_string(counts.l2_missed_bytes)},
      {"shared_bank_conflicts", to_string(counts.shared_bank_conflicts)},
      {"round_trips", to_string(counts.round_trips)},
      {"round_trips_after_dependency", after_dependency ? to_string(*after_dependency) : "null"},
      {"round_trips_before_first_copy", start ? to_string(start->round_trips) : "null"},
      {"instructions_before_first_copy", start ? to_string(start->instructions) : "null"},
      {"block_read_bytes", jsonList(counts.block_read_bytes)},
      {"block_copied_bytes", jsonList(counts.block_copied_bytes)},
      {"block_warp_instructions", jsonList(counts.block_warp_instructions)},
  });
}

}  // namespace

void appendReport(const std::string& path, const Launch& launch, const Counts& counts) {
  const std::string line = jsonOf(launch, counts) + "\n";
  // One unbuffered append keeps lines whole when several processes share the file.
  std::FILE* file = std::fopen(path.c_str(), "a");
  if (file == nullptr) fail(Result::kInvalidValue, "cannot write the report %s", path.c_str());
  std::setvbuf(file, nullptr, _IONBF, 0);
  std::fwrite(line.data(), 1, line.size(), file);
  std::fclose(file);
}

}  // namespace ptxsim
