"""Leak-free cross-validation folds, and the detection of duplicates and serial dependence that they rely on."""
