"""One step's requests, and where the long prefills among them begin."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from vllm.utils.math_utils import cdiv, round_up
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.utils import split_decodes_and_prefills

_TABLE_STEP = 128  # vLLM's block tables cover a multiple of so many tokens


@dataclass
class XQAMetadata:
    num_actual_tokens: int
    max_query_len: int
    query_start_loc: Tensor
    max_seq_len: int
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Any = None
    first_token: int = 0  # among the layer's queries and outputs
    parts: list["XQAMetadata"] = field(default_factory=list)  # any decodes, then the long prefills, if there are some

    # In the words of vLLM's sparse layers all are decodes, for which no cache is expanded.
    prefill, shardq, num_prefills = None, None, 0
    decode = property(lambda self: self)
    num_decodes = property(lambda self: len(self.seq_lens))
    num_decode_tokens = property(lambda self: self.num_actual_tokens)

    @classmethod
    def of(cls, batch: CommonAttentionMetadata, longest_kept_query: int | None) -> "XQAMetadata":
        queries = batch.num_actual_tokens, batch.max_query_len, batch.query_start_loc
        whole = cls(*queries, batch.max_seq_len, batch.seq_lens, batch.block_table_tensor, batch.slot_mapping)
        if longest_kept_query is not None and batch.max_query_len > longest_kept_query:
            decodes, _, split, _ = split_decodes_and_prefills(batch, decode_threshold=longest_kept_query)
            longest = min(longest_kept_query, split - decodes + 1)  # only the device may know a draft's own length
            whole.parts = [whole.part(0, split, longest, slice(decodes))] if decodes else []
            whole.parts += [whole.part(split, int(batch.query_start_loc_cpu[-1]), requests=slice(decodes, None))]
        return whole

    @classmethod
    def largest(cls, config: Any, device: torch.device) -> "XQAMetadata":
        """Empty requests in the shapes of the engine's largest step. A call's scratch follows from shapes alone."""
        tokens, length = config.scheduler_config.max_num_batched_tokens, config.model_config.max_model_len
        starts = torch.zeros(min(config.scheduler_config.max_num_seqs, tokens) + 1, dtype=torch.int32, device=device)
        table = starts[1:, None].expand(-1, cdiv(round_up(length, _TABLE_STEP), config.cache_config.block_size))
        return cls(tokens, tokens, starts, length, starts[1:], table)

    def part(self, first: int, end: int, longest: int | None = None, requests: slice = slice(None)) -> "XQAMetadata":
        """The step's queries from `first` to `end`. A request's later ones are not yet part of its length."""
        seq_lens, starts = self.seq_lens[requests], self.query_start_loc[requests.start :]
        starts = starts[: len(seq_lens) + 1]
        return replace(
            self,
            first_token=first,
            num_actual_tokens=end - first,
            max_query_len=min(longest or self.max_query_len, end - first),
            query_start_loc=starts.clamp(first, end) - first,
            seq_lens=seq_lens - starts.clamp(min=end).diff(),
            block_table=self.block_table[requests],
        )

    def rows_of(self, tensor: Tensor) -> Tensor:
        """Most steps have them all, and are spared making a view."""
        rows = self.num_actual_tokens
        return tensor if rows == tensor.shape[0] else tensor[self.first_token : self.first_token + rows]

    @property
    def packing(self) -> dict[str, Any]:
        return {"cu_seqlens_q": self.query_start_loc, "max_q_len": self.max_query_len}
