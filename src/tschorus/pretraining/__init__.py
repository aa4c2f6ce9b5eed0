"""Synthetic data generators, and the pretraining recipes of the shipped weights."""
