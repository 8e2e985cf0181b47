"""Text from files stays text on a terminal."""


def printable(text: str) -> str:
    """Escape control characters, which a terminal would obey. Line breaks stay."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
