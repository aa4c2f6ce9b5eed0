"""Builds a dataset from per-sensor recordings: alignment, label tables, groups, channels and windows."""
