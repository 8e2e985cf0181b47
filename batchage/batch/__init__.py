"""A run over an archive. The only package that knows Ray."""
