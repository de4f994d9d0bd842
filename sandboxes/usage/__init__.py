"""Usage and cost: samples come in through `intake`, `rollup` sums them, and `reports` and `density` read the sums."""
