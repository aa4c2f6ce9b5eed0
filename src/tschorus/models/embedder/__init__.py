"""`Embedder`: the features of the default model, reduced to one short vector per case."""
