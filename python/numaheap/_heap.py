"""The heap's statistics, control and placement."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, SupportsIndex

from . import _native
from ._arguments import byte_count, ordinal, seconds

if TYPE_CHECKING:
    from typing_extensions import Buffer

_INTERLEAVE = -2
"""NUMAHEAP_PLACE_INTERLEAVE."""


@dataclasses.dataclass(frozen=True)
class Stats:
    """The figures of the heap or of a node. They are read while other threads go on, and need not add up.

    A node has zero for `allocated`, `fresh`, and all from `metadata` on.
    """

    # In the order of numaheap_stats_t.
    live: int
    """Bytes of the blocks that the program holds, as rounded up."""
    resident: int
    """Bytes kept in RAM: an upper bound while blocks are unwritten."""
    peak: int
    """The most that has been resident since the start, or since `reset_peak`."""
    cached: int
    """Bytes of free blocks in threads' caches."""
    idle: int
    """Bytes of free pages that are resident."""
    stock: int
    """Those of them that are prefaulted and not yet used."""
    small_hits: int
    """Small blocks that came straight from a thread's cache."""
    small_misses: int
    """Small blocks for which a cache had to be refilled."""
    chunk_hits: int
    """Larger blocks, up to 32 MiB, that came from a thread's cache."""
    chunk_misses: int
    """Those that came from a node's arena."""
    prefaulted_by_workers: int
    """Bytes that the program's own threads have prefaulted."""
    prefaulted_by_helper: int
    """Bytes that the background thread has prefaulted."""
    purged: int
    """Bytes given back to the kernel."""
    purges: int
    """How many times memory was given back."""
    spills: int
    """Requests that went to another node because their own was full."""
    cross_node_frees: int
    """Blocks freed by a thread on another node than theirs."""
    prefaulted_unused: int
    """Bytes that were prefaulted, or part of a huge page, and went back unused."""
    allocated: int
    """Bytes of all the blocks handed out so far."""
    fresh: int
    """Bytes that came new from the kernel for them."""
    huge: int
    """Resident bytes that the heap has put in huge pages."""
    fragmented: int
    """Bytes of uncached free blocks that share pages with live ones."""
    metadata: int
    """Resident bytes of the heap's own records."""
    limit: int
    """The heap's limit in bytes, or zero if it has none."""
    refusals: int
    """Requests that were refused."""
    pinned: int
    """Bytes in pinned pools, which are no part of `resident`."""
    pinned_peak: int
    """The most that they have held."""


@dataclasses.dataclass(frozen=True)
class ThreadStats:
    """The bytes that a thread has allocated and freed since it began, as rounded up. Both only grow."""

    allocated: int
    freed: int


def stats(node: int | None = None) -> Stats:
    """Reads the figures of the whole heap, or of one node."""
    node = None if node is None else ordinal("node", node)
    return Stats(*_native.stats(node, len(dataclasses.fields(Stats))))


def thread_stats() -> ThreadStats:
    """Reads the calling thread's figures. The difference of two readings is what the work between them took."""
    return ThreadStats(*_native.thread_stats())


def reserve(size: SupportsIndex, node: int | None = None) -> None:
    """Prefaults now, so that this much free memory is resident on a node: by default, the caller's.

    Raises MemoryError if that would pass the heap's limit, or come close to that of RAM or a cgroup.
    """
    _native.reserve(byte_count("size", size), None if node is None else ordinal("node", node))


def trim() -> None:
    """Gives all free memory back to the kernel, with what any thread has cached or reserved."""
    _native.trim()


def node_of(memory: "Buffer | int") -> int | None:
    """The node on which the kernel says that an address lies, or the first item of an array or other buffer.

    None means that the page is not in RAM, as when it has never been written, or that the kernel will not tell.
    """
    return _native.node_of(memory)


@contextlib.contextmanager
def placement(where: int | Literal["interleave"]) -> Iterator[None]:
    """Within a `with` block, puts what this thread takes from the heap on one node, or spreads it over all.

    Blocks nest. The setting is the thread's, so do not `await` or `yield` inside one.
    """
    if isinstance(where, str) and where.strip().lower() != "interleave":
        raise ValueError(f"the placement must be a node's number, as an int, or 'interleave', not {where!r}")
    previous = _native.set_placement(_INTERLEAVE if isinstance(where, str) else ordinal("node", where))
    try:
        yield
    finally:
        _native.set_placement(previous)


def set_limit(size: SupportsIndex | None) -> None:
    """Changes the heap's limit, or with None lifts it. A request that would pass it raises MemoryError."""
    _native.set_limit(0 if size is None else byte_count("the limit", size, least=1))


def set_decay(time: float | None) -> None:
    """Changes how many seconds free memory is kept before it goes back to the kernel. None is for ever."""
    milliseconds = 1000 * seconds("the decay", time)
    _native.set_decay(math.ceil(milliseconds) if milliseconds < 2**63 else -1)


def reset_peak() -> int:
    """Returns the peak so far, and starts a new one from what is resident now."""
    return _native.reset_peak()


def write_profile(path: str | os.PathLike[str]) -> None:
    """Writes a profile of the live blocks, for `go tool pprof`.

    Raises OSError unless the process was started with profiling on, as by `numaheap run --profile`.
    """
    _native.write_profile(path)
