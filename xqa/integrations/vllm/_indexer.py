"""The indexer of vLLM's portable DeepSeek model, on `xqa.index_scores`. It lists the tokens that each query reads."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.models.deepseek_v2 import Indexer
from vllm.utils.math_utils import cdiv
from vllm.utils.torch_utils import direct_register_custom_op
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend

import xqa

from ._backend import WholeBatchBuilder
from ._cache import IndexCache
from ._limits import refuse, refuse_other_sparse_models


def adopt(indexer: Any, attention: Any) -> None:
    """vLLM has no name under which a plugin could offer an indexer, so the one that it built changes its class."""
    config = get_current_vllm_config()
    refuse_other_sparse_models(config)
    if type(indexer) is not Indexer:  # the fused CUDA model calls vLLM's kernels itself, which list in the same way
        return
    if config.kernel_config.sparse_indexer_topk_backend != "auto":
        refuse("sparse_indexer_topk_backend, since its indexer uses torch.topk")
    default = "fp32" if torch.get_default_dtype() == torch.float32 else "fp8"
    name = config.attention_config.resolve_indexer_kv_dtype(default)
    indexer.__class__, indexer.attention = XQAIndexer, attention
    indexer.cache = IndexCache(name, indexer.n_head, 1, (indexer.head_dim, indexer.head_dim))
    indexer.k_cache.head_dim = indexer.cache.format.vector_bytes(indexer.head_dim)
    indexer.k_cache.get_attn_backend = lambda: XQAIndexerBackend
    if "vllm::sparse_attn_indexer" in (outside_graphs := config.compilation_config.splitting_ops or []):
        outside_graphs.extend({"vllm::xqa_list_tokens"} - set(outside_graphs))


class XQAIndexerBackend(DeepseekV32IndexerBackend):
    get_builder_cls = staticmethod(lambda: WholeBatchBuilder)


class XQAIndexer(Indexer):
    def forward(self, hidden_states: Tensor, qr: Tensor, positions: Tensor, rotary_emb: Any) -> None:
        q = self.wq_b(qr)[0].view(-1, self.n_head, self.head_dim)
        k, weights = self.wk_weights_proj(hidden_states)[0].split([self.head_dim, self.n_head], dim=-1)
        k, rope = self.k_norm(k)[:, None], self.rope_dim
        q_rotary, k_rotary = rotary_emb(positions, q[..., :rope], k[..., :rope])
        q = torch.cat((q_rotary.reshape(-1, self.n_head, rope), q[..., rope:]), dim=-1)
        k = torch.cat((k_rotary.reshape(-1, 1, rope), k[..., rope:]), dim=-1)
        layer = self.attention.layer
        torch.ops.vllm.xqa_list_tokens(q, k, weights.float() * self.n_head_scale, layer._k_scale, layer.layer_name)

    def list_tokens(self, q: Tensor, k: Tensor, weights: Tensor) -> None:
        batch, _, pool, _ = get_attention_context(self.k_cache.prefix)
        most_scores = envs.VLLM_SPARSE_INDEXER_MAX_LOGITS_MB * 2**20 // torch.float32.itemsize
        if batch is None:  # a warm-up
            if pool.numel() == 0:  # for the memory profile
                weights.new_empty(min(most_scores, len(self.topk_indices_buffer) * self.max_model_len))
            return
        kv = self.cache.view(pool, (self.head_dim, self.head_dim), (1.0, 1.0))
        kv.block_table = batch.block_table[:, : max(1, cdiv(batch.max_seq_len, pool.shape[1]))]
        xqa.append_kv(kv, k[: len(batch.slot_mapping)], None, slots=batch.slot_mapping[: len(k)])
        tokens, slots = batch.num_actual_tokens, kv.block_table.shape[1] * pool.shape[1]
        for first in range(0, tokens, step := max(1, most_scores // slots)):
            run = batch if tokens <= step else batch.part(first, min(first + step, tokens))
            scores = xqa.index_scores(run.rows_of(q), kv, run.seq_lens, run.rows_of(weights), **run.packing)[:, 0]
            # A list's order is that of attention's sums, and unsorted it would follow the batch's longest request.
            best = scores.topk(min(self.topk_tokens, slots), sorted=self.attention.batch_invariant)
            del scores  # before the next are allocated
            lists = run.rows_of(self.topk_indices_buffer).fill_(-1)
            lists[:, :slots] = best.indices.masked_fill_(best.values == -torch.inf, -1)


def _list_tokens(q: Tensor, k: Tensor, weights: Tensor, before: Tensor, layer_name: str) -> None:
    """It claims to write `before`, an argument of attention's op, so that a compiler keeps the two in order."""
    get_forward_context().no_compile_layers[layer_name].indexer.list_tokens(q, k, weights)


direct_register_custom_op(
    "xqa_list_tokens", eager_break_during_capture(_list_tokens), mutates_args=["before"], fake_impl=lambda *_: None
)
