#include "driver/cubin.h"

#include <elf.h>

#include <algorithm>

#include "driver/line_table.h"

namespace ptxsim {
namespace {

template <class T>
T readAt(std::string_view bytes, size_t offset) {
  T value = {};
  if (offset < bytes.size()) bytes.copy(reinterpret_cast<char*>(&value), sizeof value, offset);
  return value;
}

class Elf {
 public:
  explicit Elf(const void* image) : image_(static_cast<const char*>(image)) {
    std::memcpy(&header, image, sizeof header);
    if (header.e_machine != EM_CUDA || header.e_shentsize != sizeof(Elf64_Shdr) ||
        header.e_shstrndx >= header.e_shnum) {
      fail(Result::kInvalidImage, "the image is no cubin");
    }
    sections_.resize(header.e_shnum);
    std::memcpy(sections_.data(), image_ + header.e_shoff, sections_.size() * sizeof(Elf64_Shdr));
  }

  // Empty if there is none.
  std::string_view section(std::string_view name) const {
    for (const Elf64_Shdr& section : sections_) {
      if (name == image_ + sections_[header.e_shstrndx].sh_offset + section.sh_name) {
        return {image_ + section.sh_offset, section.sh_size};
      }
    }
    return {};
  }

  // The symbols that a section's relocations name, in the order of their places.
  std::vector<u32> relocationSymbols(const std::string& name) const {
    std::vector<std::pair<u64, u32>> places;
    for (const auto& [prefix, size] : {std::pair{".rel", sizeof(Elf64_Rel)}, std::pair{".rela", sizeof(Elf64_Rela)}}) {
      const std::string_view entries = section(prefix + name);
      for (size_t offset = 0; offset < entries.size(); offset += size) {
        const auto entry = readAt<Elf64_Rel>(entries, offset);
        places.emplace_back(entry.r_offset, ELF64_R_SYM(entry.r_info));
      }
    }
    std::sort(places.begin(), places.end());
    std::vector<u32> symbols;
    symbols.reserve(places.size());
    for (const auto& place : places) symbols.push_back(place.second);
    return symbols;
  }

  Elf64_Ehdr header;

 private:
  const char* image_;
  std::vector<Elf64_Shdr> sections_;
};

}  // namespace

bool Cubin::isCubin(const void* image) { return std::strncmp(static_cast<const char*>(image), ELFMAG, SELFMAG) == 0; }

Cubin::Cubin(const void* image) {
  const Elf elf(image);
  architecture_ = static_cast<int>(elf.header.e_flags >> (elf.header.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0) & 0xFF);
  ptx_ = elf.section(".nv_debug_ptx_txt");
  std::replace(ptx_.begin(), ptx_.end(), '\0', '\n');
  attributes_ = elf.section(".nv.info");
  source_lines_ = {std::string(elf.section(".debug_line")), elf.relocationSymbols(".debug_line")};
  ptx_lines_ = {std::string(elf.section(".nv_debug_line_sass")), elf.relocationSymbols(".nv_debug_line_sass")};
  const std::string_view symbols = elf.section(".symtab"), names = elf.section(".strtab");
  for (size_t offset = 0; offset < symbols.size(); offset += sizeof(Elf64_Sym)) {
    const std::string_view name =
        names.substr(std::min<size_t>(readAt<Elf64_Sym>(symbols, offset).st_name, names.size()));
    symbols_.emplace_back(name.substr(0, name.find('\0')));
  }
}

u32 Cubin::registersPerThread(std::string_view kernel) const {
  struct Attribute {
    u8 form, kind;
    u16 bytes;
    u32 symbol, value;
  };
  constexpr u8 kSizedForm = 4, kRegisterCount = 0x2F;
  for (size_t offset = 0; offset < attributes_.size();) {
    const auto attribute = readAt<Attribute>(attributes_, offset);
    if (attribute.kind == kRegisterCount && attribute.symbol < symbols_.size() &&
        symbols_[attribute.symbol] == kernel) {
      return attribute.value;
    }
    offset += 4 + (attribute.form == kSizedForm ? attribute.bytes : 0);
  }
  return 0;
}

// The embedded PTX has lost its .loc directives, so the way leads through the machine code's addresses.
std::string Cubin::sourceLine(std::string_view kernel, int ptx_line) const {
  const auto rowsOfKernel = [&](const LineTable& table) {
    std::vector<LineRow> rows;
    for (const LineRow& row : decodeLineTable(table.program)) {
      if (row.sequence >= table.sequence_symbols.size()) continue;
      const u32 symbol = table.sequence_symbols[row.sequence];
      if (symbol < symbols_.size() && symbols_[symbol] == kernel) rows.push_back(row);
    }
    return rows;
  };
  const std::vector<LineRow> ptx_rows = rowsOfKernel(ptx_lines_), source_rows = rowsOfKernel(source_lines_);
  const LineRow* code = nullptr;
  for (const LineRow& row : ptx_rows) {
    if (row.line <= ptx_line && (code == nullptr || row.line >= code->line)) code = &row;
  }
  const LineRow* source = nullptr;
  for (const LineRow& row : source_rows) {
    if (code != nullptr && row.address <= code->address) source = &row;
  }
  if (source == nullptr) return {};
  return format("%s%s:%ld", code->line == ptx_line ? "" : "near ", std::string(source->file).c_str(), source->line);
}

}  // namespace ptxsim
