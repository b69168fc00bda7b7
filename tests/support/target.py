import re
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

import xqa
from xqa import _C
from xqa._dispatch.execute import fall_back, inspect_tensor
from xqa._torch import private


def executor_that_sees_device(key):
    """It reads tensors as in a torch without DLPack's exchange, and takes host memory to be that device's."""
    reader = _C.CallReader((torch.Tensor,), None, lambda tensor: (*inspect_tensor(tensor)[:-1], key))
    return _C.Executor(reader, SimpleNamespace(**vars(private) | {"current_raw_stream": lambda index: 0}), fall_back)


def is_left_to_the_jit(refusal):
    """The one refusal that a test expects: of a kernel that is not meant to ship. A lost one is a failure."""
    match = re.search(r"(\w+) is not among the precompiled kernels for sm_(\d+)", str(refusal))
    return match and match[1] not in {spec.name for spec in _C.precompiled_specs(int(match[2]))}


@dataclass(frozen=True)
class Target:
    """An implementation and a device. Its calls take lists for index tensors, and move tensors to the device."""

    impl: str
    device: str = "cpu"

    @property
    def is_cuda_kernel(self):
        return self.impl in ("precompiled", "jit") or (self.impl == "auto" and self.device != "cpu")

    @property
    def gives_nan(self):
        """Whether an out-of-range index gives its request NaN in place of raising."""
        return self.is_cuda_kernel or self.device != "cpu"

    def put(self, value):
        if isinstance(value, list):
            return torch.tensor(value, dtype=torch.int32, device=self.device)
        return value.to(self.device) if isinstance(value, torch.Tensor) else value

    def decode(self, q, kv, seq_lens, **options):
        return self.call(xqa.decode_attention, q, kv, seq_lens, **options)

    def call(self, function, *arguments, **options):
        try:
            return function(*map(self.put, arguments), impl=self.impl, **self._put_all(options))
        except xqa.UnsupportedError as refusal:
            if self.impl == "precompiled" and is_left_to_the_jit(refusal):
                pytest.skip(str(refusal))
            raise

    def append(self, kv, k, v, seq_lens, **options):
        xqa.append_kv(kv, self.put(k), self.put(v), self.put(seq_lens), impl=self.impl, **self._put_all(options))

    def _put_all(self, options):
        return {name: self.put(value) for name, value in options.items()}
