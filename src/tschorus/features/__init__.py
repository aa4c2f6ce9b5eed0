"""Feature extraction: descriptors, pooled network activations and their scaling."""
