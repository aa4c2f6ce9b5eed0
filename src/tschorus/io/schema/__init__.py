"""Decides what the columns of a table mean, loads them, and splits the table into per-sensor recordings."""
