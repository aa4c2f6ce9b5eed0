"""Prediction heads: estimators, calibration and thresholds that work on feature arrays, not on series."""
