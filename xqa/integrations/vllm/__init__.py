"""The two entry points that vLLM calls. They run for every vLLM user, so they do nothing until asked."""

import os

_PLUGIN = "xqa"
_BACKEND = "xqa.integrations.vllm._choice.backend_of_next_layer"
_CPU_PLATFORM = "xqa.integrations.vllm._platform.XQACpuPlatform"

__all__ = ["cpu_platform", "register_backend"]


def register_backend() -> None:
    """Offers xqa as `--attention-backend CUSTOM`, unless another plugin has that name and xqa was not asked for."""
    from vllm.v1.attention.backends import registry

    custom = registry.AttentionBackendEnum.CUSTOM
    if _asked_for():
        _require_our_platform_on_a_cpu()
    elif custom.is_overridden():
        return
    registry.register_backend(custom, _BACKEND)


def cpu_platform() -> str | None:
    """vLLM's CPU platform ignores the choice of backend, so `VLLM_PLUGINS=xqa` replaces the platform."""
    if not _asked_for():
        return None
    from vllm.platforms import cpu_platform_plugin

    return _CPU_PLATFORM if cpu_platform_plugin() else None


def _asked_for() -> bool:
    return _PLUGIN in os.environ.get("VLLM_PLUGINS", "").split(",")


def _require_our_platform_on_a_cpu() -> None:
    from vllm.platforms import current_platform

    if current_platform.is_cpu() and not type(current_platform).__module__.startswith(__name__):
        raise RuntimeError(
            "VLLM_PLUGINS names xqa, but vLLM did not load its platform. "
            "Unset VLLM_TARGET_DEVICE, and set VLLM_PLUGINS before importing vllm."
        )
