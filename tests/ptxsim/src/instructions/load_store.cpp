// Loads, stores, atomics and fences.
#include <algorithm>

#include "instructions/numbers.h"

namespace ptxsim {
namespace {

// What .relaxed, .acquire, .release and a scope make of an access.
struct Semantics {
  bool strong = false, acquires = false, releases = false, gpu_scope = true;

  static Semantics take(Decoder& d, bool atomic) {
    enum { kAcquire = 2, kRelease, kBoth };
    const int order = d.takeOneOf({"volatile", "relaxed", "acquire", "release", "acq_rel"});
    const int scope = d.takeOneOf({"cta", "cluster", "gpu", "sys"});
    d.take("weak");
    return {atomic || order >= 0, order == kAcquire || order == kBoth, order >= kRelease, scope < 0 || scope > 1};
  }

  u8 kind() const { return strong ? Access::kStrong | (gpu_scope ? Access::kGpuScope : 0) : 0; }

  void noteRead(Warp& warp, Lanes lanes, u64 generic_address) const {
    const auto& flags = warp.block->grid->flags;
    const auto flag = flags.find(generic_address);
    if (flag != flags.end())
      warp.order.strongRead(lanes, crossesBlocks(generic_address), warp.block->index, flag->second);
  }

  void noteWrite(Warp& warp, int lane, u64 generic_address) const {
    Grid& grid = *warp.block->grid;
    warp.order.strongWrite(lane, crossesBlocks(generic_address), warp.block->index, grid.flags[generic_address],
                           grid.publications);
  }

  bool crossesBlocks(u64 generic_address) const {
    return gpu_scope && spaceOfGeneric(generic_address) == Space::kGlobal;
  }
};

void skipCacheHints(Decoder& d) {
  d.takeOneOf({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  d.takeOneOf({"L1::evict_normal", "L1::evict_unchanged", "L1::evict_first", "L1::evict_last", "L1::no_allocate"});
  d.takeOneOf({"L2::evict_normal", "L2::evict_first", "L2::evict_last"});
  d.takeOneOf({"L2::64B", "L2::128B", "L2::256B"});
}

int takeVectorLength(Decoder& d) { return 1 << (d.takeOneOf({"v2", "v4", "v8"}) + 1); }

u64 loadElement(const u8* memory, Type type) {
  const u64 value = type.bits == 32   ? *reinterpret_cast<const u32*>(memory)
                    : type.bits == 64 ? *reinterpret_cast<const u64*>(memory)
                    : type.bits == 16 ? *reinterpret_cast<const u16*>(memory)
                                      : *memory;
  const int spare = type.isSigned() ? 64 - type.bits : 0;
  return static_cast<s64>(value << spare) >> spare;
}

// Whether all of `lanes` name the same bytes. Equal local addresses do not.
bool isBroadcast(const Warp& warp, const Address& address, Lanes lanes) {
  const int first = firstLane(lanes);
  return (lanes & ~lanesLike(warp, address.base, first)) == 0 &&
         spaceOfGeneric(toGeneric(address.space, addressOf(warp, address, first))) != Space::kLocal;
}

void load(Decoder& d) {
  const Semantics semantics = Semantics::take(d, false);
  const u8 kind = semantics.kind() | (d.take("nc") ? Access::kNonCoherent : 0);
  skipCacheHints(d);
  const Type type = d.type();
  const Regs to = d.targets(type, takeVectorLength(d), Decoder::kOrWider);
  const Address from = d.address(d.space());
  skipCachePolicy(d);
  d.emit([=](Warp& warp, Lanes lanes) {
    const u32 size = type.bits / 8;
    const auto read = [&](int lane, Lanes readers) {
      const u64 address = addressOf(warp, from, lane);
      if (semantics.strong) semantics.noteRead(warp, readers, toGeneric(from.space, address));
      return touch(warp, lane, from.space, address, size * to.count, warp.access(kind, readers));
    };
    if (isBroadcast(warp, from, lanes)) {
      const u8* memory = read(firstLane(lanes), lanes);
      for (int i = 0; i < to.count; ++i) warp.fill(to[i], loadElement(memory + i * size, type), lanes);
    } else {
      for (const int lane : EachLane{lanes}) {
        const u8* memory = read(lane, only(lane));
        for (int i = 0; i < to.count; ++i) warp.set(to[i], lane, loadElement(memory + i * size, type));
      }
    }
    if (semantics.acquires) warp.order.acquireFence(lanes, semantics.gpu_scope);
    // It may be polling for another lane's write.
    return Step{Step::kYield, semantics.strong ? lanes : 0};
  });
}

void overwrite(Warp& warp, u8* memory, const void* value, size_t bytes) {
  if (std::memcmp(memory, value, bytes) == 0) return;
  std::memcpy(memory, value, bytes);
  ++warp.block->effects;
}

void store(Decoder& d) {
  const Semantics semantics = Semantics::take(d, false);
  skipCacheHints(d);
  const Type type = d.type();
  const Address to = d.address(d.space());
  const Regs from = d.sources(type, takeVectorLength(d), Decoder::kOrWider);
  skipCachePolicy(d);
  d.emit([=](Warp& warp, Lanes lanes) {
    const u32 size = type.bits / 8, bytes = size * from.count;
    if (semantics.releases) warp.order.releaseFence(lanes, semantics.gpu_scope);
    for (const int lane : EachLane{lanes}) {
      u8 data[8 * sizeof(u64)];
      for (int i = 0; i < from.count; ++i) {
        const u64 value = warp.get(from[i], lane);
        std::memcpy(data + i * size, &value, sizeof value);
      }
      const u64 address = addressOf(warp, to, lane);
      const Access access = warp.access(semantics.kind() | Access::kWrite, only(lane));
      overwrite(warp, touch(warp, lane, to.space, address, bytes, access, semantics.strong ? nullptr : data), data,
                bytes);
      if (semantics.strong) semantics.noteWrite(warp, lane, toGeneric(to.space, address));
    }
  });
}

enum class Atomic { kAdd, kAnd, kOr, kXor, kExchange, kCompareAndSwap, kIncrement, kDecrement, kMin, kMax };

u64 applyAtomic(Atomic operation, Type type, u64 old, u64 b, u64 c) {
  const bool less = type.isSigned() ? static_cast<s64>(old) < static_cast<s64>(b) : old < b;
  switch (operation) {
    case Atomic::kAdd:
      if (!type.isFloat()) return old + b;
      if (type.bits == 64) return bitCast<u64>(bitCast<double>(old) + bitCast<double>(b));
      return bitCast<u32>(bitCast<float>(static_cast<u32>(old)) + bitCast<float>(static_cast<u32>(b)));
    case Atomic::kAnd:
      return old & b;
    case Atomic::kOr:
      return old | b;
    case Atomic::kXor:
      return old ^ b;
    case Atomic::kExchange:
      return b;
    case Atomic::kCompareAndSwap:
      return old == b ? c : old;
    case Atomic::kIncrement:
      return less ? old + 1 : 0;
    case Atomic::kDecrement:
      return old == 0 || old > b ? b : old - 1;
    case Atomic::kMin:
      return less ? old : b;
    default:
      return less ? b : old;
  }
}

void atomic(Decoder& d) {
  const bool returns = d.opcode() == "atom";
  const Semantics semantics = Semantics::take(d, true);
  const auto operation =
      static_cast<Atomic>(d.needOneOf({"add", "and", "or", "xor", "exch", "cas", "inc", "dec", "min", "max"}));
  const Type type = d.type();
  if (type.isFloat() && (type.partBits() < 32 || operation != Atomic::kAdd)) Decoder::unsupported("this float atomic");
  const Reg to = returns ? d.target(type) : Reg{};
  const Address place = d.address(d.space());
  const Reg b = d.source(type), c = operation == Atomic::kCompareAndSwap ? d.source(type) : b;
  skipCachePolicy(d);
  d.emit([=](Warp& warp, Lanes lanes) {
    if (semantics.releases) warp.order.releaseFence(lanes, semantics.gpu_scope);
    Integers operands;
    readIntegers(warp, b, type, operands);
    for (const int lane : EachLane{lanes}) {
      const u64 address = addressOf(warp, place, lane);
      const Access access = warp.access(semantics.kind() | Access::kWrite, only(lane));
      u8* memory = touch(warp, lane, place.space, address, type.bits / 8, access);
      const u64 old = loadElement(memory, type),
                value = applyAtomic(operation, type, old, operands[lane], warp.get(c, lane));
      overwrite(warp, memory, &value, type.bits / 8);
      // The manual says that red's read cannot start an acquire pattern.
      if (returns) {
        warp.set(to, lane, old);
        semantics.noteRead(warp, only(lane), toGeneric(place.space, address));
      }
      semantics.noteWrite(warp, lane, toGeneric(place.space, address));
    }
    if (semantics.acquires) warp.order.acquireFence(lanes, semantics.gpu_scope);
    return Step{Step::kYield, lanes};
  });
}

void fence(Decoder& d) {
  if (d.take("proxy")) {
    d.need("async");
    const Space space = d.space();
    d.emit([=](Warp& warp, Lanes lanes) {
      warp.order.proxyFence(lanes, space != Space::kGlobal, space != Space::kShared);
    });
  } else if (d.take("mbarrier_init")) {
    // It orders the initialisation for a cluster's other blocks, and there are none.
    d.need("release");
    d.need("cluster");
    d.emitNothing();
  } else {
    enum { kAcquire, kRelease };
    const int order = d.takeOneOf({"acquire", "release", "acq_rel", "sc"});
    const bool gpu_scope = d.needOneOf({"cta", "cluster", "gpu", "gl", "sys"}) > 1;
    d.emit([=](Warp& warp, Lanes lanes) {
      if (order != kRelease) warp.order.acquireFence(lanes, gpu_scope);
      if (order != kAcquire) warp.order.releaseFence(lanes, gpu_scope);
    });
  }
}

// Prefetching an invalid address is no error.
void prefetch(Decoder& d) {
  d.needOneOf({"L1", "L2", "L2::evict_last", "L2::evict_normal", "tensormap"});
  d.address(d.space());
  d.emitNothing();
}

void createPolicy(Decoder& d) {
  d.need("fractional");
  d.needOneOf({"L2::evict_last", "L2::evict_normal", "L2::evict_first", "L2::evict_unchanged"});
  d.takeOneOf({"L2::evict_first", "L2::evict_unchanged"});
  d.need("b64");
  const Reg to = d.target(kB64);
  if (d.hasOperand()) d.source(kF32);
  d.emit([=](Warp& warp, Lanes lanes) { warp.fill(to, 0, lanes); });
}

}  // namespace

void skipCachePolicy(Decoder& d) {
  if (d.take("L2::cache_hint")) d.source(kB64);
}

u32 sharedAddressOf(const Warp& warp, const Address& address, int lane) {
  const u64 generic = toGeneric(address.space, addressOf(warp, address, lane));
  if (address.space != Space::kShared && spaceOfGeneric(generic) != Space::kShared) {
    fail(Result::kIllegalAddress, "out of bounds: lane %d's address 0x%lx is not in shared memory", lane, generic);
  }
  return fromGeneric(Space::kShared, generic);
}

bool decodeLoadStore(Decoder& d) {
  const std::string_view opcode = d.opcode();
  if (opcode == "ld" || opcode == "ldu") {
    load(d);
  } else if (opcode == "st") {
    store(d);
  } else if (opcode == "atom" || opcode == "red") {
    atomic(d);
  } else if (opcode == "fence" || opcode == "membar") {
    fence(d);
  } else if (opcode == "prefetch" || opcode == "prefetchu") {
    prefetch(d);
  } else if (opcode == "createpolicy") {
    createPolicy(d);
  } else {
    return false;
  }
  return true;
}

}  // namespace ptxsim
