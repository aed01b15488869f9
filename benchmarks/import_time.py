"""`import jaxlik` beside `import jax`: the median of ten new processes each, taken in turn."""

import statistics
import subprocess
import sys

PROGRAM = "import time; began = time.perf_counter(); import {}; print(time.perf_counter() - began)"


def seconds(package):
    return float(subprocess.check_output([sys.executable, "-c", PROGRAM.format(package)]))


if __name__ == "__main__":
    pairs = [(seconds("jaxlik"), seconds("jax")) for _ in range(10)]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    print(f"jaxlik {ours:.3f} s, jax {theirs:.3f} s, ratio {ours / theirs:.2f}")
