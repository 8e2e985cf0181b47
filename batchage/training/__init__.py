"""Networks, losses and data for training a model bundle. Needs the `train` extra."""
