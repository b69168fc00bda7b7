"""A budget reads the first tokens, the newest and the best of the rest, and never more."""

import copy

import pytest
import torch
from cache_keyword import using
from tiny_models import assert_close, generate, tiny

import xqa
from xqa.integrations.transformers import XQACache, enable
from xqa.integrations.transformers._lazy import attend

FP4 = torch.float4_e2m1fn_x2
LENGTHS, STARTS = torch.tensor([400, 333, 400]), torch.tensor([0, 13, 390])


@pytest.fixture(autouse=True)
def no_grad():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("budget", [2, 9, 24, 64, 100, 330, 1000])
@pytest.mark.parametrize("by_mask", [False, True])
def test_a_list_has_the_first_and_the_newest_and_no_token_twice(budget, by_mask):
    q, keys, tokens = torch.randn(3, 3, 4, 16), torch.randn(3, 2, 400, 16), torch.arange(400)
    ends = LENGTHS[:, None] - torch.tensor([2, 1, 0])
    seen = (STARTS[:, None, None] <= tokens) & (tokens < ends[..., None])
    options = {"mask": seen[:, :, None], "causal": False} if by_mask else {"seq_starts": STARTS}
    summaries = xqa.summarize_keys(keys[:, :, : 400 - budget // 8], budget)
    listed = xqa.choose_tokens(q, summaries, torch.full((3,), 400) if by_mask else LENGTHS, **options)
    assert listed.shape == (3, 3, 2, budget)

    counts = (listed[..., None] == tokens).sum(dim=3) * seen[:, :, None]
    assert counts.max() == 1
    assert counts.take_along_dim(STARTS.view(3, 1, 1, 1), dim=3).all()
    assert counts.take_along_dim(ends[..., None, None] - 1, dim=3).all()
    visible = seen.sum(dim=2, keepdim=True)
    assert (counts.sum(dim=3) >= torch.where(visible <= budget, visible, budget - 14)).all()


def test_each_head_of_a_group_gets_the_token_that_it_wants():
    q, keys = torch.randn(1, 4, 32), torch.randn(1, 2, 2000, 32)
    keys[:, :, :, 0], q[:, :, 0] = 1, torch.tensor([0.0, 200, 0, -200])  # which shifts a head's logits alike
    wanted = torch.tensor([[100, 777], [1203, 1500]])
    for head, token in enumerate(wanted.flatten()):
        keys[0, head // 2, token, 1:] = 6 * q[0, head, 1:]
    listed = xqa.choose_tokens(q, xqa.summarize_keys(keys, 100), torch.tensor([2000]))
    assert (listed[0, :, None] == wanted[..., None]).any(dim=2).all()


def test_a_block_is_chosen_for_one_key_that_its_neighbour_cancels():
    """The mean of such a block is nothing, and every other block has as wide a pair."""
    q, pairs = torch.randn(1, 1, 64), 4 * torch.randn(1, 1, 500, 64)
    keys = torch.randn(1, 1, 3000, 64) + 1000 * torch.randn(64)  # far more in common than 8 bits could hold
    pairs[0, 0, 200] = 4 * q[0, 0]
    keys[:, :, 2::6] += pairs
    keys[:, :, 3::6] -= pairs
    assert 1202 in xqa.choose_tokens(q, xqa.summarize_keys(keys, 48), torch.tensor([3000]))


@pytest.mark.parametrize("budget", [768, 1600])
def test_a_rare_key_is_found_among_common_ones_that_differ_more(budget):
    """As a pass key's digits are among words."""
    q, words, wanted = torch.randn(1, 1, 64), 2 * torch.randn(20, 64), torch.arange(300, 11_000, 531)
    keys = (words[torch.randint(20, (12_000,))] + 0.1 * torch.randn(12_000, 64))[None, None]
    keys[0, 0, wanted] = q[0, 0]
    assert torch.isin(wanted, xqa.choose_tokens(q, xqa.summarize_keys(keys, budget), torch.tensor([12_000]))).all()


@pytest.mark.parametrize("budget", [24, 47, 48, 100, 768, 1536, 1543])
def test_summaries_that_lag_by_a_window_give_the_same_list(budget):
    q, keys = torch.randn(1, 2, 16), torch.randn(1, 1, 2600, 16)
    whole = xqa.summarize_keys(keys, budget)
    for length in range(whole.tokens - 9, whole.tokens + 9):
        lagging = whole.select(slice(None), length - 1)
        assert length - lagging.tokens <= whole.window
        listed, expected = (xqa.choose_tokens(q, each, torch.tensor([length])) for each in (lagging, whole))
        assert torch.equal(listed.sort().values, expected.sort().values)


def test_summaries_grow_and_shrink_as_their_keys_do():
    keys, rows = torch.randn(2, 2, 100, 16), torch.tensor([1, 1, 0])
    whole, begun = xqa.summarize_keys(keys, 100), xqa.summarize_keys(keys[:, :, :40], 100)
    torch.testing.assert_close(xqa.summarize_keys(keys[:, :, begun.tokens :], 100, begun), whole)
    torch.testing.assert_close(whole.select(rows, 40), xqa.summarize_keys(keys[rows, :, :40], 100))
    assert whole.select(rows, 1000).tokens == whole.tokens == 96
    assert whole.select(rows, -5).tokens == xqa.summarize_keys(keys[:, :, :5], 100).tokens == 0
    torch.testing.assert_close(xqa.summarize_keys(keys, 100, xqa.summarize_keys(keys[:, :, :5], 100)), whole)
    for other in (keys[:1], 100), (keys, 200):
        with pytest.raises(ValueError, match="cannot extend"):
            xqa.summarize_keys(*other, begun)


def test_a_long_prompt_is_summarised_as_its_pieces_are():
    keys, grown = torch.randn(4, 8, 1800, 16), None
    for piece in keys.split(320, dim=2):
        grown = xqa.summarize_keys(piece, 200, grown)
    torch.testing.assert_close(xqa.summarize_keys(keys, 200), grown)


def test_lengths_and_starts_may_be_unsigned():
    q, summaries = torch.randn(3, 4, 16), xqa.summarize_keys(torch.randn(3, 2, 400, 16), 48)
    signed, unsigned = (
        xqa.choose_tokens(q, summaries, LENGTHS.to(dtype), seq_starts=STARTS.to(dtype))
        for dtype in (torch.int64, torch.uint32)
    )
    assert torch.equal(signed, unsigned)


@pytest.mark.parametrize("padding, shared", [(torch.nan, 0), (1e30, 0), (0, 1e5)])
def test_padding_may_hold_anything(padding, shared):
    q, keys = torch.randn(1, 2, 16), torch.randn(1, 1, 900, 16)
    wanted = torch.tensor([123, 217, 400, 650])
    keys[0, 0, wanted] += 4 * q[0, 0]
    keys += shared * torch.randn(16)
    keys[:, :, :50], keys[:, :, 800:] = padding, torch.inf
    listed = xqa.choose_tokens(q, xqa.summarize_keys(keys, 60), torch.tensor([800]), seq_starts=torch.tensor([50]))
    assert torch.isin(wanted, listed).all()
    assert len(listed[(listed >= 50) & (listed < 800)].unique()) >= 50


def test_wild_padding_that_takes_all_of_a_windows_clusters_spoils_no_other_window():
    q, keys = torch.randn(1, 2, 32), torch.randn(1, 1, 9000, 32)
    wanted = torch.arange(260, 8000, 501)
    keys[0, 0, wanted] += 3 * q[0, 0]
    keys[:, :, :200], keys[:, :, 8600:] = 1e9 * torch.randn(200, 32), 1e9 * torch.randn(400, 32)
    summaries, ends = (
        xqa.summarize_keys(keys, 1600),
        {"seq_lens": torch.tensor([8600]), "seq_starts": torch.tensor([200])},
    )
    assert torch.isin(wanted, xqa.choose_tokens(q, summaries, **ends)).all()


@pytest.mark.parametrize("impl", ["cpu", "torch"])
def test_a_mask_that_shows_few_tokens_far_apart_gets_them_all(impl):
    q, summaries = torch.randn(1, 2, 16), xqa.summarize_keys(torch.randn(1, 1, 3000, 16), 200)
    for middle in range(1000, 1024, 6):
        shown = torch.tensor([3, middle, 2999])
        mask = torch.isin(torch.arange(3000), shown)[None, None]
        assert torch.isin(shown, xqa.choose_tokens(q, summaries, torch.tensor([3000]), mask=mask, impl=impl)).all()


@pytest.mark.parametrize("budget", [1, 8.0])
def test_wrong_budgets(budget):
    with pytest.raises(ValueError, match=r"^budget "):
        xqa.summarize_keys(torch.zeros(1, 1, 32, 8), budget)


@pytest.mark.parametrize(
    "wrong",
    [
        {"q": torch.zeros(2, 1, 8)},
        {"q": torch.zeros(1, 1, 16)},
        {"mask": torch.zeros(1, 32)},
        {"summaries": torch.zeros(1, 1, 32, 8)},
    ],
    ids=list,
)
def test_wrong_arguments(wrong):
    summaries = xqa.summarize_keys(torch.zeros(1, 1, 32, 8), 8)
    right = {"q": torch.zeros(1, 1, 8), "summaries": summaries, "seq_lens": torch.tensor([32])}
    with pytest.raises(TypeError if "summaries" in wrong else ValueError, match=f"^{next(iter(wrong))} "):
        xqa.choose_tokens(**right | wrong)


def padded(*lengths):
    ids = torch.randint(1, 64, (len(lengths), max(lengths)))
    mask = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


@pytest.mark.parametrize(
    ("architecture", "form"),
    [
        ("llama", {}),
        ("llama", {"dtype": FP4, "block_size": 4}),
        ("gpt_oss", {"dtype": torch.int8}),
        ("deepseek_v3", {}),
    ],
    ids=str,
)
def test_a_request_within_the_budget_is_exact_beside_one_that_is_not(architecture, form, xqa_calls):
    model, inputs = tiny(architecture, head_dim=16), padded(150, 40)
    enable(model)
    _, exact = generate(model, **inputs, **using(XQACache(model.config, **form)))
    xqa_calls.clear()
    _, logits = generate(model, **inputs, **using(XQACache(model.config, budget=48, **form)))
    assert {call["token_indices"].shape[-1] for call in xqa_calls if "token_indices" in call} == {48}
    assert_close(logits[:, 1], exact[:, 1])
    assert not torch.allclose(logits[1, 0], exact[1, 0], atol=1e-3)


@pytest.mark.parametrize("form", [{}, {"block_size": 4}], ids=str)
def test_drafts_and_reordered_rows_choose_as_plain_steps_do(form):
    def logits(cache, tokens):
        return model(tokens, **using(cache)).logits

    model, ids = tiny(), torch.randint(1, 64, (2, 230))
    enable(model)
    logits(cache := XQACache(model.config, budget=64, **form), ids[:, :200])
    plain = copy.deepcopy(cache)
    expected = torch.cat([logits(plain, token) for token in ids[:, 200:].split(1, dim=1)], dim=1)

    logits(cache, torch.randint(1, 64, (2, 20)))
    cache.crop(-20)
    cache.reorder_cache(torch.tensor([1, 0]))
    drafted = torch.cat([logits(cache, drafts) for drafts in ids[:, 200:].flip(0).split(5, dim=1)], dim=1)
    assert_close(drafted, expected.flip(0))


def test_a_step_reads_nothing_back_from_the_device():
    class Reads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            assert func.__name__ not in {"item", "tolist", "__bool__", "__int__", "__index__", "nonzero", "equal"}
            return func(*args, **kwargs or {})

    cache = XQACache(tiny().config, dtype=FP4, block_size=4, budget=48)
    cache.update(*torch.randn(2, 2, 2, 200, 16), 0)
    with Reads():
        for length in range(201, 212):
            states = cache.update(*torch.randn(2, 2, 2, 1, 16), 0)
            out = attend(torch.randn(2, 1, 4, 16), *states, mask=torch.rand(2, 1, 1, length) < 0.9)
    assert out.isfinite().all()


def test_a_budget_that_stock_attention_ignores_says_so():
    model = tiny()
    with pytest.warns(UserWarning, match="budget has no effect"):
        generate(model, **padded(30), **using(XQACache(model.config, budget=16)))
