// A lane's share of copying one tile's keys, or values, and their scales into shared memory with cp.async.
#pragma once

#include "kernels/tile.cuh"

namespace xqa::detail {

// A tile's tokens lie in consecutive slots of one row.
struct WholeTile {
  int row, slot;
};

// Lane t says where token t lies. One with a negative row becomes zeros.
struct ScatteredTile {
  int laneRow, laneSlot;
};

XQA_INLINE int threadInTeam() { return rankInTeam() * kWarpSize + laneIndex(); }
constexpr int kTeamThreads = kTeamWarps * kWarpSize;

// Fills `kBytes`, with zeros after the first `bytes`. cp.async takes no fewer than four.
template <int kBytes, int kAlignment>
XQA_INLINE void copyAligned(unsigned to, const char* from, bool present, int bytes = kBytes) {
  if constexpr (kAlignment >= 4) {
#pragma unroll
    for (int i = 0; i < kBytes; i += kAlignment) copyAsync<kAlignment>(to + i, from + i, present && i < bytes);
  } else {
#pragma unroll 1
    for (int i = 0; i < kBytes; ++i) sharedAt<char>(to - sharedAddress(0) + i) = present && i < bytes ? from[i] : 0;
  }
}

// Adjacent lanes cover one token's panel, which makes whole sectors in global memory and distinct banks in shared
// memory; a team's warps take turns at the passes.
template <typename Side>
class VectorCopier {
 public:
  XQA_INLINE VectorCopier(const Cache& cache, unsigned head)
      : tensor_(Side::in(cache)),
        from_(kept(tensor_.address(0, head, ownToken()) + ownByte())),
        to_(Panels::origin(ownToken(), ownByte())) {}

  XQA_INLINE void copy(const Stage<1>& stage, WholeTile tile) const {
    const char* from = from_ + static_cast<unsigned>(tile.row) * tensor_.rowStride +
                       static_cast<unsigned>(tile.slot) * tensor_.slotStride;
#pragma unroll
    for (int token = 0; token < kTileTokens; token += kTeamTokens) {
      copyVector(stage.panels<Side>(), token, from, true);
      from += kTeamTokens * tensor_.slotStride;
    }
  }

  XQA_INLINE void copy(const Stage<1>& stage, ScatteredTile tile) const {
#pragma unroll 1
    for (int token = 0; token < kTileTokens; token += kTeamTokens) {
      const int row = shuffle(tile.laneRow, token + ownToken()), slot = shuffle(tile.laneSlot, token + ownToken());
      const Int64 offset =
          static_cast<unsigned>(greater(row, 0)) * tensor_.rowStride + (slot - ownToken()) * tensor_.slotStride;
      copyVector(stage.panels<Side>(), token, from_ + offset, row >= 0);
    }
  }

 private:
  using Panels = Stage<1>::PanelsOf<Side>;
  static constexpr int kAlignment = kGeometry.shape.alignment;
  static constexpr int kLanesPerToken = Panels::kWidth / 16;
  static constexpr int kTeamTokens = kTeamThreads / kLanesPerToken;  // in one pass

  XQA_INLINE static int ownToken() { return threadInTeam() / kLanesPerToken; }
  XQA_INLINE static int ownByte() { return laneIndex() % kLanesPerToken * 16; }

  XQA_INLINE void copyVector(const Panels& panels, int token, const char* from, bool present) const {
    if (kTeamTokens > kTileTokens && ownToken() >= kTileTokens) return;
#pragma unroll
    for (int panel = 0; panel < Panels::kCount; ++panel) {
      const int first = panel * Panels::kWidth;
      const int bytes = first + Panels::kWidth <= Side::kBytes ? 16 : Side::kBytes - first - ownByte();
      copyAligned<16, kAlignment>(panels.address(to_, token, panel, 0), from + first, present, bytes);
    }
  }

  const CacheTensor& tensor_;
  const char* from_;
  unsigned to_;
};

// Where K's and V's scales have one form, half of each warp takes each, in the same instructions.
constexpr bool kScalesArePaired = Values::kFollowsKeys && Keys::kScaleBytes == Values::kScaleBytes &&
                                  Keys::kScaleAlignment == Values::kScaleAlignment &&
                                  Keys::kScaleType == Values::kScaleType;

// Lane t of each half warp takes token t's scales, in pieces as large as their alignment.
template <typename Side>
class ScaleCopier {
 public:
  XQA_INLINE ScaleCopier(const Cache& cache, unsigned head) {
    if constexpr (kPieces == 0) return;
    const bool takesValues = Side::kOfValues || (kScalesArePaired && laneIndex() >= kTileTokens);
    const TokenScales& scales = (takesValues ? cache.v : cache.k).tokenScales;
    rowStride_ = scales.rowStride;
    slotStride_ = scales.slotStride;
    pieceStride_ = kPieceBytes * 8 / traitsOf(Side::kScaleType).bits * scales.groupStride;
    from_ = kept(scales.address(0, head, ownToken()) + firstPiece() * pieceStride_);
    const int offset = takesValues ? Values::kScaleOffset : 0;
    to_ = kept(sharedAddress(offset + ownToken() * Side::kScaleBytes + firstPiece() * kPieceBytes));
  }

  XQA_INLINE void copy(const Stage<1>& stage, WholeTile tile) const {
    copy(stage, static_cast<unsigned>(tile.row) * rowStride_ + static_cast<unsigned>(tile.slot) * slotStride_, true);
  }
  XQA_INLINE void copy(const Stage<1>& stage, ScatteredTile tile) const {
    copy(stage, greater(tile.laneRow, 0) * rowStride_ + (tile.laneSlot - ownToken()) * slotStride_, tile.laneRow >= 0);
  }

 private:
  static constexpr int kPieceBytes = greater(Side::kScaleAlignment, 1);
  static constexpr int kPieces = Side::kOfValues && kScalesArePaired ? 0 : Side::kScaleBytes / kPieceBytes;
  static constexpr int kLanesPerPiece = kScalesArePaired ? kWarpSize : kTileTokens;
  static constexpr int kTeamPieces = kTeamThreads / kLanesPerPiece;  // of each token, in one pass

  XQA_INLINE static int ownToken() { return laneIndex() % kTileTokens; }
  XQA_INLINE static int firstPiece() { return threadInTeam() / kLanesPerPiece; }

  XQA_INLINE void copy(const Stage<1>& stage, Int64 offset, bool present) const {
#pragma unroll
    for (int piece = 0; piece < kPieces; piece += kTeamPieces) {
      if (piece + firstPiece() >= kPieces) break;
      copyAligned<kPieceBytes, kPieceBytes>(to_ + stage.notes + piece * kPieceBytes,
                                            from_ + offset + piece * pieceStride_, present);
    }
  }

  const char* from_ = nullptr;
  Int64 rowStride_ = 0, slotStride_ = 0, pieceStride_ = 0;
  unsigned to_ = 0;
};

}  // namespace xqa::detail
