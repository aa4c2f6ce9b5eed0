"""Model evaluation: cross-validation and holdout scores, HTML reports, and archive benchmarks."""
