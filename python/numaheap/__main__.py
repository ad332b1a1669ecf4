"""Becomes the `numaheap` program, which lies in this package beside the library that it preloads."""

import os
import signal
import sys


def main() -> None:
    # `numaheap run` must pass on what it was given, so undo what Python did as it started: it ignores
    # these signals, and in the C locale it sets LC_CTYPE.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    try:
        with open("/proc/self/environ", "rb") as original:
            entries = original.read().split(b"\0")
    except OSError:
        pass
    else:
        os.environb.pop(b"LC_CTYPE", None)
        os.environb.update({b"LC_CTYPE": it[9:] for it in entries if it.startswith(b"LC_CTYPE=")})
    os.execv(os.path.join(os.path.dirname(__file__), "numaheap"), ["numaheap", *sys.argv[1:]])


if __name__ == "__main__":
    main()
