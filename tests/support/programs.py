import gc

import jax


def unload_programs():
    """JAX keeps every program loaded. A step takes about 1,000 memory mappings, and Linux allows a process 65,530."""
    jax.clear_caches()
    gc.collect()
