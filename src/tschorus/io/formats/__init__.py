"""File readers: a module per format, registered by suffix in `registry`, and the types that they share."""
