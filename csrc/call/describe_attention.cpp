// The queries and results, what a query sees, and what becomes of its logits.
#include <cmath>
#include <limits>

#include "call/describer.h"

namespace xqa::detail {

void checkScalars(const XQAParams& params) {
  if (params.scale && !(std::abs(*params.scale) <= std::numeric_limits<float>::max())) {
    refuse("scale must be finite in float32, not ", *params.scale);
  }
  if (params.softcap) positiveFloat("softcap", *params.softcap);
  positiveFloat("out_scale", params.outScale.value);
  if (params.window && *params.window < 1) {
    refuse("window counts the query itself, so it must be at least 1, not ", *params.window);
  }
  if (params.chunk && *params.chunk < 1) refuse("chunk must be at least 1, not ", *params.chunk);
  if (params.lookahead && *params.lookahead < 0) refuse("lookahead must not be negative, but is ", *params.lookahead);
  if (params.sinkTokens < 0) refuse("sink_tokens must not be negative, but is ", params.sinkTokens);
  if (params.sharedPrefix < 0) refuse("shared_prefix must not be negative, but is ", params.sharedPrefix);
}

void Describer::describeQueries() {
  const Argument q{"q", params_.q}, qv{"qv", params_.qv};
  if (problem_.heads == 0 || problem_.heads % problem_.kvHeads != 0) {
    const bool mayBeTransposed = q.tensor.rank == 4 && problem_.maxQLen % problem_.kvHeads == 0;
    refuse("q has ", problem_.heads, " heads, not a positive multiple of the cache's ", problem_.kvHeads,
           " KV heads (is the layout right?)",
           mayBeTransposed ? ". q is [batch, q_len, heads, dim], so SDPA's query needs .transpose(1, 2)" : "");
  }
  problem_.q = tokenTensor(q, {problem_.heads, problem_.dim}, "[..., heads, the cache's dim]");
  if (!qv.tensor) return;
  requireSameType(qv, q);
  problem_.qv = tokenTensor(qv, {problem_.heads, problem_.valueDim}, "[..., heads, value dim]");
}

void Describer::describeOutputs(Out need) {
  const Argument out{"out", params_.out};
  if (out.tensor || need == Out::kRequired) {
    problem_.out = tokenTensor(out, {problem_.heads, problem_.valueDim}, "[..., heads, value dim]");
    if (out.tensor.dtype != DataType::kFloat32 && out.tensor.dtype != DataType::kFloat8E4M3) {
      requireSameType({"out, unless it is float32 or float8_e4m3fn,", out.tensor}, {"q", params_.q});
    }
    problem_.outType = traitsOf(out.tensor.dtype).format.value_or(problem_.type);
  }
  const TensorView& scale = params_.outScale.tensor;
  problem_.outScale = scaleOf("out_scale", params_.outScale);
  if (scale.rank > 0) requireShape({"out_scale", scale}, {1}, "one value");
  if (!params_.lse) return;
  TensorView lse = params_.lse;
  problem_.flashLse = params_.flashLse;
  if (problem_.flashLse && lse.rank >= 2) {
    for (auto* sizes : {&lse.shape, &lse.strides}) std::swap((*sizes)[lse.rank - 2], (*sizes)[lse.rank - 1]);
  }
  requireType({"lse", lse}, {DataType::kFloat32});
  problem_.lse = tokenTensor({problem_.flashLse ? "lse, transposed," : "lse", lse}, {problem_.heads}, "[..., heads]");
}

void Describer::describeScores() {
  const auto forbid = [](const char* name, const auto& given) {
    if (given) refuse(name, " does not go with scores");
  };
  forbid("out", params_.out);
  forbid("out_scale", params_.outScale.tensor || params_.outScale.value != 1);
  forbid("flash_lse", params_.flashLse);
  forbid("k", params_.k);
  forbid("sinks", params_.sinks);
  forbid("cyclic_from, under which a slot is no token's index,", kv_.cyclicFrom);

  const Argument scores{"scores", params_.scores}, weights{"head_weights", params_.headWeights},
      lse{"lse", params_.lse};
  if (weights.tensor) {
    if (lse.tensor) refuse("head_weights asks for index scores, and lse for attention scores: give one of them");
    problem_.scoring = Scoring::kIndex;
    problem_.headWeightType = floatFormatOf(weights);
    problem_.headWeights = tokenTensor(weights, {problem_.heads}, "[..., heads]");
  } else {
    problem_.scoring = Scoring::kAttention;
    problem_.lse = tokenTensor(lse, {problem_.heads}, "[..., heads]");
    requireType(lse, {DataType::kFloat32});
  }
  problem_.scores = tokenTensor(scores, {problem_.kvHeads, problem_.cache.capacity}, "[..., kv_heads, slots]");
  requireType(scores, {DataType::kFloat32});
}

void Describer::describeLogits() {
  const double channels = problem_.dim + (params_.qv ? problem_.valueDim : 0);
  problem_.scale = static_cast<float>(params_.scale.value_or(1 / std::sqrt(channels)));
  problem_.softcap = static_cast<float>(params_.softcap.value_or(0));
  problem_.batchInvariant = params_.batchInvariant;

  const Argument sinks{"sinks", params_.sinks}, slopes{"alibi_slopes", params_.alibiSlopes};
  if (sinks.tensor) {
    requireShape(sinks, {problem_.heads}, "[heads]");
    problem_.sinks = floatArray(sinks);
  }
  if (slopes.tensor) {
    slopes.tensor.rank == 2 ? requireShape(slopes, {problem_.batch, problem_.heads}, "[heads] or [batch, heads]")
                            : requireShape(slopes, {problem_.heads}, "[batch, heads] or [heads]");
    problem_.alibiSlopes = floatArray(slopes);
  }
}

void Describer::describeVisibility() {
  problem_.window = capped(params_.window.value_or(kMaxTokens));
  problem_.sinkTokens = capped(params_.sinkTokens);
  problem_.chunk = capped(params_.chunk.value_or(0));
  problem_.seesLaterTokens = !params_.causal;
  if (params_.causal && params_.lookahead) refuse("lookahead shows a query later tokens, so it needs causal=False");
  problem_.lookahead = params_.causal ? 0 : capped(params_.lookahead.value_or(kMaxTokens));
  if (!params_.causal && params_.draftMask) {
    refuse("causal=False shows each query every new token, so it does not go with draft_mask");
  }

  Cache& cache = problem_.cache;
  const int64_t prefix = params_.sharedPrefix;
  if (cache.cyclicFrom >= 0 && prefix > cache.cyclicFrom) {
    refuse("shared_prefix is ", prefix, ", but request 0 overwrites its slots from cyclic_from, ", cache.cyclicFrom);
  }
  if (prefix > cache.capacity) refuse("shared_prefix is ", prefix, ", past the cache's capacity, ", cache.capacity);
  cache.sharedPrefix = static_cast<int>(prefix);
}

void Describer::describeTokenLists() {
  const Argument lists{"token_indices", params_.tokenIndices};
  const TensorView& tensor = lists.tensor;
  if (!tensor) return;
  requireType(lists, {DataType::kInt32, DataType::kInt64});
  const int last = std::max(tensor.rank - 1, 0);
  const int length = atMost(kMaxTokens, tensor.shape[last], lists.name, "entries in a list");
  const bool perHead = last > tokenAxes();
  const TokenTensor each = perHead ? tokenTensor(lists, {problem_.kvHeads, length}, "[..., n] or [..., kv_heads, n]")
                                   : tokenTensor(lists, {length}, "[..., kv_heads, n] or [..., n]");
  TokenLists& result = problem_.tokenLists;
  result.present = true;
  result.isInt64 = tensor.dtype == DataType::kInt64;
  result.length = length;
  result.data = each.data;
  result.requestStride = each.requestStride;
  result.tokenStride = each.tokenStride;
  result.headStride = perHead ? each.headStride : 0;
  result.stride = byteStride(tensor, last);
}

void Describer::describeMask() {
  const TensorView& given = params_.mask;
  if (!given) return;
  Mask& mask = problem_.mask;
  mask.kind = given.dtype == DataType::kBool ? Mask::Kind::kBool : Mask::Kind::kBias;
  if (mask.kind == Mask::Kind::kBias) {
    if (given.dtype != DataType::kFloat32) requireSameType({"mask, unless it is bool or float32,", given}, leader());
    mask.biasType = floatFormatOf({"mask", given});
  }

  const int64_t length = given.shape[std::max(given.rank - 1, 0)];
  const TensorView full = perToken({problem_.heads, length});
  TensorView broadcast = given;
  for (int axis = 0; given.rank == full.rank && axis < full.rank - 1; ++axis) {
    if (given.shape[axis] != 1) continue;
    broadcast.shape[axis] = full.shape[axis];
    broadcast.strides[axis] = 0;
  }
  const char* axes = "in the form of q, where any axis but the last may be 1: [..., heads, tokens]";
  mask.rows = tokenTensor({"mask", broadcast}, {problem_.heads, length}, axes);
  mask.length = capped(length);
}

void Describer::describeDraftMask() {
  const Argument mask{"draft_mask", params_.draftMask};
  if (!mask.tensor) return;
  requireType(mask, {DataType::kBool});
  requireRank(mask, 3, "[batch, q_len, q_len]");
  const int64_t side = isPacked() ? std::max<int64_t>(mask.tensor.shape[1], problem_.maxQLen) : problem_.maxQLen;
  requireShape(mask, {std::max<int64_t>(mask.tensor.shape[0], problem_.batch), side, side},
               isPacked() ? "[batch, max_q_len, max_q_len]" : "[batch, q_len, q_len]");
  problem_.draftMask = {bytes(mask.tensor), byteStride(mask.tensor, 0), byteStride(mask.tensor, 1),
                        byteStride(mask.tensor, 2)};
}

void Describer::refuseAttentionOptions() {
  const auto forbid = [](const char* name, const auto& given) {
    if (given) refuse(name, " needs q: this call only appends");
  };
  forbid("out", params_.out);
  forbid("lse", params_.lse || params_.flashLse);
  forbid("seq_starts", params_.seqStarts);
  forbid("draft_mask without rope", params_.draftMask && !params_.ropeCos);
  forbid("scale", params_.scale);
  forbid("window", params_.window);
  forbid("sink_tokens", params_.sinkTokens);
  forbid("softcap", params_.softcap);
  forbid("sinks", params_.sinks);
  forbid("alibi_slopes", params_.alibiSlopes);
  forbid("qv", params_.qv);
  forbid("mask", params_.mask);
  forbid("lookahead", params_.lookahead);
  forbid("scores", params_.scores);
  forbid("head_weights", params_.headWeights);
  forbid("causal=False", !params_.causal);
  forbid("chunk", params_.chunk);
  forbid("token_indices", params_.tokenIndices);
  forbid("shared_prefix", params_.sharedPrefix);
  forbid("out_scale", params_.outScale.tensor || params_.outScale.value != 1);
  problem_.window = kMaxTokens;
}

}  // namespace xqa::detail
