"""From files to data, and safe writing."""
