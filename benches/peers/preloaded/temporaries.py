"""NumPy expressions on arrays of 8 to 64 MiB. Each operator's result is a new array."""

import numpy

ROUNDS = 3
MEBIBYTES = (8, 48, 16, 64, 24, 40, 12, 32, 56)


def step(mebibytes: int) -> float:
    x = numpy.arange(mebibytes << 17, dtype=numpy.float64)
    y = x * 0.5 + 1.0
    return float(((x + y) * (x - y)).sum())


print(sum(step(size) for _ in range(ROUNDS) for size in MEBIBYTES))
