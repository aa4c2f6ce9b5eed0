"""Parses time columns, orders rows by time, and measures sampling rates and pauses."""
