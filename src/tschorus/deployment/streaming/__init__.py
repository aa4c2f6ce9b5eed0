"""Incremental inference on a live signal, with bounded memory."""
