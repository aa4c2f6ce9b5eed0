"""The training loop, losses and optimizers. All modules require the `torch` extra."""
