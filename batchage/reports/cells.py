"""Numbers as the cells of a table. What is undefined gives an empty cell."""

from batchage.metrics.estimate import Estimate


def number(value: float | None, digits: int = 2) -> str:
    return "" if value is None else f"{value:z,.{digits}f}"


def with_interval(estimate: Estimate, digits: int = 2, scale: float = 1) -> str:
    value, low, high = (number(None if x is None else x * scale, digits) for x in estimate[:3])
    return f"{value} ({low}, {high})" if low else value


def percent(estimate: Estimate, digits: int = 1) -> str:
    """Without the sign, which belongs in the heading."""
    return with_interval(estimate, digits, 100)


def p_value(value: float | None) -> str:
    return "<0.001" if value is not None and value < 0.001 else number(value, 3)
