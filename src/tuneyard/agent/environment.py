"""The environment variables that keep a trial inside its share."""

from collections.abc import Mapping

from tuneyard.core.resources import CPU, WHOLE, Share

_THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "RAYON_NUM_THREADS",
)


def thread_counts(share: Share, inherited: Mapping[str, str]) -> dict[str, str]:
    """One thread for each whole CPU, and at least one, unless the user has set a count."""
    default = inherited.get("OMP_NUM_THREADS") or str(max(1, share.amounts.get(CPU, 0) // WHOLE))
    return {name: inherited.get(name) or default for name in _THREAD_COUNTS}


def for_share(share: Share, inherited: Mapping[str, str]) -> dict[str, str]:
    """The variables for an attempt with this share. The user's own values take precedence.

    Libraries read them on import, so attempts can use one template only if their values agree.
    """
    defaults = {}
    if share.gpus:
        # By default torch.cuda.is_available() initialises CUDA, which makes forking unsafe.
        defaults["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        # Stop TensorFlow and JAX from taking the whole card. Even a share of 1 may shrink later.
        defaults |= {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    chosen = {name: inherited.get(name) or value for name, value in defaults.items()}
    return thread_counts(share, inherited) | chosen | {"CUDA_VISIBLE_DEVICES": ",".join(share.gpus)}
