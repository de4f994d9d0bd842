"""The project's build step: a byte for each number below the limit, which is 1 for a prime."""

import math
from pathlib import Path

LIMIT = 400_000

table = bytes(n > 1 and all(n % d for d in range(2, math.isqrt(n) + 1)) for n in range(LIMIT))
Path(__file__).with_name("table.bin").write_bytes(table)
