"""Reading NVIDIA GPUs, and suspending the processes on them."""
