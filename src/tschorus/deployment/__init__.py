"""Inference on new recordings: result tables, batch jobs, streams and model export."""
