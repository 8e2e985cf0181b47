"""The hand method in NumPy: landmarks, regions, stages and TW3 ages."""
