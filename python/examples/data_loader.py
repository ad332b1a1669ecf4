"""Pins a PyTorch DataLoader's batches in a numaheap pool, in place of `pin_memory=True`.

    python python/examples/data_loader.py [GPU]

Given the number of a GPU, the pool registers its memory with CUDA, and the batches are copied there.
Otherwise it locks its memory with mlock.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.data import DataLoader, TensorDataset

import numaheap


def pin(tensor: torch.Tensor, pool: numaheap.PinnedPool) -> torch.Tensor:
    """A copy in pinned memory, which returns to the pool with the last view of it."""
    # A full pool holds the loader back until a batch is done with. PyTorch refuses an empty buffer.
    buffer = pool.alloc(max(tensor.nbytes, tensor.itemsize), timeout=60)
    return torch.frombuffer(buffer, dtype=tensor.dtype)[: tensor.numel()].view(tensor.shape).copy_(tensor)


def pinned(loader: Iterable[Sequence[torch.Tensor]], pool: numaheap.PinnedPool) -> Iterator[list[torch.Tensor]]:
    """The loader's batches, each pinned by another thread while the one before it is in use."""
    # The workers start here, and never touch the pool.
    batches = iter(loader)
    copies = ([pin(tensor, pool) for tensor in batch] for batch in batches)
    with ThreadPoolExecutor(1) as thread:
        ahead = thread.submit(next, copies, None)
        while (batch := ahead.result()) is not None:
            ahead = thread.submit(next, copies, None)
            yield batch


def main(gpu: int | None) -> None:
    images, labels = torch.ones(1000, 3, 32, 32), torch.arange(1000)
    loader = DataLoader(TensorDataset(images, labels), batch_size=64, shuffle=True, num_workers=2)
    pool = numaheap.PinnedPool(64 << 20, gpu=gpu)
    device = "cpu" if gpu is None else f"cuda:{gpu}"
    for epoch in range(2):
        sums = torch.zeros(2, dtype=torch.int64, device=device)
        for batch in pinned(loader, pool):
            # The batch may be dropped while this copy runs: the pool waits for the GPU before it reuses it.
            sums += torch.stack([tensor.to(device, non_blocking=True).sum().long() for tensor in batch])
        print(f"epoch {epoch}: sums {sums.tolist()}")
    print(pool.stats())


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else None)
