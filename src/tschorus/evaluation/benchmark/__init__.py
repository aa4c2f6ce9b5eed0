"""Benchmarks on dataset archives with official splits, and comparison with published results."""
