"""Random tensors for a Spec, and the check of an implementation's answer against the reference."""

import math
from dataclasses import dataclass

import torch

import xqa
from support import reference
from support.spec import Spec, tree_mask
from support.storage import Storage, bits
from support.target import Target

# The largest relative L2 error of any one token's head. An 8-bit cache gets no more: the reference reads what it holds.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 1.5e-3, torch.bfloat16: 8e-3}


def assert_rows_close(got, want, floor=0.0):
    """`floor` is the least norm that a row's error is measured against."""
    assert got.shape == want.shape
    tolerance, got = TOLERANCE[got.dtype], got.cpu().double()
    assert got.isfinite().all(), "the output holds NaN or Inf"
    error = (got - want).norm(dim=-1) / want.norm(dim=-1).clamp(min=floor).clamp(min=1e-300)
    assert (error <= tolerance).all(), f"a row is off by {error.max():.2e}, past {tolerance}"


@dataclass
class _Request:
    queries: slice  # its part of the flat new tokens
    new: torch.Tensor  # which of its tokens the call appends
    seen: torch.Tensor
    distance: torch.Tensor
    query_positions: torch.Tensor
    k: torch.Tensor = None  # as stored
    v: torch.Tensor = None


class Problem:
    """`xqa.decode_attention(p.q, p.kv, p.seq_lens, **p.options)` is the call; `p.check(impl)` makes and judges it."""

    def __init__(self, spec=None, device="cpu", **fields):
        self.spec = spec = Spec(**fields) if spec is None else spec
        self.device = device
        self.appends = spec.append or spec.rope is not None
        torch.manual_seed(spec.seed)
        self._draw_options()
        self._draw_new_tokens()
        self._draw_requests()

        target = Target("auto", device)
        self.kv = self.storage.cache(**{name: target.put(scale) for name, scale in self.scales.items()})
        self.seq_lens = self._indices(spec.seq_lens)
        self.options = {name: target.put(value) for name, value in self.logit_options.items()}
        self.options |= {"window": spec.window, "sink_tokens": spec.sink_tokens, "draft_mask": target.put(self.mask)}
        self.options["batch_invariant"] = spec.batch_invariant
        if spec.seq_starts is not None:
            self.options["seq_starts"] = self._indices(spec.seq_starts)
        if not isinstance(spec.q_lens, int):
            self.options["cu_seqlens_q"] = self._indices([0, *(request.queries.stop for request in self.requests)])
            self.options["max_q_len"] = max(spec.counts)
        self.q = self._as_argument(self.flat_q)
        if self.appends:
            self.options["k"] = self._as_argument(self.flat_k)
            self.options["v"] = None if spec.values_in_keys else self._as_argument(self.flat_v)
        if spec.rope is not None:
            tables = (table.to(device) for table in self.tables)
            self.options["rope"] = xqa.Rope(*tables, interleaved=spec.rope == "interleaved")
        if spec.fused:
            self.options["out"] = self._as_argument(torch.full((*self.flat_q.shape[:2], self.v_dim), math.nan))

    def run(self, impl):
        return Target(impl, self.device).decode(self.q, self.kv, self.seq_lens, return_lse=True, **self.options)

    def check(self, impl):
        inputs = [x for x in (self.q, self.options.get("k"), self.options.get("v")) if x is not None]
        inputs_before = [x.clone() for x in inputs]
        out, lse = self.run(impl)
        assert all(torch.equal(x, before) for x, before in zip(inputs, inputs_before, strict=True))
        self.check_cache()
        self.check_result(out, lse)

    def check_result(self, out, lse):
        """After an append, call `check_cache` first."""
        assert (out.dtype, lse.dtype) == (self.spec.dtype, torch.float32)
        assert out.shape[:-1] == lse.shape == self.q.shape[:-1]
        want_out, want_lse, magnitude = self._expected()
        # Rounding errors follow the size of the terms, which may cancel; fp16 also has no digits below 2^-24.
        assert_rows_close(out.flatten(0, -3), want_out, floor=magnitude + 1e-4 * (magnitude > 0))
        torch.testing.assert_close(
            lse.flatten(0, -2).cpu().double(), want_lse, atol=TOLERANCE[self.spec.dtype] * self._lse_gain(), rtol=1e-5
        )

    def check_cache(self):
        """The new tokens are stored, and nothing else has changed."""
        after = [bits(pool).clone() for pool in self.storage.pools]
        for index, request in enumerate(self.requests):
            k, v = self.storage.read(index, request.new)
            self._check_stored(k, request.k.float()[request.new], exact=self.spec.rope is None)
            self._check_stored(
                v, request.v.float()[request.new], exact=self.spec.rope is None or not self.spec.values_in_keys
            )
            # A rotated key may round either way, and attention is judged on what the cache holds.
            bits(request.k)[request.new], bits(request.v)[request.new] = bits(k), bits(v)

        for pool, before in zip(self.storage.pools, self.pools_before, strict=True):
            bits(pool).copy_(before)
        for index, request in enumerate(self.requests):
            self.storage.write(index, request.new, request.k, request.v)
        unchanged = all(torch.equal(bits(pool), was) for pool, was in zip(self.storage.pools, after, strict=True))
        assert unchanged, "the call wrote outside its new tokens' slots"

    @staticmethod
    def _check_stored(got, want, exact):
        step = (0, 1) if got.dtype == torch.int8 else (torch.finfo(got.dtype).eps, torch.finfo(got.dtype).tiny + 1e-4)
        rtol, atol = (0, 0) if exact else step
        torch.testing.assert_close(got.float(), want.float(), rtol=rtol, atol=atol)
        assert got.dtype == torch.float32 or (got.float() != want.float()).sum() <= 2 + got.numel() // 20

    def _lse_gain(self):
        """A rotated query may be rounded to its dtype again, which moves each logit in proportion to its size."""
        return 1 if self.spec.rope is None else 2 * max(1, abs(self.spec.scale or 0) * self.spec.dim**0.5)

    def _expected(self):
        spec = self.spec
        out = torch.zeros(*self.flat_q.shape[:2], self.v_dim, dtype=torch.float64)
        lse, magnitude = torch.full_like(out[..., 0], -math.inf), torch.zeros_like(out[..., 0])
        for request in self.requests:
            q = self._rotated(self.flat_q[request.queries], request.query_positions)
            k = reference.load(request.k, self.scales["k_scale"])
            v = reference.load(request.v, self.scales["v_scale"])
            both, lse[request.queries] = reference.attention(
                q, k, torch.cat([v, v.abs()], dim=-1), request.seen, request.distance, **self.logit_options
            )
            out[request.queries] = both[..., : self.v_dim]
            if self.v_dim < 32 or spec.rope is not None:  # too few channels to average out, or a second rounding
                magnitude[request.queries] = both[..., self.v_dim :].norm(dim=-1)
            else:
                magnitude[request.queries] = out[request.queries].norm(dim=-1)
        return out, lse, magnitude

    def _draw_options(self):
        spec = self.spec
        self.v_dim = spec.v_dim or spec.dim
        self.logit_options = {
            "scale": spec.scale,
            "softcap": spec.softcap,
            "sinks": (2 * torch.randn(spec.heads)).to(spec.table_dtype) if spec.sinks else None,
            "alibi_slopes": (0.3 * torch.rand(spec.heads) ** 2).to(spec.table_dtype) if spec.alibi else None,
        }

        kind = spec.kv_scales or ("float" if spec.kv_dtype else None)
        unit = {None: 1.0, torch.int8: 0.03}.get(spec.kv_dtype, 0.02)
        k_scale, v_scale = unit * (0.5 + torch.rand(2, spec.kv_heads))
        v_scale = k_scale if spec.values_in_keys else v_scale
        form = {None: lambda _: 1.0, "float": lambda x: x[0].item(), "tensor": lambda x: x[0], "per_head": lambda x: x}
        self.scales = {"k_scale": form[kind](k_scale), "v_scale": form[kind](v_scale)}

        batch, side = len(spec.seq_lens), max(spec.counts, default=0)
        self.mask = None
        if spec.draft_mask == "any":
            self.mask = torch.rand(batch, side, side) < 0.5
        elif spec.draft_mask == "tree":
            trees = [[int(torch.randint(-1, draft, ())) for draft in range(side)] for _ in range(batch)]
            self.mask = torch.stack([tree_mask(parents) for parents in trees])

        angles = 7 * torch.rand(max(*spec.seq_lens, 0, 1), (spec.rotated_dim or spec.dim) // 2)
        self.tables = angles.cos().to(spec.table_dtype), angles.sin().to(spec.table_dtype)

    def _draw_new_tokens(self):
        spec = self.spec
        tokens = sum(spec.counts) + spec.padding_tokens
        self.flat_q = torch.randn(tokens, spec.heads, spec.dim).to(spec.dtype)
        self.flat_k = torch.randn(tokens, spec.kv_heads, spec.dim).to(spec.dtype)
        self.flat_v = torch.randn(tokens, spec.kv_heads, self.v_dim).to(spec.dtype)

    def _draw_requests(self):
        spec, first = self.spec, 0
        self.requests = []
        for index, (length, count) in enumerate(zip(spec.seq_lens, spec.counts, strict=True)):
            mask = torch.ones(count, count).tril().bool() if self.mask is None else self.mask[index, :count, :count]
            start = spec.seq_starts[index] if spec.seq_starts else 0
            request = _Request(
                slice(first, first := first + count),
                (torch.arange(length) >= length - count) & self.appends,
                *reference.visibility(length, mask, start, spec.window, spec.sink_tokens),
                reference.positions(length, mask)[0],
            )
            self._draw_tokens(request, length)
            self.requests.append(request)

        needed = [request.seen.any(dim=0) for request in self.requests]
        used = [mask | request.new for mask, request in zip(needed, self.requests, strict=True)]
        self.storage = Storage(spec, used, self.device)
        for index, request in enumerate(self.requests):
            self.storage.write(index, needed[index] & ~request.new, request.k, request.v)
        self.pools_before = [bits(pool).clone() for pool in self.storage.pools]

    def _draw_tokens(self, request, length):
        spec, new = self.spec, int(request.new.sum())
        k, v = torch.randn(length, spec.kv_heads, spec.dim), torch.randn(length, spec.kv_heads, self.v_dim)
        if new > 0:
            k[-new:] = self._rotated(self.flat_k[request.queries], request.query_positions)[-new:]
            v[-new:] = self.flat_v[request.queries][-new:]
        dtype = spec.kv_dtype or spec.dtype
        request.k = reference.store(k, self.scales["k_scale"], dtype)
        request.v = reference.store(v, self.scales["v_scale"], dtype)
        if spec.values_in_keys:
            request.v = request.k[..., : self.v_dim]

    def _rotated(self, vectors, positions):
        if self.spec.rope is None:
            return vectors
        cos, sin = (table[positions.clamp(min=0)] for table in self.tables)
        rotated = reference.rotate(vectors, cos, sin, self.spec.rope == "interleaved")
        return rotated.where(positions[:, None, None] >= 0, vectors)

    def _indices(self, values):
        return torch.tensor(values, dtype=self.spec.index_dtype, device=self.device)

    def _as_argument(self, flat):
        """`[tokens, heads, dim]` in the call's form and the spec's strides."""
        spec = self.spec
        tokens, heads, dim = flat.shape
        wider = torch.zeros(tokens, heads + spec.fused, spec.misalign + dim, dtype=spec.dtype, device=self.device)
        view = wider[:, :heads, spec.misalign :].copy_(flat)
        is_flat = not isinstance(spec.q_lens, int) or spec.q_lens == 1
        return view if is_flat else view.unflatten(0, (len(spec.seq_lens), spec.q_lens))
