"""Skeletal maturity for whole radiograph archives."""

__version__ = "0.1.0"
