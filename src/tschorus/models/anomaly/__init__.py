"""`AnomalyDetector`, and the scoring, events and sensor failure detection that all detectors share."""
