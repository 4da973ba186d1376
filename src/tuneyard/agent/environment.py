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


def for_share(share: Share, inherited: Mapping[str, str]) -> dict[str, str]:
    """Libraries read these on import, so a template serves only the shares that agree on them."""
    cpus = max(1, share.amounts.get(CPU, 0) // WHOLE)
    defaults = dict.fromkeys(_THREAD_COUNTS, inherited.get("OMP_NUM_THREADS") or str(cpus))
    if share.gpus:
        # The usual check initialises CUDA, after which a process cannot be forked.
        defaults["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        # Even on a whole card, since the share may shrink.
        defaults |= {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    chosen = {name: inherited.get(name) or value for name, value in defaults.items()}
    return chosen | {"CUDA_VISIBLE_DEVICES": ",".join(share.gpus)}
