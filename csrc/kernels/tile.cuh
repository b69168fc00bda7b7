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

  XQA_INLINE static unsigned swizzleOf(unsigned token) { return token * kWidth / 128 % (kWidth / 16) * 16; }

  // A lane's own place in any stage's first panel, to be worked out once.
  XQA_INLINE static unsigned origin(unsigned token, unsigned byte) {
    return kept(sharedAddress(token * kWidth + (byte ^ swizzleOf(token))));
  }

  // The address `token` tokens and `byte` bytes on from `origin`, with whose token and byte they must share no bit.
  XQA_INLINE unsigned address(unsigned origin, unsigned token, unsigned panel, unsigned byte) const {
    return ((origin + base) ^ (byte ^ swizzleOf(token))) + token * kWidth + panel * kPanelBytes;
  }

  XQA_INLINE int panelOffset(int panel) const { return base + panel * kPanelBytes; }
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
