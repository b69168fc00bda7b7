// Copies a team's tiles into shared memory with cp.async. Every token is addressed by itself, so any block size,
// wrap-around or beam serves, and a token that no query needs becomes zeros without being read.
#pragma once

#include "kernels/schedule.cuh"
#include "kernels/tile.cuh"

namespace xqa::detail {

class TileCopier {
 public:
  XQA_INLINE TileCopier(const Problem& problem, const Piece& piece)
      : problem_(problem), piece_(piece), tensor_(problem.cache.k) {
    if (laneIndex() >= kTileTokens) tensor_ = problem.cache.v;
    tensor_.data += piece.unit.kvHead * tensor_.headStride;
  }

  // Finds the tile that `copy` fetches next. The low lanes each take a token's key, the high lanes its value.
  XQA_INLINE void lookUp(int tile) {
    const Request& request = piece_.unit.request;
    const int firstToken = piece_.tiles.firstToken(tile), token = firstToken + laneIndex() % kTileTokens;
    present_ =
        piece_.reach.allSee(firstToken, kTileTokens) || isNeeded<kHasDraftMask>(problem_, request, piece_.reach, token);
    vector_ = tensor_.data;
    if (!present_) return;

    const Location location = locate(problem_.cache, request.index, token);
    present_ = location.isInside(problem_.cache);
    lostToken_ |= !present_;
    if (present_) vector_ = tensor_.address(location.row, 0, location.slot);
  }

  XQA_INLINE void copy(const Stage<1>& stage) const {
    const unsigned present = __ballot_sync(kAllLanes, present_);
    copyVectors<kKeyBytes>(stage.keys, 0, present);
    if constexpr (!kValuesInKeys) copyVectors<kValueBytes>(stage.values, kTileTokens, present);
  }

  XQA_INLINE bool lostTokens() const { return __any_sync(kAllLanes, lostToken_); }

 private:
  static constexpr int kAlignment = kGeometry.shape.alignment;

  // Adjacent lanes cover one token's panel, which makes whole sectors in global memory and distinct banks here.
  template <int kVectorBytes, typename Panels>
  XQA_INLINE void copyVectors(const Panels& panels, int firstLane, unsigned present) const {
    constexpr int kLanesPerToken = Panels::kWidth / 16, kTokensPerPass = kWarpSize / kLanesPerToken;
    constexpr int kPasses = kTileTokens / kTokensPerPass;
    const int byte = laneIndex() % kLanesPerToken * 16;
#pragma unroll
    for (int firstPass = 0; firstPass < kPasses; firstPass += kTeamWarps) {
      const int pass = firstPass + rankInTeam();
      if (kTeamWarps > kPasses && pass >= kPasses) break;
      const int token = pass * kTokensPerPass + laneIndex() / kLanesPerToken;
      const auto* vector =
          reinterpret_cast<const char*>(__shfl_sync(kAllLanes, reinterpret_cast<Int64>(vector_), firstLane + token));
#pragma unroll
      for (int panel = 0; panel < Panels::kCount; ++panel) {
        const int first = panel * Panels::kWidth + byte;
        const bool whole = (panel + 1) * Panels::kWidth <= kVectorBytes;
        copyChunk(panels.offset(token, panel, byte), vector + first, (present >> token & 1) != 0,
                  whole ? 16 : kVectorBytes - first);
      }
    }
  }

  // Fills 16 bytes, with zeros after the first `bytes`.
  XQA_INLINE static void copyChunk(int to, const char* from, bool present, int bytes) {
    if constexpr (kAlignment >= 4) {
#pragma unroll
      for (int i = 0; i < 16; i += kAlignment) {
        copyAsync<greater(kAlignment, 4)>(sharedAddress(to + i), from + i, present && i < bytes);
      }
    } else {
#pragma unroll 1
      for (int i = 0; i < 16; ++i) sharedAt<char>(to + i) = present && i < bytes ? from[i] : 0;
    }
  }

  const Problem& problem_;
  const Piece& piece_;
  CacheTensor tensor_;  // at this piece's head
  const char* vector_ = nullptr;
  bool present_ = false, lostToken_ = false;
};

}  // namespace xqa::detail
