"""Settings of PyTorch and transformers that hold for the length of a job."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers.utils.logging import set_tqdm_hook

from floatx._interop.runtime import thread_count


@contextmanager
def running(threads: int | None, advice: str) -> Iterator[None]:
    """In float32 and without gradients, whatever the caller has set. `advice` is for when memory
    runs out."""
    before, dtype = torch.get_num_threads(), torch.get_default_dtype()
    torch.set_num_threads(
        thread_count(threads) if threads is not None else min(before, thread_count(None))
    )
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    except torch.OutOfMemoryError:
        raise MemoryError(
            f"the GPU has too little memory; {advice}, or hide it with CUDA_VISIBLE_DEVICES="
        ) from None
    except RuntimeError as error:
        if "DefaultCPUAllocator" not in str(error):
            raise
        raise MemoryError(f"there is too little memory; {advice}") from None
    finally:
        torch.set_num_threads(before)
        torch.set_default_dtype(dtype)


@contextmanager
def no_progress_bars() -> Iterator[None]:
    previous = set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(previous)
