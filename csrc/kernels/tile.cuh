// Keys and values in shared memory.
#pragma once

#include "kernels/config.cuh"

namespace xqa::detail {

// `kTokens` vectors as [panel][token][panel bytes]. A token's 16-byte chunks are permuted within each panel, as
// TMA's swizzle does it, so that eight tokens' copies of one chunk lie in different banks.
template <int kVectorBytes, int kTokens>
struct Panels {
  static constexpr int kWidth = panelBytesFor(kVectorBytes);
  static constexpr int kCount = storedBytesFor(kVectorBytes) / kWidth;
  static constexpr int kPanelBytes = kTokens * kWidth;
  static constexpr int kBytes = kCount * kPanelBytes;

  int base;  // in shared memory

  XQA_INLINE int offset(unsigned token, unsigned panel, unsigned byte) const {
    const unsigned swizzle = token * kWidth / 128 % (kWidth / 16) * 16;
    return base + panel * kPanelBytes + (token * kWidth + (byte ^ swizzle));
  }
  XQA_INLINE Panels fromTile(int tile) const { return {base + tile * kTileTokens * kWidth}; }
};

template <int kTiles>
struct Stage {
  using Keys = Panels<kKeyBytes, kTiles * kTileTokens>;
  using Values = Panels<kValuesInKeys ? kKeyBytes : kValueBytes, kTiles * kTileTokens>;
  static constexpr int kBytes = kTiles * kGeometry.tileBytes();

  Keys keys;
  Values values;

  XQA_INLINE static Stage at(int index) {
    return {{index * kBytes}, {index * kBytes + (kValuesInKeys ? 0 : Keys::kBytes)}};
  }
  XQA_INLINE Stage fromTile(int tile) const { return {keys.fromTile(tile), values.fromTile(tile)}; }
};

}  // namespace xqa::detail
