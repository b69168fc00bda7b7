"""A call goes straight to the core when nothing could tell, and else through its torch op."""

from collections.abc import Callable

from torch.compiler import is_compiling, is_dynamo_compiling

from xqa._caches import require_array
from xqa._dispatch import dlpack
from xqa._dispatch.call import Call, require_known_impl
from xqa._dispatch.execute import executor, reader
from xqa._torch.private import is_default_device_the_only_mode, without_torch_function

Op = Callable[[Call, bool], Call]  # takes a call and `return_lse`, and gives the results by name


def route(call: Call, op: Op, return_lse: bool = False) -> Call:
    """Makes the call. What it returns has the results among its fields."""
    if not is_dynamo_compiling() and executor.run_if_unobserved(call, return_lse):
        return call
    if is_compiling():
        return op(call, return_lse)
    if is_default_device_the_only_mode():  # `torch.set_default_device` sends every tensor method through Python
        with without_torch_function():
            if executor.run_if_unobserved(call, return_lse):
                return call
    return _through_dispatcher(call, op, return_lse)


def _through_dispatcher(given: Call, op: Op, return_lse: bool) -> Call:
    """The dispatcher takes only tensors, and would answer a wrong type with a RuntimeError."""
    leader = given.get("q", given.get("k"))
    require_known_impl(given.get("impl", "auto"))
    if "q" in given:
        require_array("seq_lens", given["seq_lens"])
    with dlpack.on_stream_of(leader):
        call = dlpack.call_to_torch(given)
        reader.check_types(call)
        if call.get("out") is not None and return_lse and reader.is_plain(call, False):
            reader.read(call).check_arguments()  # this lse is allocated before the op runs
        results = op(call, return_lse)
        return {name: dlpack.like(leader, x) if given.get(name) is None else given[name] for name, x in results.items()}
