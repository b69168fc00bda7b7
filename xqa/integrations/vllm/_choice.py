"""Which backend serves a layer. A model's layers may differ, as those of a latent target and its draft do."""

from typing import Any

from ._backend import BackendBase, XQABackend
from ._latent import XQALatentBackend, XQASparseBackend


def backend_for(*, use_mla: bool, use_sparse: bool, **others: Any) -> type[BackendBase]:
    return (XQASparseBackend if use_sparse else XQALatentBackend) if use_mla else XQABackend


def __getattr__(name: str) -> type[BackendBase]:
    """vLLM looks a plugin's one name up for each kind of layer, shows the class its needs, and asks it for a path."""
    if name != "backend_of_next_layer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    class Undecided(XQABackend):
        chosen: type[BackendBase] = XQABackend

        @classmethod
        def validate_configuration(cls, **needs: Any) -> list[str]:
            cls.chosen = backend_for(**needs)
            return cls.chosen.validate_configuration(**needs)

        @classmethod
        def full_cls_name(cls) -> tuple[str, str]:
            return cls.chosen.full_cls_name()

    return Undecided
