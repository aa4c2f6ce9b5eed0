"""Descriptor kernels and the familiarity monitor, which all classifiers and the regressor share."""
