"""The memory of one cache layer: linear or paged, in the model's type or a narrow one."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

import xqa
from xqa._torch.private import has_other_views

from ._lazy import PARTS, Part, Place, lazy

FP4: Any = getattr(torch, "float4_e2m1fn_x2", "float4_e2m1fn_x2 (from torch 2.8)")
FP4_GROUP = 16
NARROW_TYPES = (torch.int8, torch.float8_e4m3fn, FP4)
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Form:
    """How a layer stores its states. `centred` takes the keys' mean out before they are narrowed."""

    capacity: int = 0
    block_size: int | None = None
    dtype: torch.dtype | None = None
    centred: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether the stored states are the very tensors that stock attention reads."""
        return self.block_size is None and self.dtype is None

    def slots_for(self, tokens: int) -> int:
        """Growing by an eighth makes copies rare and wastes little."""
        return self.capacity if 0 < tokens <= self.capacity else tokens + max(tokens // 8, 256)

    def columns(self, part: Part, dim: int, dtype: torch.dtype) -> dict[str, tuple[int, torch.dtype]]:
        """The width and type of each tensor that holds a token's keys or values, by its name in xqa's caches."""
        if self.dtype is None:
            return {part: (dim, dtype)}
        if self.dtype != FP4:
            return {part: (dim, self.dtype), f"{part}_token_scales": (1, torch.float32)}
        if dim % FP4_GROUP:
            raise ValueError(f"dtype={FP4} needs head dims in multiples of {FP4_GROUP}, got {dim}")
        return {part: (dim // 2, FP4), f"{part}_token_scales": (dim // FP4_GROUP, torch.float8_e4m3fn)}


class Store:
    """Slots for every row of a batch, filled up to `end`. Each row's slots from there on are its own.

    `tensors` are `[rows or blocks, heads, slots or block_size, width]`. With `lent` set, somebody else may see them.
    """

    def __init__(
        self,
        form: Form,
        like: dict[Part, Tensor],
        spare: int,
        mean: Tensor | None,
        bits: dict[str, Tensor] | None = None,
    ) -> None:
        """Holds `bits`, another store's tokens, with room for `spare` more."""
        self.form, self.mean = form, mean
        self.like = {part: states.new_empty(*states.shape[:2], 0, states.shape[3]) for part, states in like.items()}
        self.end, self.lent = 0 if bits is None else bits["k"].shape[2], False
        self.table: Tensor | None = None
        self._blocks: xqa.BlockManager | None = None
        self._marker = torch.empty(1, device="cpu")  # each alias has a view of it

        (rows, heads), device = like["k"].shape[:2], like["k"].device
        columns, size = 1, form.slots_for(self.end + spare)
        if form.block_size is not None:
            columns, size = (size + form.block_size - 1) // form.block_size, form.block_size
            self.table = torch.arange(rows * columns, dtype=torch.int32, device=device).view(rows, columns)
        self.tensors: dict[str, Tensor] = {}
        for part in PARTS:
            for name, (width, dtype) in form.columns(part, like[part].shape[3], self._dtype_of(part)).items():
                tokens = like[part].new_empty(rows, heads, 0, width) if bits is None else bits[name]
                self.tensors[name] = _in_blocks(tokens, columns, size, dtype)

    @property
    def rows(self) -> int:
        return self.like["k"].shape[0]

    @property
    def slots(self) -> int:
        return self.tensors["k"].shape[2] * (1 if self.table is None else self.table.shape[1])

    @property
    def shares_blocks(self) -> bool:
        return self._blocks is not None

    def is_seen_elsewhere(self) -> bool:
        """Whether an alias or a view is alive. A graph cannot ask, and must assume so."""
        if torch.compiler.is_compiling():
            return True
        return any(map(has_other_views, [self._marker, *(self.tensors.values() if self.form.is_plain else ())]))

    def is_writable(self) -> bool:
        self.lent = self.lent and self.is_seen_elsewhere()
        if self.lent or torch.compiler.is_compiling():
            return not self.lent
        return torch.is_inference_mode_enabled() or not self.tensors["k"].is_inference()

    def alias(self) -> "Store":
        """The same memory, which `is_seen_elsewhere` counts for as long as the alias lives."""
        alias = object.__new__(Store)
        vars(alias).update(vars(self), _marker=self._marker.detach())
        return alias

    def parts(self) -> dict[str, Any]:
        """Every tensor, for a program that is given them apart. The rows must share no blocks."""
        parts = {name: vars(self)[name] for name in ("tensors", "like", "table", "mean", "_marker")}
        return {name: part for name, part in parts.items() if part is not None}

    @staticmethod
    def from_parts(form: Form, parts: dict[str, Any]) -> "Store":
        store = object.__new__(Store)
        vars(store).update({"table": None, "mean": None} | parts, form=form, end=0, lent=True, _blocks=None)
        return store.alias() if type(store._marker) is Tensor else store

    def append(self, k: Tensor, v: Tensor) -> None:
        end = self.end + k.shape[2]
        if self.form.is_plain:
            self.tensors["k"][:, :, self.end : end] = k
            self.tensors["v"][:, :, self.end : end] = v
        else:
            self.write(k, v, torch.full((self.rows,), end, dtype=torch.int32, device=k.device))
        self.end = end

    def write(self, k: Tensor, v: Tensor, seq_lens: Tensor) -> None:
        k = k if self.mean is None else k - self.mean
        k, v = (states.transpose(1, 2).to(self._dtype_of("k")).contiguous() for states in (k, v))
        xqa.append_kv(Place(self.tensors, self.table).kv(), k, v, seq_lens)

    def read(self, part: Part, start: int, end: int) -> Tensor:
        """Real values, `[rows, heads, end - start, dim]`: a view if the form is plain, and else a copy."""
        states = self._stored(part, start, end)
        if self.form.is_plain:
            return states
        if self.form.dtype is not None:
            scales = self._stored(f"{part}_token_scales", start, end).float()
            states = (_widened(states).unflatten(3, (scales.shape[3], -1)) * scales[..., None]).flatten(3)
        if part == "k" and self.mean is not None:
            states = states + self.mean
        return states.to(self.like[part].dtype).contiguous()

    def moved(self, start: int, end: int, spare: int, rows: Tensor | None = None) -> "Store":
        """New memory that begins with these tokens of these rows, bit for bit, and has room for `spare` more."""
        chosen: Any = slice(None) if rows is None else rows
        like = {part: states[chosen] for part, states in self.like.items()}
        bits = {name: _bits(self._stored(name, start, end))[chosen] for name in self.tensors}
        return Store(self.form, like, spare, None if self.mean is None else self.mean[chosen], bits)

    def rewind(self, end: int) -> None:
        """Lets the slots from `end` on be written again, unless somebody may still read them."""
        if self.is_seen_elsewhere() or not self.is_writable():
            return
        self.end = end
        if self.shares_blocks:
            self.share(list(range(self.rows)))

    def share(self, parents: list[int]) -> None:
        """Makes each row of a paged store a fork of its parent. Only the block being written is copied."""
        rows = range(self.rows)
        if self._blocks is None:  # until rows share blocks, the table is in order and a graph can build it
            self._blocks = xqa.BlockManager(self.tensors.values(), layout="HND")
            for row in rows:
                self._blocks.allocate(row, self.slots)
        blocks = self._blocks
        for row in rows:
            blocks.truncate(row, self.end)
            blocks.fork(row, ("parent", row))
            blocks.free(row)
        for row in rows:
            blocks.fork(("parent", parents[row]), row)
        for row in rows:
            blocks.free(("parent", row))
        for row in rows:
            blocks.allocate(row, self.slots - self.end)
        self.table = blocks.block_table(rows)
        self.mean = None if self.mean is None else self.mean[parents]

    def to(self, device: torch.device) -> "Store":
        if device == self.tensors["k"].device:
            return self
        store = self.alias()
        store.like = {part: states.to(device) for part, states in self.like.items()}
        store.tensors = {name: _bits(each).to(device).view(each.dtype) for name, each in self.tensors.items()}
        store.mean = None if self.mean is None else self.mean.to(device)
        store.table = None if self.table is None else self.table.to(device)
        return store if self._blocks is None else store.moved(0, self.end, 0)  # the manager knows the old memory

    def saved(self, start: int, end: int) -> "Saved":
        bits = {name: _bits(self._stored(name, start, end)) for name in self.tensors}
        return Saved(self.form, self.like, {name: compact(each) for name, each in bits.items()}, self.mean)

    def _dtype_of(self, part: Part) -> torch.dtype:
        """xqa appends keys and values of one type, but autocast gives them two."""
        if self.form.is_plain:
            return self.like[part].dtype
        return torch.promote_types(self.like["k"].dtype, self.like["v"].dtype)

    def _stored(self, name: str, start: int, end: int) -> Tensor:
        """`[rows, heads, end - start, width]`, with FP4 as bytes."""
        tensor = self.tensors[name]
        if tensor.dtype == FP4:
            tensor = _copy_of_bits(tensor) if torch.compiler.is_compiling() else _bits(tensor)
        if self.table is None:
            return tensor[:, :, start:end]
        tokens, size = torch.arange(start, end, device=tensor.device), tensor.shape[2]
        return _bits(tensor)[self.table[:, tokens // size], :, tokens % size].transpose(1, 2).view(tensor.dtype)


class Saved(NamedTuple):
    """A store's tokens as they were stored, without its spare room."""

    form: Form
    like: dict[Part, Tensor]
    bits: dict[str, Tensor]
    mean: Tensor | None

    def restored(self) -> Store:
        return Store(self.form, self.like, 0, self.mean, self.bits)


class Stored(NamedTuple):
    """The tokens of a store that one attention call is given."""

    store: Store
    start: int
    end: int

    def dense(self, part: Part) -> Tensor:
        return self.store.read(part, self.start, self.end)

    def states(self) -> tuple[Tensor, Tensor]:
        """The keys and values for attention."""
        if self.store.form.is_plain:
            return self.dense("k"), self.dense("v")
        source = self if torch.compiler.is_compiling() else Stored(self.store.alias(), self.start, self.end)
        keys, values = (
            lazy(source, part, (*like.shape[:2], self.end - self.start, like.shape[3]), like.dtype, like.device)
            for part, like in self.store.like.items()
        )
        return keys, values

    def place(self) -> Place:
        return Place(self.store.tensors, self.store.table, self.start, self.store.mean)


def mean_of(keys: Tensor, earlier: Tensor | None) -> Tensor:
    """What to take out of each head's keys. An earlier mean stays while it serves: keys then round as they did."""
    wide = keys.float().nan_to_num(0.0, 0.0, 0.0)
    mean = wide.mean(dim=2, keepdim=True).to(keys.dtype)
    if earlier is None or earlier.shape != mean.shape:
        return mean
    earlier = earlier.to(mean)
    old, new = ((wide - each).abs().amax(dim=3, keepdim=True).mean(dim=2, keepdim=True) for each in (earlier, mean))
    return torch.where(old <= 1.25 * new, earlier, mean)


def compact(tensor: Tensor) -> Tensor:
    """Saving a view would save its whole buffer."""
    if tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@torch.library.custom_op("xqa::_in_blocks", mutates_args=())  # Inductor cannot make a 4-bit tensor itself
def _in_blocks(bits: Tensor, columns: int, size: int, dtype: torch.dtype) -> Tensor:
    """Gives each row `columns` blocks of `size` slots, which begin with its tokens."""
    rows, heads, length, width = bits.shape
    tensor = _empty_blocks(bits, columns, size, dtype)
    by_token = _bits(tensor).view(rows, columns, heads, size, width).transpose(1, 2)
    whole, rest = divmod(length, size)
    by_token[:, :, :whole] = bits[:, :, : whole * size].unflatten(2, (whole, size))
    by_token[:, :, whole : whole + 1, :rest] = bits[:, :, None, whole * size :]
    # Spare slots can be seen: in a saved view, and behind an exported mask.
    by_token[:, :, whole : whole + 1, rest:] = by_token[:, :, whole + 1 :] = 0
    return tensor


def _empty_blocks(bits: Tensor, columns: int, size: int, dtype: torch.dtype) -> Tensor:
    rows, heads, _, width = bits.shape
    return bits.new_empty(rows * columns, heads, size, width, dtype=dtype)


@torch.library.custom_op("xqa::_copy_of_bits", mutates_args=())  # nor read one
def _copy_of_bits(tensor: Tensor) -> Tensor:
    return _bits(tensor).clone()


_in_blocks.register_fake(_empty_blocks)
_copy_of_bits.register_fake(lambda tensor: torch.empty_like(tensor, dtype=torch.uint8))


def _bits(tensor: Tensor) -> Tensor:
    """torch cannot index all of its narrow types."""
    return tensor.view(torch.uint8) if tensor.dtype.itemsize == 1 else tensor


def _widened(stored: Tensor) -> Tensor:
    if stored.dtype != torch.uint8:
        return stored.float()
    codes = stored.int()
    values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32, device=stored.device)
    return values[torch.stack([codes & 15, codes >> 4], dim=4).flatten(3)]
