"""Parse a DICOM file, with or without its preamble and file meta."""

import zlib
from typing import IO

import pydicom
from pydicom import Dataset, uid
from pydicom.filereader import read_dataset

from batchage.archive.limits import MAX_FILE_BYTES
from batchage.reasons import NotScored

_PREAMBLE = 132
_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")
_SYNTAX_OF_ENCODING = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}


def looks_like_dicom(start: bytes) -> bool:
    return start[128:_PREAMBLE] == b"DICM" or start[:2] in _FIRST_GROUPS


def parse(file: IO[bytes], *, pixels: bool) -> Dataset:
    if not pixels:
        _require_bounded_inflation(file)
    file.seek(0)
    dataset = pydicom.dcmread(file, force=True, stop_before_pixels=not pixels)  # type: ignore[arg-type]
    if pixels and not dataset.file_meta.get("TransferSyntaxUID"):
        implicit, little = dataset.original_encoding
        dataset.file_meta.TransferSyntaxUID = _SYNTAX_OF_ENCODING[bool(implicit), bool(little)]
    return dataset


def _require_bounded_inflation(file: IO[bytes]) -> None:
    """pydicom inflates a deflated file whole, even to read its header."""
    file.seek(0)
    start = file.read(4096)
    if uid.DeflatedExplicitVRLittleEndian.encode() not in start:
        return
    file.seek(_PREAMBLE if start[128:_PREAMBLE] == b"DICM" else 0)
    meta = read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2)  # type: ignore[arg-type]
    if meta.get("TransferSyntaxUID") != uid.DeflatedExplicitVRLittleEndian:
        return
    inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
    while not inflater.eof and (block := file.read(2**16)):
        size += len(inflater.decompress(block))
        if size > MAX_FILE_BYTES:
            raise NotScored("too_large", "The file inflates to more than 512 MiB.")
    if not inflater.eof:
        raise NotScored("truncated", "The deflated data is incomplete.")
