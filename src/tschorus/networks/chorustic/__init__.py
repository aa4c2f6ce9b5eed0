"""The ChorusTIC network: a signal encoder followed by an in-context task model."""
