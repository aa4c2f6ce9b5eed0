"""Models that fit a flash budget, for microcontrollers."""
