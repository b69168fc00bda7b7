// The two KV caches. Every dimension but the last may have any stride.
#pragma once

#include <optional>

#include "xqa/tensor.h"

namespace xqa {

enum class KVLayout {
  kHND,  // [rows, kv_heads, slots, dim]
  kNHD,  // [rows, slots, kv_heads, dim]
};

// Stored value x scale = real value.
struct KVScale {
  float value = 1;
  TensorView tensor;  // float32 [1], [kv_heads] or [kv_heads, dim]; read at launch, in place of `value`
};

struct KVCache {
  KVCache(const TensorView& k, const TensorView& v, KVLayout layout) : k(k), v(v), layout(layout) {}

  TensorView k, v;
  KVLayout layout;
  KVScale kScale, vScale;
  // Optional: shaped like k and v, with a further scale for each group of channels. Appending writes them.
  TensorView kTokenScales, vTokenScales;
};

// One row per request.
struct KVLinearBuffer : KVCache {
  using KVCache::KVCache;

  std::optional<int64_t> cyclicFrom;  // token t at or past this slot s lives in slot s + (t - s) % (slots - s)
  TensorView cacheIndirection;        // [batch, slots]: the row that holds each slot, for beam search
};

// One row per block.
struct KVBlockArray : KVCache {
  KVBlockArray(const TensorView& k, const TensorView& v, const TensorView& blockTable, KVLayout layout)
      : KVCache(k, v, layout), blockTable(blockTable) {}

  TensorView blockTable;  // [batch, blocks]
};

// Either cache, as the calls take it. It refers to one that outlives it.
struct AnyKVCache {
  AnyKVCache(const KVLinearBuffer& kv) : tensors(kv), table(kv.cacheIndirection), cyclicFrom(kv.cyclicFrom) {}
  AnyKVCache(const KVBlockArray& kv) : AnyKVCache(kv, kv.blockTable) {}
  AnyKVCache(const KVCache& blocks, const TensorView& blockTable) : tensors(blocks), table(blockTable), isPaged(true) {}

  const KVCache& tensors;
  const TensorView& table;
  bool isPaged = false;
  std::optional<int64_t> cyclicFrom;
};

}  // namespace xqa
