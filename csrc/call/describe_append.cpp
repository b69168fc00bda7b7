// The new keys and values: where they go, and how they turn.
#include "call/describer.h"

namespace xqa::detail {

void Describer::describeSlots() {
  if (problem_.attends) refuse("slots goes with a call that only appends");
  if (params_.seqLens) refuse("slots stands in place of seq_lens: give one of them");
  problem_.slots = perTokenIndices({"slots", params_.slots});
}

void Describer::describeNewTokens() {
  const Argument k{"k", params_.k}, v{"v", params_.v};
  if (!problem_.appends) {
    if (v.tensor) refuse("k is required with v");
    return;
  }
  requireSameType(k, leader());
  problem_.newK = tokenTensor(k, {problem_.kvHeads, problem_.dim}, "[..., kv_heads, dim]");
  if (!v.tensor && (problem_.cache.valuesInKeys || isEmpty(call_.kv.v))) return;

  const TokenTensor values = tokenTensor(v, {problem_.kvHeads, problem_.valueDim}, "[..., kv_heads, value dim]");
  requireSameType(v, k);
  if (!problem_.cache.valuesInKeys) {
    problem_.newV = values;
  } else if (!isEmpty(v.tensor) && !isLeadingChannels(v.tensor, k.tensor)) {
    refuse("kv.v views the leading channels of kv.k, so v must be left out or be the same view of k");
  }
}

void Describer::describeRope() {
  const Argument cos{"rope.cos", params_.ropeCos}, sin{"rope.sin", params_.ropeSin};
  if (!cos.tensor && !sin.tensor && !params_.ropeInterleaved) {
    if (params_.ropePositions) refuse("rope_positions names rows of the tables of rope, so it needs rope");
    return;
  }
  requirePresent(cos);
  requirePresent(sin);
  if (!problem_.appends) refuse("rope rotates the new tokens, so it needs k and v");
  if (params_.ropePositions) {
    problem_.ropePositions = perTokenIndices({"rope_positions", params_.ropePositions});
  } else if (params_.slots) {
    refuse("rope takes its positions from seq_lens, so it does not go with slots unless rope_positions gives them");
  }
  requireRank(cos, 2, "[positions, rotated_dim / 2]");
  requireShapeOf(sin, cos.tensor, "the shape of rope.cos");
  requireSameType(sin, cos);
  const int64_t pairs = cos.tensor.shape[1];
  if (pairs < 1 || pairs > problem_.dim / 2) {
    refuse("rope.cos must be [positions, rotated_dim / 2] with rotated_dim from 2 to the head dim, ", problem_.dim,
           ", not ", shapeOf(cos.tensor));
  }
  problem_.rope = {floatArray(cos), floatArray(sin), capped(cos.tensor.shape[0]), static_cast<int>(pairs),
                   params_.ropeInterleaved};
}

}  // namespace xqa::detail
