"""Random tensors for a Spec, and the check of an implementation's answer against the reference."""

import math
from dataclasses import dataclass

import torch

import xqa
from support import formats, reference
from support.formats import FP4, FP8, bits
from support.spec import Spec, tree_mask
from support.storage import Storage
from support.target import Target

# The largest relative L2 error of any one token's head. A narrow cache gets no more: the reference reads what it holds.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 1.5e-3, torch.bfloat16: 8e-3}


def assert_rows_close(got, want, floor=0.0, dtype=None):
    """`floor` is the least norm that a row's error is measured against, and `dtype` that of the queries."""
    assert got.shape == want.shape
    tolerance, got = TOLERANCE[dtype or got.dtype], got.cpu().double()
    assert got.isfinite().all(), "the output holds NaN or Inf"
    error = (got - want).norm(dim=-1) / want.norm(dim=-1).clamp(min=floor).clamp(min=1e-300)
    assert (error <= tolerance).all(), f"a row is off by {error.max():.2e}, past {tolerance}"


@dataclass
class _Request:
    queries: slice  # its part of the flat new tokens
    new: torch.Tensor  # which of its tokens the call appends
    seen: torch.Tensor  # [queries, kv_heads, tokens]: how many times each counts
    distance: torch.Tensor
    rope_rows: torch.Tensor
    unrounded: dict = None  # "k" and "v", over their factors
    parts: dict = None  # as stored


class Problem:
    """`xqa.decode_attention(p.q, p.kv, p.seq_lens, **p.options)` is the call; `p.check(impl)` makes and judges it."""

    def __init__(self, spec=None, device="cpu", **fields):
        self.spec = spec = Spec(**fields) if spec is None else spec
        self.device = device
        self.appends = spec.append or spec.rope is not None
        for form in spec.formats:
            form.require()
        torch.manual_seed(spec.seed)
        self._draw_options()
        self._draw_new_tokens()
        self._draw_requests()

        target = Target("auto", device)
        self.kv = self.storage.cache(**{name: target.put(scale) for name, scale in self.scales.items()})
        self.seq_lens = self._indices(spec.seq_lens)
        self.options = {name: target.put(value) for name, value in self.logit_options.items()}
        self.options |= {
            "window": spec.window,
            "sink_tokens": spec.sink_tokens,
            "batch_invariant": spec.batch_invariant,
        }
        self.options["draft_mask"] = target.put(self.mask)
        for name in ("causal", "lookahead", "chunk", "shared_prefix"):
            if getattr(spec, name) != getattr(Spec, name):
                self.options[name] = getattr(spec, name)
        if spec.out_scale is not None:
            self.options["out_scale"] = (
                target.put(self.out_scale) if spec.out_scale == "tensor" else float(self.out_scale)
            )
        if spec.listed is not None:
            lists = self.lists if spec.lists_per_head else self.lists[:, 0]
            self.options["token_indices"] = self._in_form(lists.to(device, spec.index_dtype))
        self.bias = None
        if spec.mask is not None:
            self._draw_mask()
        if spec.qv:
            self.options["qv"] = self._as_argument(self.flat_qv)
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
            if spec.rope_positions:
                self.options["rope_positions"] = self._in_form(self.rope_rows.to(device, spec.index_dtype))
        if spec.fused or spec.fp8_out:
            nans = torch.full((*self.flat_q.shape[:2], self.v_dim), math.nan)
            self.options["out"] = self._as_argument(nans.to(FP8 if spec.fp8_out else spec.dtype))

    def run(self, impl):
        return Target(impl, self.device).decode(self.q, self.kv, self.seq_lens, return_lse=True, **self.options)

    def check(self, impl):
        inputs = [x for x in (self.q, self.options.get("k"), self.options.get("v")) if x is not None]
        inputs_before = [x.clone() for x in inputs]
        out, lse = self.run(impl)
        assert all(torch.equal(x, before) for x, before in zip(inputs, inputs_before, strict=True))
        self.check_cache()
        self.check_result(out, lse)

    def check_scores(self, impl, function):
        """`function` is xqa.index_scores or xqa.attention_scores. The spec must append nothing, and not be cyclic."""
        is_index = function is xqa.index_scores
        given = (
            torch.randn(self.flat_q.shape[:2]).to(self.spec.table_dtype) if is_index else self._expected()[1].float()
        )
        options = {name: x for name, x in self.options.items() if name not in ("sinks", "out", "out_scale")}
        got = Target(impl, self.device).call(function, self.q, self.kv, self.seq_lens, self._in_form(given), **options)
        assert got.dtype == torch.float32 and got.shape[:-1] == (*self.q.shape[:-2], self.spec.kv_heads)

        got = got.flatten(0, -3).cpu().double()
        want, sizes = torch.full_like(got, -math.inf if is_index else 0), torch.zeros_like(got)
        for request, q, k, _, options in self._real_requests():
            options.pop("sinks")
            options["head_weights" if is_index else "lse"] = given[request.queries].double()
            place = request.queries, slice(None), slice(len(k))
            want[place], sizes[place] = reference.scores(q, k, request.seen, request.distance, **options)
        # Each logit may be off by what `lse` may.
        bound = TOLERANCE[self.spec.dtype] * self._lse_gain() * sizes + 1e-5 * want.abs().nan_to_num(posinf=0) + 1e-30
        assert ((got == want) | ((got - want).abs() <= bound)).all(), f"off by {(got - want).nan_to_num(0).abs().max()}"

    def check_result(self, out, lse):
        """After an append, call `check_cache` first."""
        spec = self.spec
        assert (out.dtype, lse.dtype) == (FP8 if spec.fp8_out else spec.dtype, torch.float32)
        assert out.shape[:-1] == lse.shape == self.q.shape[:-1]
        want_out, want_lse, magnitude = self._expected()
        got, want_out = out.cpu().double().flatten(0, -3), want_out / self.out_scale
        if spec.fp8_out:  # forgive each element half a step
            want_out = want_out.clamp(-448, 448)
            rounding = 2 ** (got.abs().log2().floor().clamp(min=-6) - 4)
            got = got - (got - want_out).clamp(-rounding, rounding)
        # Rounding errors follow the size of the terms, which may cancel; fp16 also has no digits below 2^-24.
        assert_rows_close(got, want_out, magnitude / self.out_scale + 1e-4 * (magnitude > 0), spec.dtype)
        torch.testing.assert_close(
            lse.flatten(0, -2).cpu().double(), want_lse, atol=TOLERANCE[self.spec.dtype] * self._lse_gain(), rtol=1e-5
        )

    def check_cache(self):
        """The new tokens are stored, and nothing else has changed."""
        after = [pool.clone() for pool in self.storage.pools]
        for index, request in enumerate(self.requests):
            got = self.storage.read(index, request.new)
            for side, form in zip("k" if self.spec.values_in_keys else "kv", self.spec.formats, strict=False):
                exact = side == "v" or self.spec.rope is None
                _check_stored(
                    got[side], got.get(f"{side}_token_scales"), request.unrounded[side][request.new], form, exact
                )
            # A rotated key may round either way, and attention is judged on what the cache holds.
            for name, part in got.items():
                bits(request.parts[name])[request.new] = bits(part)

        for pool, before in zip(self.storage.pools, self.pools_before, strict=True):
            pool.copy_(before)
        for index, request in enumerate(self.requests):
            self.storage.write(index, request.new[:, None], request.parts)
        unchanged = all(torch.equal(pool, was) for pool, was in zip(self.storage.pools, after, strict=True))
        assert unchanged, "the call wrote outside its new tokens' slots"

    def _rounds_queries_again(self):
        return self.spec.rope is not None or self.spec.channel_scales

    def _lse_gain(self):
        """A query that is rotated or scaled may be rounded to its dtype again, which moves each logit in proportion."""
        channels = self.spec.dim + self.spec.qv * self.v_dim
        return 2 * max(1, abs(self.spec.scale or 0) * channels**0.5) if self._rounds_queries_again() else 1

    def _real_requests(self):
        """Each request, with the reference's arguments for it."""
        spec = self.spec
        for index, request in enumerate(self.requests):
            q = self._rotated(self.flat_q[request.queries], request.rope_rows)
            k, v = (
                formats.widen(request.parts[x], request.parts.get(f"{x}_token_scales")) * self._factor(x) for x in "kv"
            )
            if spec.qv:
                q, k = torch.cat([q, self.flat_qv[request.queries]], dim=-1), torch.cat([k, v], dim=-1)
            options = dict(self.logit_options)
            if spec.alibi and spec.slopes_per_request:
                options["alibi_slopes"] = options["alibi_slopes"][index]
            if self.bias is not None:
                options["bias"] = self.bias[request.queries, :, : len(k)]
            yield request, q, k, v, options

    def _expected(self):
        out = torch.zeros(*self.flat_q.shape[:2], self.v_dim, dtype=torch.float64)
        lse, magnitude = torch.full_like(out[..., 0], -math.inf), torch.zeros_like(out[..., 0])
        for request, q, k, v, options in self._real_requests():
            both, lse[request.queries] = reference.attention(
                q, k, torch.cat([v, v.abs()], dim=-1), request.seen, request.distance, **options
            )
            out[request.queries] = both[..., : self.v_dim]
            if self.v_dim < 32 or self._rounds_queries_again():  # too few channels to average out, or a second rounding
                magnitude[request.queries] = both[..., self.v_dim :].norm(dim=-1)
            else:
                magnitude[request.queries] = out[request.queries].norm(dim=-1)
        return out, lse, magnitude

    def _factor(self, side):
        factor = torch.as_tensor(self.scales[f"{side}_scale"], dtype=torch.float32)
        return factor if factor.dim() == 2 else factor.reshape(-1, 1)

    def _draw_factor(self, form, dim):
        """Of a size that puts values of order one in the middle of the format's range."""
        spec = self.spec
        unit = {torch.int8: 0.03, FP4: 0.5}.get(form.storage, 0.02 if form.storage.itemsize == 1 else 1.0)
        if spec.channel_scales:
            return unit * (0.5 + torch.rand(spec.kv_heads, dim))
        per_head = unit * (0.5 + torch.rand(spec.kv_heads))
        kind = spec.kv_scales or ("float" if form.storage.itemsize == 1 else None)
        return {None: 1.0, "float": per_head[0].item(), "tensor": per_head[0], "per_head": per_head}[kind]

    def _draw_options(self):
        spec = self.spec
        self.v_dim = spec.dims[1]
        slopes = 0.3 * torch.rand(*[len(spec.seq_lens)] * spec.slopes_per_request, spec.heads) ** 2
        self.logit_options = {
            "scale": spec.scale,
            "softcap": spec.softcap,
            "sinks": (2 * torch.randn(spec.heads)).to(spec.table_dtype) if spec.sinks else None,
            "alibi_slopes": slopes.to(spec.table_dtype) if spec.alibi else None,
        }

        k_scale, v_scale = map(self._draw_factor, spec.formats, spec.dims)
        if spec.values_in_keys:
            v_scale = k_scale[:, : self.v_dim] if spec.channel_scales else k_scale
        self.scales = {"k_scale": k_scale, "v_scale": v_scale}
        self.out_scale = 1.0 if spec.out_scale is None else (0.005 if spec.fp8_out else 1) * (0.5 + torch.rand(()))

        batch, side = len(spec.seq_lens) + spec.spare_rows, max(spec.counts, default=0)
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
        self.flat_qv = torch.randn(tokens, spec.heads, self.v_dim).to(spec.dtype) if spec.qv else None
        # What belongs to no request stays out of range.
        self.rope_rows = torch.full((tokens,), 2**31 - 1)
        self.lists = torch.zeros(
            tokens, spec.kv_heads if spec.lists_per_head else 1, spec.listed or 0, dtype=torch.long
        )

    def _draw_requests(self):
        spec, first = self.spec, 0
        self.requests = []
        for index, (length, count) in enumerate(zip(spec.seq_lens, spec.counts, strict=True)):
            queries = slice(first, first := first + count)
            mask = torch.ones(count, count).tril().bool() if self.mask is None else self.mask[index, :count, :count]
            start = spec.seq_starts[index] if spec.seq_starts else 0
            limits = spec.window, spec.sink_tokens, spec.chunk, spec.causal, spec.lookahead
            seen, distance = reference.visibility(length, mask, start, *limits)
            seen = seen[:, None].expand(-1, spec.kv_heads, -1)
            if spec.listed is not None:
                seen = seen * reference.listings(self._draw_lists(queries, length), length)
            self.rope_rows[queries] = reference.positions(length, mask)[0]
            if spec.rope_positions:  # a query that has no token may name any row
                rows = torch.randint(len(self.tables[0]), (count,))
                self.rope_rows[queries] = rows.where(torch.arange(count) >= count - length, -1)
            new = (torch.arange(length) >= length - count) & self.appends
            self.requests.append(_Request(queries, new, seen, distance, self.rope_rows[queries]))
            self._draw_tokens(self.requests[-1], length)

        needed = [request.seen.any(dim=0).T.bool() for request in self.requests]
        for mask in needed[1:]:
            prefix = mask[: spec.shared_prefix]
            needed[0][: len(prefix)] |= prefix
            prefix.fill_(False)
        used = [mask.any(dim=1) | request.new for mask, request in zip(needed, self.requests, strict=True)]
        self.storage = Storage(spec, used, self.device)
        for index, request in enumerate(self.requests):
            self.storage.write(index, needed[index] & ~request.new[:, None], request.parts)
        self.pools_before = [pool.clone() for pool in self.storage.pools]

    def _draw_mask(self):
        """Holes and hidden runs, shared along some axes, in the strides of SDPA's mask or with gaps."""
        spec, width = self.spec, max(*self.spec.seq_lens, 0) + int(torch.randint(3, ()))
        full = (*self._in_form(self.flat_q).shape[:-1], width)
        shape = (*(size if torch.rand(()) < 0.6 else 1 for size in full[:-1]), width)
        runs = (torch.rand(width // 40 + 1) < 0.7).repeat_interleave(40)[:width]
        shown = runs & (torch.rand(shape) < [0.7, 1, 0.7, 0.05][spec.seed % 4])
        bias = torch.randn(shape).to(spec.dtype if spec.mask == "bias" else torch.float32) * (spec.mask != "bool")
        bias = bias.masked_fill(~shown, -math.inf)
        mask = (shown if spec.mask == "bool" else bias).to(self.device)
        if spec.fused:
            mask = (
                mask.repeat_interleave(2, dim=-1)[..., ::2]
                if spec.misalign
                else mask.transpose(-2, -3).contiguous().transpose(-2, -3)
            )
        self.options["mask"], self.bias = mask, bias.double().expand(full).flatten(0, -3)

    def _draw_lists(self, queries, length):
        """Any tokens, half of them late enough for a window to show; with repeats, and entries out of range."""
        lists = self.lists[queries].random_(length + 2)
        lists -= 1
        lists.copy_(lists.where(torch.rand(lists.shape) < 0.5, length - torch.randint(20, lists.shape)))
        far = 2**32 if self.spec.index_dtype == torch.int64 else -(2**30)
        return lists.add_(far * (torch.rand(lists.shape) < 0.05))

    def _draw_tokens(self, request, length):
        spec, new = self.spec, int(request.new.sum())
        fresh = self._rotated(self.flat_k[request.queries], request.rope_rows), self.flat_v[request.queries]
        request.unrounded, request.parts = {}, {}
        for side, form, dim, appended in zip("kv", spec.formats, spec.dims, fresh, strict=True):
            x = torch.randn(length, spec.kv_heads, dim)
            if form.scale is not None:  # so that a neighbour's scale would show
                sizes = 2 ** (2.5 * torch.rand(length, spec.kv_heads, form.groups(dim), 1) - 2)
                x.unflatten(-1, (form.groups(dim), -1)).mul_(sizes)
            if new > 0:
                x[-new:] = appended[-new:]
            request.unrounded[side] = x / self._factor(side)
            stored = formats.store(request.unrounded[side], form)
            for name, part in zip((side, f"{side}_token_scales"), stored, strict=True):
                if part is not None:
                    in_keys = side == "v" and spec.values_in_keys
                    request.parts[name] = request.parts["k" + name[1:]][..., : part.shape[-1]] if in_keys else part
        if self.requests[0] is not request and length > 0:
            for name, part in request.parts.items():
                bits(part)[: spec.shared_prefix] = bits(self.requests[0].parts[name])[: spec.shared_prefix]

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
        wider = torch.zeros(tokens, heads + spec.fused, spec.misalign + dim, device=self.device).to(flat.dtype)
        return self._in_form(wider[:, :heads, spec.misalign :].copy_(flat))

    def _in_form(self, flat):
        spec = self.spec
        is_flat = not isinstance(spec.q_lens, int) or spec.q_lens == 1
        return flat if is_flat else flat.unflatten(0, (len(spec.seq_lens), spec.q_lens))


def _check_stored(got, scales, unrounded, form, exact):
    """Bit for bit; or, for rotated keys, within a step, and nearly always bit for bit."""

    def compare(got, want):
        dtype, got, want = got.dtype, formats.widen(got), formats.widen(want)
        assert ((got - want).abs() <= (0 if exact else formats.step_at(want, dtype))).all(), (got, want)
        assert dtype == torch.float32 or (got != want).sum() <= 2 + got.numel() // 20

    if scales is not None:
        compare(scales, formats.choose_scales(unrounded, form))
    compare(got, formats.store(unrounded, form, scales)[0])
