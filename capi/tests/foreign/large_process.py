"""A process with a large, busy heap and no thread of its own, which forks or enters namespaces."""

import ctypes
import multiprocessing
import os
import subprocess
import sys

CLONE_NEWUSER = 0x10000000

buffers: list[bytes] = []


def work() -> None:
    """Grows by 32 MiB, and frees as much."""
    buffers.extend(os.urandom(64) * (1 << 14) for _ in range(64))
    del buffers[-32:]


def fork() -> None:
    assert sys.version_info >= (3, 12), "older versions do not warn"
    for _ in range(8):
        work()
        child = os.fork()
        if child == 0:
            work()
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    work()
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join()
    print(process.exitcode)


def enter_user_namespace() -> None:
    work()
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWUSER) != 0:
        raise OSError(ctypes.get_errno(), "unshare")


def namespaces() -> None:
    for command in ("unshare --map-root-user --net id -u", "bwrap --unshare-all --ro-bind / / --uid 7 id -u"):
        work()
        subprocess.run(command.split(), check=True)
    subprocess.run(["id", "-u"], check=True, preexec_fn=enter_user_namespace)
    subprocess.run(["id", "-u"], check=True, user=65534, group=65534, extra_groups=[])
    enter_user_namespace()
    work()
    print(os.getuid())


{"fork": fork, "namespaces": namespaces}[sys.argv[1]]()
