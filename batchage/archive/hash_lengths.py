"""The digits of a `pixel_hash` tell its kind. Stored rows need them, but not the image codecs."""

DIGITS = 20
EARLIER_DIGITS = 16  # in rows written before images were decoded at reduced size
