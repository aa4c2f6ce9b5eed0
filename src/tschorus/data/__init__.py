"""In-memory data structures: cases, recordings, windows, labels and `Dataset`. File formats belong to `io`."""
