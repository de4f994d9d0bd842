"""Saves a set-up in the way that makes its forks cheapest."""
