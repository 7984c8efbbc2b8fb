"""Environment variables that other libraries read. One that the user has set stays as it is."""

import os
import tempfile
from pathlib import Path

from arl_trainer.config.sections import LearnerConfig
from arl_trainer.core.errors import UsageError

# By default these are in the home folder, where nodes that share it overwrite each other's half-written kernels.
COMPILE_CACHES = {
    "TRITON_CACHE_DIR": "triton",
    "VLLM_CACHE_ROOT": "vllm",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "CUDA_CACHE_PATH": "cuda",
}


def set_defaults(learner: LearnerConfig) -> None:
    """Set the variables that are unset. Call it before CUDA starts, which reads its own only once."""
    if learner.tp > 1:  # Megatron's overlap of communication relies on it
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    if learner.liger and "LIGER_KERNEL_IMPL" not in os.environ:
        # Otherwise whatever else is installed decides which kernel runs.
        os.environ.setdefault("LIGER_KERNEL_IMPL_ROPE", "nvidia-triton")
    for name, folder in COMPILE_CACHES.items():
        if name not in os.environ:
            os.environ[name] = str(_local_cache() / folder)


def _local_cache() -> Path:
    folder = Path(tempfile.gettempdir()) / f"arl-kernels-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():  # its files are code that we would run
        raise UsageError(f"{folder} belongs to another user. Set TMPDIR to a folder of your own on a local disk.")
    return folder
