#include "checks/traffic.h"

#include <algorithm>

namespace ptxsim {
namespace {

constexpr u32 kBanks = 32, kBankBytes = 4;

void keepDistinct(std::vector<u64>& values) {
  if (!std::is_sorted(values.begin(), values.end())) std::sort(values.begin(), values.end());
  values.erase(std::unique(values.begin(), values.end()), values.end());
}

}  // namespace

u64 Traffic::drain(std::vector<u64>& sectors, u32 block, bool writes) {
  if (sectors.empty()) return 0;
  keepDistinct(sectors);
  l2_.note(block, sectors, writes);
  const u64 bytes = sectors.size() * kSectorBytes;
  sectors.clear();
  return bytes;
}

void Traffic::noteGlobal(u64 address, u64 bytes, bool writes) {
  for (u64 sector = address / kSectorBytes; sector * kSectorBytes < address + bytes; ++sector) {
    (writes ? written_sectors_ : read_sectors_).push_back(sector);
  }
}

// The banks serve 128 bytes a pass: a whole warp of 4-byte accesses, half of 8-byte ones, or a quarter of 16-byte ones.
void Traffic::noteShared(int lane, u32 address, u32 bytes) {
  const u64 pass = lane * std::max(bytes, kBankBytes) / (kBanks * kBankBytes);
  for (u32 word = address / kBankBytes; word * kBankBytes < address + bytes; ++word) {
    shared_words_.push_back(pass << 32 | word);
  }
}

void Traffic::settle(Counts& counts, u32 block) {
  const u64 read = drain(read_sectors_, block, false);
  counts.global_read_bytes += read;
  counts.block_read_bytes[block] += read;
  counts.global_write_bytes += drain(written_sectors_, block, true);

  keepDistinct(shared_words_);
  for (size_t next = 0; next < shared_words_.size();) {
    std::array<u32, kBanks> words_in_bank = {};
    const u64 pass = shared_words_[next] >> 32;
    for (; next < shared_words_.size() && shared_words_[next] >> 32 == pass; ++next) {
      ++words_in_bank[shared_words_[next] % kBanks];
    }
    counts.shared_bank_conflicts += *std::max_element(words_in_bank.begin(), words_in_bank.end()) - 1;
  }
  shared_words_.clear();
}

}  // namespace ptxsim
