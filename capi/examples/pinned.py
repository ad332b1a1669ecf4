"""A pinned buffer as a NumPy array and a PyTorch tensor, with no copy.

    python3 capi/examples/pinned.py target/release/libnumaheap_pool.so [GPU]

Given the number of a GPU, the memory is registered with CUDA. Otherwise it is pinned with mlock.
libnumaheap.so has the same functions, and need not be preloaded.
"""

import ctypes
import importlib.util
import math
import sys
import weakref
from ctypes import c_char_p, c_int, c_size_t, c_void_p

import numpy
from numpy.typing import DTypeLike

ANY_NODE = NO_GPU = -1

SIGNATURES = {
    "numaheap_last_error": (c_char_p, []),
    "numaheap_pool_create": (c_void_p, [c_size_t, c_int, c_int]),
    "numaheap_pool_destroy": (None, [c_void_p]),
    "numaheap_pool_alloc": (c_void_p, [c_void_p, c_size_t]),
    "numaheap_buffer_data": (c_void_p, [c_void_p]),
    "numaheap_buffer_free": (None, [c_void_p]),
}


class Pool:
    def __init__(self, library: str, max_size: int = 0, gpu: int = NO_GPU) -> None:
        self.library = ctypes.CDLL(library, use_errno=True)
        for name, (result, parameters) in SIGNATURES.items():
            function = getattr(self.library, name)
            function.restype, function.argtypes = result, parameters
        self.handle = self.checked(self.library.numaheap_pool_create(max_size, ANY_NODE, gpu))
        weakref.finalize(self, self.library.numaheap_pool_destroy, self.handle)

    def checked(self, handle: int | None) -> int:
        if handle is None:
            raise OSError(ctypes.get_errno(), self.library.numaheap_last_error().decode())
        return handle

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> numpy.ndarray:
        """An array whose buffer returns to the pool when its last view or tensor is gone."""
        size = math.prod(shape) * numpy.dtype(dtype).itemsize
        bytes_type = ctypes.c_byte * size
        buffer = self.checked(self.library.numaheap_pool_alloc(self.handle, size))
        owner = bytes_type.from_address(self.library.numaheap_buffer_data(buffer))
        # At exit an array may still be in use, so the memory is left to the kernel.
        weakref.finalize(owner, self.library.numaheap_buffer_free, buffer).atexit = False
        return numpy.frombuffer(owner, dtype).reshape(shape)


def main(library: str = "libnumaheap.so", gpu: str = str(NO_GPU)) -> None:
    array = Pool(library, gpu=int(gpu)).empty((512, 512), numpy.float32)
    array[:] = 1
    print("NumPy sum:", array.sum())

    if importlib.util.find_spec("torch") is None:
        print("PyTorch: skipped, since it is not installed")
        return
    import torch

    tensor = torch.from_numpy(array)
    tensor *= 2
    print("NumPy sum after PyTorch doubled it:", array.sum())
    if int(gpu) != NO_GPU:
        on_gpu = tensor.to(f"cuda:{gpu}", non_blocking=True)
        # The sum waits for the copy, which must end before the array is written again.
        print("pinned:", tensor.is_pinned(), "GPU sum:", on_gpu.sum().item())


if __name__ == "__main__":
    main(*sys.argv[1:])
