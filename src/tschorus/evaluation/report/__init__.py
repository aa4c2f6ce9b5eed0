"""Text summaries and self-contained HTML reports of evaluations and anomaly detections."""
