"""Compiles a traced graph of static shapes to C99."""
