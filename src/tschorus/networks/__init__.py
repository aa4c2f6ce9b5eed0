"""Network architectures, the engine that runs them, and the bundled weights."""
