#include "driver/line_table.h"

#include <algorithm>

namespace ptxsim {
namespace {

// Reads zeros once it runs out.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}
  bool done() const { return rest_.empty(); }

  std::string_view bytes(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  u64 fixed(size_t count) {
    u64 value = 0;
    bytes(count).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  s64 varint(bool is_signed = false) {
    u64 value = 0, byte = 0;
    u32 shift = 0;
    do {
      byte = fixed(1);
      value |= (byte & 0x7F) << shift % 64;
      shift += 7;
    } while ((byte & 0x80) != 0);
    return static_cast<s64>(is_signed && (byte & 0x40) != 0 ? value | ~lowBits(shift) : value);
  }

  std::string_view text() {
    const std::string_view taken = bytes(rest_.find('\0'));
    bytes(1);
    return taken;
  }

 private:
  std::string_view rest_;
};

enum Opcode { kExtended, kCopy, kAdvancePc, kAdvanceLine, kSetFile, kConstAddPc = 8, kFixedAdvancePc };
enum ExtendedOpcode { kEndSequence = 1, kSetAddress };

void decodeUnit(Reader unit, size_t& sequence, std::vector<LineRow>& rows) {
  unit.fixed(2);
  Reader header(unit.bytes(unit.fixed(4)));
  const u64 step = header.fixed(1);
  header.fixed(1);
  const s64 line_base = static_cast<s64>(header.fixed(1) ^ 0x80) - 0x80;
  const u64 line_range = std::max<u64>(header.fixed(1), 1), first_special = header.fixed(1);
  const std::string_view operand_counts = header.bytes(first_special - 1);
  while (!header.text().empty()) continue;
  std::vector<std::string_view> files(1);
  for (std::string_view file = header.text(); !file.empty(); file = header.text()) {
    files.push_back(file);
    for (int field = 0; field < 3; ++field) header.varint();
  }

  u64 address = 0, file = 1;
  s64 line = 1;
  const auto emit = [&] { rows.push_back({sequence, address, files[file < files.size() ? file : 0], line}); };
  while (!unit.done()) {
    const u64 opcode = unit.fixed(1);
    if (opcode >= first_special) {
      address += (opcode - first_special) / line_range * step;
      line += line_base + static_cast<s64>((opcode - first_special) % line_range);
      emit();
      continue;
    }
    switch (opcode) {
      case kCopy:
        emit();
        break;
      case kAdvancePc:
        address += unit.varint() * step;
        break;
      case kAdvanceLine:
        line += unit.varint(true);
        break;
      case kSetFile:
        file = unit.varint();
        break;
      case kConstAddPc:
        address += (255 - first_special) / line_range * step;
        break;
      case kFixedAdvancePc:
        address += unit.fixed(2);
        break;
      case kExtended: {
        Reader extended(unit.bytes(unit.varint()));
        const u64 kind = extended.fixed(1);
        if (kind == kSetAddress) address = extended.fixed(8);
        if (kind == kEndSequence) ++sequence, address = 0, file = 1, line = 1;
        break;
      }
      default:
        for (char left = operand_counts[opcode - 1]; left > 0; --left) unit.varint();
    }
  }
}

}  // namespace

std::vector<LineRow> decodeLineTable(std::string_view program) {
  std::vector<LineRow> rows;
  size_t sequence = 0;
  for (Reader reader(program); !reader.done();) decodeUnit(Reader(reader.bytes(reader.fixed(4))), sequence, rows);
  return rows;
}

}  // namespace ptxsim
