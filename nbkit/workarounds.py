"""Finding, loading and adapting models. Importing this works around libraries that would otherwise get in the way."""

import logging
import sys
from contextlib import suppress
from importlib import import_module

from diffusers.utils import import_utils


def quiet_optional_kernels() -> None:
    """These warn on import of kernels that nbkit does without. One advises trusting remote code."""
    for name in ("xformers", "bitsandbytes.backends.cpu.ops"):
        logging.getLogger(name).setLevel(logging.ERROR)


def import_bitsandbytes_without_hub_kernels() -> None:
    """On a CPU with AVX-512 bf16, its import fetches code from the Hub if it can import `kernels`."""
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        with suppress(ImportError):
            import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


def ignore_broken_xformers() -> None:
    """diffusers' models import any xformers that is installed, even one built for another torch."""
    if import_utils.is_xformers_available():
        try:
            import_module("xformers.ops")
        except Exception:
            import_utils._xformers_available = False


def hide_outdated_torchao_from_diffusers() -> None:
    """diffusers quantizes only with torchao 0.15 or later. Beside Colab's 0.10, its 0.41.0 can import no model."""
    if import_utils.is_torchao_version("<", "0.15"):
        import_utils._torchao_available = False


def ignore_outdated_torchao() -> None:
    """peft 0.20 refuses to add any adapter beside Colab's torchao 0.10."""
    check = import_module("peft.import_utils").is_torchao_available
    try:
        check()
    except ImportError:
        for name, module in list(sys.modules.items()):
            if name.startswith("peft.") and vars(module).get("is_torchao_available") is check:
                vars(module)["is_torchao_available"] = lambda: False


quiet_optional_kernels()
import_bitsandbytes_without_hub_kernels()
ignore_broken_xformers()
hide_outdated_torchao_from_diffusers()
