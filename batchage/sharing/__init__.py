"""Results on their way out: flat sheets, pseudonyms and erasure."""
