"""What keeps a narrow cache's answers: keys centred and levelled before they are rounded, and 8 bits where 4 hurt."""

import torch
from torch import Tensor

import xqa

from .pool import FP4, Pool, Tensors

FEWEST_FOR_A_MEAN, ENOUGH_FOR_A_MEAN = 3, 64
_SAMPLES = 256
_FP4_GROUP = 64
RECENT, _BLOCK = 112, 16


def format_of(dtype: torch.dtype, dim: int) -> xqa.KVFormat:
    """Scales are float32, whose range no value leaves. With four bits they take no more room than NVFP4's."""
    group = _FP4_GROUP if dtype == FP4 and dim % _FP4_GROUP == 0 else None
    return xqa.KVFormat(dtype, torch.float32 if dtype.itemsize == 1 else None, group)


def calibrate(keys: Tensor, shown: Tensor, centred: bool, earlier: Tensors | None) -> Tensors:
    """Each row's `mean` and `scale` for each channel, from the keys that are `shown`, `[rows, tokens]`."""
    counts = shown.cumsum(dim=1)
    spots = torch.arange(_SAMPLES, device=keys.device).square() * 40_503 % 65_521  # even steps would beat with RoPE
    tokens = torch.searchsorted(counts, spots * counts[:, -1:] // 65_521 + 1).clamp(max=keys.shape[2] - 1)
    sample = keys.take_along_dim(tokens[:, None, :, None], dim=2).float().nan_to_num(0.0, 0.0, 0.0)
    sample = sample * (counts[:, -1, None, None, None] >= FEWEST_FOR_A_MEAN)

    distances = (sample - sample.median(dim=2, keepdim=True).values).abs().sum(dim=3, keepdim=True)
    usual = distances <= 4 * distances.median(dim=2, keepdim=True).values
    weights = usual / usual.sum(dim=2, keepdim=True)
    mean = (sample * weights).sum(dim=2, keepdim=True) * centred
    spread = ((sample - mean).abs() * weights).sum(dim=2, keepdim=True)
    # Channels that are only a little larger tend to meet larger queries too, and need their bits.
    excess = (spread / (2 * spread.median(dim=3, keepdim=True).values)).nan_to_num(1.0, 1.0)
    scale = excess.clamp(1, 256).log2().round().exp2()  # a power of two, which rounds neither keys nor queries
    fresh = {"mean": mean.to(keys.dtype), "scale": scale.to(keys.dtype)}
    if earlier is None or earlier["mean"].shape != mean.shape:
        return fresh

    def error(mean: Tensor, tried: Tensor) -> Tensor:
        steps = (((sample - mean) / tried).abs().amax(dim=3, keepdim=True) * weights).sum(dim=2, keepdim=True)
        return steps * (tried / scale).norm(dim=3, keepdim=True)

    earlier = {name: each.to(keys) for name, each in earlier.items()}
    still_serves = error(earlier["mean"], earlier["scale"]) <= 1.25 * error(mean, scale)  # keys then round as they did
    return {name: torch.where(still_serves, earlier[name], fresh[name]) for name in fresh}


class Recent(Pool):
    """A second, 8-bit copy of the tokens that attention weighs most: each row's `first`, and the newest.

    Its table leads round a ring of blocks, but for the first token's column. So a token has the same number here as in
    the main pool, every option of attention means the same in both, and a mask gives each token to one of them.
    """

    def __init__(self, tensors: Tensors, first: Tensor, slots: int) -> None:
        columns, ring = torch.arange((slots + _BLOCK - 1) // _BLOCK, device=first.device), RECENT // _BLOCK
        blocks = torch.where(columns == first.clamp(min=0) // _BLOCK, ring, columns % ring)
        super().__init__(tensors, (blocks + torch.arange(len(first), device=first.device)[:, None] * (ring + 1)).int())
        self.first = first  # [rows, 1]; -1 once that token has gone
        self._masks: tuple[int, Tensor, Tensor] | None = None

    @staticmethod
    def of_bits(bits: Tensors, first: Tensor, end: int, slots: int) -> "Recent":
        """From what `between` gave."""
        blocks = len(first) * (RECENT // _BLOCK + 1)
        tensors = {name: each.new_zeros(blocks, each.shape[1], _BLOCK, each.shape[3]) for name, each in bits.items()}
        recent = Recent(tensors, first, slots)
        if bits["k"].shape[2]:
            index = recent.index_of(_with_newest(first.clamp(min=0), end + 1 - bits["k"].shape[2], end))
            for name, each in bits.items():
                tensors[name][index] = each.transpose(1, 2)
        return recent

    def between(self, start: int, oldest: int, end: int) -> tuple[Tensors, Tensor]:
        """The bits of the first token and of those from `oldest` on, and the first's number counted from `start`."""
        first = torch.where((start <= self.first) & (self.first < end), self.first - start, -1)
        index = self.index_of(_with_newest(first.clamp(min=0) + start, max(start, oldest), end))
        return {name: each[index].transpose(1, 2) for name, each in self.tensors.items()}, first

    @staticmethod
    def oldest_at(end: int) -> int:
        """It moves a block at a time, so that the masks seldom change."""
        return (end - RECENT + _BLOCK - 1) // _BLOCK * _BLOCK

    def masks(self, oldest: int) -> tuple[Tensor, Tensor]:
        """`[rows, 1, 1, slots]`: the tokens to read here, and those to read in the main pool."""
        if not torch.compiler.is_compiling() and self._masks is not None and self._masks[0] == oldest:
            return self._masks[1:]
        tokens = torch.arange(self.slots, device=self.first.device)
        here = ((tokens >= oldest) | (tokens == self.first))[:, None, None]
        elsewhere = ~here
        if not torch.compiler.is_compiling():
            self._masks = oldest, here, elsewhere
        return here, elsewhere

    def append_from(self, oldest: int, k: Tensor, v: Tensor, seq_lens: Tensor) -> None:
        """More tokens than the ring holds would overwrite each other."""
        count = k.shape[1]
        if count <= RECENT:
            return self.append(k, v, seq_lens)
        tokens = seq_lens[:, None] + torch.arange(-count, 0, device=k.device)
        blocks, _, offsets = self.index_of(tokens)
        slots = torch.where((tokens >= oldest) | (tokens == self.first), blocks * _BLOCK + offsets, -1)
        self.append(k.flatten(0, 1), v.flatten(0, 1), slots=slots.flatten())


def _with_newest(first: Tensor, oldest: int, end: int) -> Tensor:
    return torch.cat([first, torch.arange(oldest, end, device=first.device).expand(len(first), -1)], dim=1)
