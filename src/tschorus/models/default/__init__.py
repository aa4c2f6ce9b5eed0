"""The default classifier and regressor: pooled encoder features and descriptor kernels under a ridge head."""
