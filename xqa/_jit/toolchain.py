"""Tells the C++ core where this package keeps its kernels."""

import logging
from pathlib import Path

import torch

from xqa import _C
from xqa._jit import nvrtc

_PACKAGE = Path(__file__).resolve().parents[1]
CUBIN_DIR = _PACKAGE / "_cubins"
# A build in place compiles straight from the checkout, so that an edit to a kernel needs no rebuild.
SOURCE_DIR = _PACKAGE / "_kernels" if (_PACKAGE / "_kernels").is_dir() else _PACKAGE.parent / "csrc"

logger = logging.getLogger("xqa")


def _log(is_warning: bool, message: bytes) -> None:
    logger.log(logging.WARNING if is_warning else logging.INFO, "%s", message.decode(errors="replace"))


def nvrtc_candidates() -> list[str]:
    return nvrtc.candidates(torch.version.cuda)


def configure() -> None:
    """Opens no library and makes no CUDA call."""
    _C.set_toolchain(CUBIN_DIR, SOURCE_DIR, nvrtc_candidates(), _log)
