"""Generators of synthetic series, the only data used in pretraining."""
