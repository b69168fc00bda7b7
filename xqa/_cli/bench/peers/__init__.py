"""Other libraries' attention, each in the layouts that suit it. Reports keep a library's fastest."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType

import torch

from xqa._cli.bench.contenders import Contender
from xqa._cli.bench.peers import flash, flashinfer, sdpa

ON_CPU = (".vllm", ".openvino", ".onnxruntime", ".ggml")  # modules here, each of which imports its library
# GPU libraries, for which xqa's drop-in calls can stand in, and what makes contenders of each.
ON_GPU: dict[str, Callable[[ModuleType, torch.dtype], Iterator[Contender]]] = {
    "flashinfer.decode": flashinfer.contenders,
    "flash_attn": partial(flash.attention, 2),
    "flash_attn_interface": partial(flash.attention, 3),
    "flash_mla": flash.mla,
}
# Without these vLLM and ONNX Runtime contact outside addresses.
OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "ORT_DISABLE_TELEMETRY": "1",
}


def optional_module(name: str) -> ModuleType | None:
    os.environ.update(OFFLINE)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]  # importing it sends telemetry
    try:
        return importlib.import_module(name, __name__)
    except Exception as error:  # a broken install raises whatever it likes
        print(f"Leaving out {name.lstrip('.')}: {error}")
        return None


def peers_on(device: torch.device, dtype: torch.dtype, optional: bool = True) -> Iterator[Contender]:
    yield from sdpa.contenders(device, dtype)
    for name in (ON_GPU if device.type == "cuda" else ON_CPU) if optional else ():
        if module := optional_module(name):
            yield from ON_GPU[name](module, dtype) if name in ON_GPU else module.contenders(dtype)
