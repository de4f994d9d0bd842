"""Questions about prime numbers, answered from a table that `make_table.py` writes. It has three bugs."""

import mmap
from pathlib import Path

with Path(__file__).with_name("table.bin").open("rb") as file:
    TABLE = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)


def is_prime(number):
    return TABLE[number] == 1


def next_prime(number):
    """The smallest prime above `number`."""
    return TABLE.find(b"\1", number)


def count_up_to(limit):
    """How many primes are at most `limit`."""
    return TABLE[:limit].count(1)


def factors(number):
    """Its prime factors, with repeats."""
    found = []
    for prime in filter(is_prime, range(number + 1)):
        if number % prime == 0:
            found.append(prime)
            number //= prime
    return found
