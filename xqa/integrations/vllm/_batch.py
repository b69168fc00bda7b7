"""One step's requests, and where the long prefills among them begin."""

from dataclasses import dataclass, replace

from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.utils import split_decodes_and_prefills


@dataclass
class XQAMetadata:
    tokens: slice  # of the layer's queries and outputs
    max_query_len: int
    query_start_loc: Tensor
    max_seq_len: int
    seq_lens: Tensor
    block_table: Tensor
    # Other parts of vLLM look for these two.
    num_actual_tokens: int
    slot_mapping: Tensor
    # The same requests in two parts, if there is a long prefill to hand over.
    decodes: "XQAMetadata | None" = None
    prefills: "XQAMetadata | None" = None

    @classmethod
    def of(cls, batch: CommonAttentionMetadata, longest_kept_query: int | None) -> "XQAMetadata":
        whole = cls(
            tokens=slice(batch.num_actual_tokens),
            max_query_len=batch.max_query_len,
            query_start_loc=batch.query_start_loc,
            max_seq_len=batch.max_seq_len,
            seq_lens=batch.seq_lens,
            block_table=batch.block_table_tensor,
            num_actual_tokens=batch.num_actual_tokens,
            slot_mapping=batch.slot_mapping,
        )
        if longest_kept_query is None:
            return whole
        decodes, prefills, _, _ = split_decodes_and_prefills(batch, decode_threshold=longest_kept_query)
        starts = batch.query_start_loc_cpu
        return replace(
            whole,
            decodes=whole._part(starts, 0, decodes) if decodes and prefills else None,
            prefills=whole._part(starts, decodes, decodes + prefills) if prefills else None,
        )

    def rows_of(self, tensor: Tensor) -> Tensor:
        """Most steps have them all, and are spared making a view."""
        return tensor if not self.tokens.start and self.tokens.stop == tensor.shape[0] else tensor[self.tokens]

    def _part(self, starts_on_cpu: Tensor, first: int, end: int) -> "XQAMetadata":
        starts = starts_on_cpu[first : end + 1]
        tokens = slice(int(starts[0]), int(starts[-1]))
        return replace(
            self,
            tokens=tokens,
            max_query_len=int(starts.diff().max()),
            query_start_loc=self.query_start_loc[first : end + 1] - tokens.start,
            seq_lens=self.seq_lens[first:end],
            block_table=self.block_table[first:end],
            num_actual_tokens=tokens.stop - tokens.start,
            slot_mapping=self.slot_mapping[tokens],
        )
