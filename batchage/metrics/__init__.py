"""Statistics as pure functions: arrays in, numbers with 95% intervals out."""
