"""The shorter RoPE gives stock's bits, and leaves every other function and call alone."""

import copy
import pickle
from functools import partial
from types import MethodType

import pytest
import torch
from tiny_models import tiny
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb
from transformers.models.modernbert.modeling_modernbert import apply_rotary_pos_emb as in_float32

from xqa.integrations.transformers import disable, enable
from xqa.integrations.transformers._rope import rope_of, rotate

pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.skipif(not hasattr(apply_rotary_pos_emb, "kernel_layer_name"), reason="it needs the kernels package"),
]


class Ops(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **kwargs or {})


def first_rope(model):
    return rope_of(next(module for module in model.modules() if rope_of(module)))


def ops_of(rope, *arguments, **keywords):
    """How many it takes to give stock's bits."""
    for ours, stock in zip(rope(*arguments, **keywords), apply_rotary_pos_emb(*arguments, **keywords), strict=True):
        torch.testing.assert_close(ours, stock, rtol=0, atol=0)
    with Ops() as ops:
        rope(*arguments, **keywords)
    return ops.count


def arguments_of(batch=3, rows=1, tokens=1, dtype=torch.float32, table_dtype=None):
    """The tables' halves differ, as transformers allows."""
    q, k = (torch.randn(batch, tokens, heads, 12).to(dtype).transpose(1, 2) for heads in (3, 1))
    return q, k, *torch.randn(2, rows, tokens, 12).to(table_dtype or dtype)


@pytest.fixture
def model():
    enable(model := tiny())
    return model


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("dtypes", [[torch.float32], [torch.bfloat16], [torch.float16, torch.float32]], ids=str)
def test_a_step_has_stocks_bits_in_fewer_ops(model, rows, dtypes):
    assert ops_of(first_rope(model), *arguments_of(3, rows, 1, *dtypes)) == (9 if rows == 1 else 11)


def test_other_calls_go_the_long_way(model):
    rope, (q, k, cos, sin) = first_rope(model), arguments_of(rows=3)
    assert ops_of(rope, *arguments_of(tokens=2)) == 16
    assert ops_of(rope, q.transpose(1, 2), k.transpose(1, 2), cos, sin, unsqueeze_dim=2) == 16
    assert ops_of(rope, q[0], k[0], cos, sin) == 16
    with torch.enable_grad():
        assert ops_of(rope, q, k, cos, sin) == 16


def test_copies_keep_it_and_disabling_undoes_it(model):
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert ops_of(first_rope(twin), *arguments_of()) == 9
    disable(model)
    assert ops_of(first_rope(model), *arguments_of()) == 16


def test_another_formula_goes_the_long_way(model, monkeypatch):
    arguments = arguments_of(dtype=torch.bfloat16)
    assert all(map(torch.equal, rotate(type(in_float32)(), *arguments), in_float32(*arguments)))
    assert ops_of(first_rope(model), *arguments) == 9
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(3))
    assert ops_of(first_rope(model), *arguments) == 10


def declared(function):
    """As a model of one's own may declare its RoPE."""
    return type("Rope", (torch.nn.Module,), {"forward": lambda self, *args, **kwargs: function(*args, **kwargs)})()


def test_a_formula_that_differs_only_for_mixed_dtypes_goes_the_long_way():
    rope = declared(lambda q, *others: tuple(x.to(q.dtype) for x in apply_rotary_pos_emb(q, *others)))
    arguments = arguments_of(dtype=torch.bfloat16, table_dtype=torch.float32)
    torch.testing.assert_close(rotate(rope, *arguments), rope(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize("more", [(), (1,)])
def test_a_function_of_other_arguments_goes_the_long_way(more):
    rope, (q, _, cos, sin) = declared(lambda x, cos, sin, axis=1: x * cos.unsqueeze(axis)), arguments_of()
    assert torch.equal(rotate(rope, q, cos, sin, *more), q * cos)


@pytest.mark.parametrize("bind", [MethodType, partial])
def test_a_kernel_that_is_already_there_stays(bind):
    model = tiny()
    first_rope(model).forward = kernel = bind(lambda rope, q, k, cos, sin: (q, k), first_rope(model))
    for switch in enable, disable:
        switch(model)
        assert first_rope(model).forward is kernel


def test_a_mapped_call_goes_the_long_way(model):
    q, k, cos, sin = arguments_of(batch=5)
    mapped = torch.vmap(first_rope(model), (0, 0, None, None))(q[None], k[None], cos, sin)
    assert all(map(torch.equal, mapped, (x[None] for x in apply_rotary_pos_emb(q, k, cos, sin))))
