"""The project's tests. The search never has them: they exist only in the forks that grade it."""

import unittest

import primes


class Primes(unittest.TestCase):
    def test_is_prime(self):
        self.assertEqual([n for n in range(12) if primes.is_prime(n)], [2, 3, 5, 7, 11])

    def test_next_prime_after_a_prime(self):
        self.assertEqual(primes.next_prime(13), 17)

    def test_next_prime_after_a_composite(self):
        self.assertEqual(primes.next_prime(100), 101)

    def test_count_includes_the_limit(self):
        self.assertEqual(primes.count_up_to(97), 25)

    def test_count_stops_at_the_limit(self):
        self.assertEqual(primes.count_up_to(100), 25)

    def test_factors_repeat(self):
        self.assertEqual(primes.factors(360), [2, 2, 2, 3, 3, 5])
