// Keys and values in shared memory.
#pragma once

#include "kernels/config.cuh"

namespace xqa::detail {

// `kTokens` vectors as [panel][token][panel bytes]. A token's 16-byte chunks are permuted within each panel, as
// TMA's swizzle does it, so that eight tokens' copies of one chunk lie in different banks.
template <int kStoredBytes, int kTokens>
struct Panels {
  static constexpr int kWidth = panelBytesFor(kStoredBytes);
  static constexpr int kCount = kStoredBytes / kWidth;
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

// The keys or the values of the kernel being compiled. Values that lie in the keys are stored and scaled as those.
template <bool kIsValues>
struct Side {
  XQA_INLINE static constexpr VectorShape own() { return kIsValues ? kGeometry.shape.values : kGeometry.shape.keys; }
  XQA_INLINE static constexpr VectorShape stored() { return has(kValuesInKeys) ? kGeometry.shape.keys : own(); }

  static constexpr bool kOfValues = kIsValues, kFollowsKeys = kIsValues && !has(kValuesInKeys);
  static constexpr Element kType = own().type, kScaleType = stored().scaleType;
  // Narrow formats widen to float16 most cheaply, so bfloat16 queries join them there.
  static constexpr Element kMathType = own().isNarrow() ? Element::kFloat16 : kQueryType;
  static constexpr int kDim = own().dim, kBytes = stored().bytes(), kStoredBytes = kGeometry.storedBytes(stored());
  static constexpr int kLoads = kGeometry.loadsOf(own()), kLoadChannels = own().loadChannels();  // of one warp
  static constexpr int kScaleGroup = stored().scaleGroup, kScaleCount = stored().scaleCount();
  static constexpr int kScaleBytes = stored().scaleBytes(), kScaleAlignment = stored().scaleAlignment;
  static constexpr int kScaleOffset =
      kFollowsKeys ? kTileTokens * kGeometry.shape.keys.scaleBytes() : 0;  // in the notes

  XQA_INLINE static const CacheTensor& in(const Cache& cache) { return kIsValues ? cache.v : cache.k; }
};

using Keys = Side<false>;
using Values = Side<true>;

// What the copier found of a tile that the mask does not hide.
struct alignas(8) ShownTile {
  int firstPlace;   // negative: there are no more
  unsigned tokens;  // a bit for each that a shared mask shows
};

// Where some tiles lie in the ring, and their notes beside it.
template <int kTiles>
struct Stage {
  template <typename Side>
  using PanelsOf = Panels<Side::kStoredBytes, kTiles * kTileTokens>;
  static constexpr int kBytes = kTiles * kGeometry.tileBytes(), kNoteBytes = kTiles * kGeometry.noteBytes();
  static constexpr int kNoteOffset = kGeometry.noteOffset();

  int base, notes;
  int tile = 0;  // the first that is meant

  XQA_INLINE static Stage at(int index) { return {index * kBytes, kNoteOffset + index * kNoteBytes}; }
  XQA_INLINE Stage fromTile(int first) const { return {base, notes, tile + first}; }

  template <typename Side>
  XQA_INLINE PanelsOf<Side> panels() const {
    return PanelsOf<Side>{base + (Side::kFollowsKeys ? PanelsOf<Keys>::kBytes : 0)}.fromTile(tile);
  }

  // Only stages of one tile have notes.
  XQA_INLINE ShownTile& shownTile() const { return sharedAt<ShownTile>(notes + kNoteBytes - sizeof(ShownTile)); }
  XQA_INLINE int& listedToken(int index) const { return sharedAt<int>(notes + kNoteBytes - 4 * (kTileTokens - index)); }
};

}  // namespace xqa::detail
