"""Which of the installed flash-attn packages runs on a GPU."""

from importlib import metadata

HOPPER_AND_BLACKWELL = (9, 10)
# From the newest down: each flash-attn's package, and the major compute capabilities that it runs on.
FLASH = {4: ("flash-attn-4", HOPPER_AND_BLACKWELL), 3: ("flash-attn-3", (9,)), 2: ("flash-attn", (8, 9, 10, 12))}


def flash_version(major: int) -> int | None:
    """The newest installed flash-attn that runs on this major compute capability."""
    for version, (package, capabilities) in FLASH.items():
        if major in capabilities and _is_installed(package):
            return version
    return None


def _is_installed(package: str) -> bool:
    return any(metadata.distributions(name=package))
