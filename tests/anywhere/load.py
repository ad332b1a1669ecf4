"""Loads two copies of the library as Python loads extension modules, and uses them from threads."""

import ctypes
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

MIB = 1 << 20


def load(path):
    library = ctypes.CDLL(path)
    library.work.argtypes = [ctypes.c_size_t]
    library.resident.restype = ctypes.c_size_t
    return library


def anonymous():
    with open("/proc/self/smaps_rollup") as lines:
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith("Anonymous:"))


os.environ["NUMAHEAP_DECAY"] = "200ms"
with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(4) as pool:
    # These threads are older than the libraries, and so than their thread-local data.
    list(pool.map(time.sleep, [0.05] * 4))
    before = anonymous()
    libraries = [load(shutil.copy(sys.argv[1], f"{folder}/{name}.so")) for name in "ab"]
    list(pool.map(lambda library: library.work(48), libraries * 6))

    child = os.fork()
    if child == 0:
        for library in libraries:
            library.work(48)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, "the fork failed"

    deadline = time.monotonic() + 30
    while anonymous() > before + 16 * MIB:
        assert time.monotonic() < deadline, f"{anonymous() - before} bytes did not go back"
        time.sleep(0.05)
    assert all(0 < library.resident() < 16 * MIB for library in libraries)
