"""NumPy's arrays on the heap, without preloading."""

import contextlib
import importlib
import sys

from . import _native


def use_for_numpy() -> contextlib.AbstractContextManager[None]:
    """Makes NumPy take new arrays from the heap, from now on, or until the end of a `with` block.

    NumPy keeps this setting in a context variable, so it holds for the calling thread or asyncio task.
    Give a pool of threads `initializer=numaheap.use_for_numpy`. An array always goes back to the
    allocator that it came from.
    """
    importlib.import_module("numpy")
    core = sys.modules.get("numpy._core._multiarray_umath") or sys.modules["numpy.core._multiarray_umath"]
    # The setting is private, so its default stands in where it can't be read.
    advises = getattr(core, "_get_madvise_hugepage", lambda: True)()
    return _InForce(core._ARRAY_API, _native.numpy_handler(advises))


class _InForce:
    """A handler that is set at once, and stays unless a `with` block ends it."""

    def __init__(self, api: object, handler: object) -> None:
        self._api, self._handler = api, handler
        self._previous = [_native.set_numpy_handler(api, handler)]
        self._is_new = True

    def __enter__(self) -> None:
        # It may have been kept for a second block.
        previous = _native.set_numpy_handler(self._api, self._handler)
        if not self._is_new:
            self._previous.append(previous)
        self._is_new = False

    def __exit__(self, *_: object) -> None:
        _native.set_numpy_handler(self._api, self._previous.pop())
