// Writes to the register file, and the values of the special registers.
#include "machine/machine.h"
#include "ptx/symbols.h"

namespace ptxsim {
namespace {

template <class T>
void blend(T* __restrict to, const T* __restrict from, Lanes lanes) {
  if (lanes == kAllLanes) {
    std::memcpy(to, from, sizeof(T) * kWarpSize);
    return;
  }
  for (T lane = 0; lane < kWarpSize; ++lane) to[lane] = (T{lanes} >> lane & 1) != 0 ? from[lane] : to[lane];
}

template <class T>
void broadcast(T* to, u64 value, Lanes lanes) {
  PerLane<T> values;
  values.fill(static_cast<T>(value));
  blend(to, values.data(), lanes);
}

u32 coordinate(u32 index, const Dim3& size, int axis) {
  for (int before = 0; before < axis; ++before) index /= size[before];
  return index % size[axis];
}

const Launch& launchOf(const Warp& warp) { return warp.block->grid->launch; }

struct Named {
  std::string_view name;
  decltype(SpecialRegister::value) value;
};

constexpr Named kSpecialRegisters[] = {
    {"%tid",
     [](const Warp& w, int lane, int axis) { return coordinate(w.index * kWarpSize + lane, launchOf(w).block, axis); }},
    {"%ntid", [](const Warp& w, int, int axis) { return launchOf(w).block[axis]; }},
    {"%ctaid", [](const Warp& w, int, int axis) { return coordinate(w.block->index, launchOf(w).grid, axis); }},
    {"%nctaid", [](const Warp& w, int, int axis) { return launchOf(w).grid[axis]; }},
    {"%laneid", [](const Warp&, int lane, int) -> u32 { return lane; }},
    {"%warpid", [](const Warp& w, int, int) -> u32 { return w.index; }},
    {"%smid", [](const Warp& w, int, int) { return w.block->index % launchOf(w).multiprocessors; }},
    {"%nsmid", [](const Warp& w, int, int) { return launchOf(w).multiprocessors; }},
    {"%lanemask_eq", [](const Warp&, int lane, int) { return only(lane); }},
    {"%lanemask_lt", [](const Warp&, int lane, int) -> u32 { return lowBits(lane); }},
    {"%lanemask_le", [](const Warp&, int lane, int) -> u32 { return lowBits(lane + 1); }},
    {"%lanemask_gt", [](const Warp&, int lane, int) -> u32 { return ~lowBits(lane + 1); }},
    {"%lanemask_ge", [](const Warp&, int lane, int) -> u32 { return ~lowBits(lane); }},
    {"%dynamic_smem_size", [](const Warp& w, int, int) { return launchOf(w).dynamic_shared_bytes; }},
    {"%cluster_ctarank", [](const Warp&, int, int) { return 0U; }},
    {"%cluster_nctarank", [](const Warp&, int, int) { return 1U; }},
};

}  // namespace

void Warp::write(Reg reg, const void* values, Lanes lanes) const {
  if (reg.bits > 32) {
    blend(row<u64>(reg), static_cast<const u64*>(values), lanes);
  } else {
    blend(row<u32>(reg), static_cast<const u32*>(values), lanes);
  }
}

void Warp::fill(Reg reg, u64 value, Lanes lanes) const {
  if (reg.bits == 1) {
    setPredicate(reg, static_cast<Lanes>(value), lanes);
  } else if (reg.bits > 32) {
    broadcast(row<u64>(reg), value, lanes);
  } else {
    broadcast(row<u32>(reg), value, lanes);
  }
}

std::optional<SpecialRegister> specialRegisterNamed(std::string_view name) {
  int axis = 0;
  if (name.size() > 2 && name[name.size() - 2] == '.' && name.back() >= 'x' && name.back() <= 'z') {
    axis = name.back() - 'x';
    name.remove_suffix(2);
  }
  for (const Named& special : kSpecialRegisters) {
    if (special.name == name) return SpecialRegister{{}, special.value, axis};
  }
  return std::nullopt;
}

}  // namespace ptxsim
