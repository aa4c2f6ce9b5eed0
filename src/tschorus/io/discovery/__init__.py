"""The first stage of reading: lists the source files, skips sidecar files, and groups the rest by recording."""
