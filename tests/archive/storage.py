"""One hand in each way that a PACS may store it."""

import io

import imagecodecs
import numpy as np
import pydicom
from PIL import Image
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate

from batchage.demo.export import to_bytes
from tests.support import GIRL, hand

GREY = GIRL.film()
DEEP = GREY.astype(np.uint16) * 16
NO_WINDOW = {"WindowCenter": None, "WindowWidth": None}
EIGHT_BITS = {"BitsAllocated": 8, "BitsStored": 8, "HighBit": 7, **NO_WINDOW}


def stored(pixels, syntax=uid.ExplicitVRLittleEndian, **tags):
    dataset = hand(PixelData=pixels.tobytes(), Rows=len(pixels), Columns=pixels.shape[1], **tags)
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def compressed(syntax, frame, fragments=1, **tags):
    dataset = hand(PixelData=encapsulate([bytes(frame)], fragments), **tags)
    dataset["PixelData"].VR = "OB"
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def table(values, first=0):
    item = Dataset()
    item.add_new("LUTDescriptor", "US", [len(values), first, 16])
    item.add_new("LUTData", "OW", np.asarray(values, "<u2").tobytes())
    return [item]


def rle():
    dataset = hand()
    dataset.compress(uid.RLELossless, encoding_plugin="pydicom")
    return dataset


def bare():
    dataset, buffer = hand(), io.BytesIO()
    del dataset.file_meta
    pydicom.dcmwrite(buffer, dataset, implicit_vr=True, little_endian=True)
    return buffer.getvalue()


def padded():
    pixels = np.pad(DEEP, 30, constant_values=65535)
    dataset = stored(pixels, BitsStored=16, HighBit=15, **NO_WINDOW)
    dataset.add_new("PixelPaddingValue", "US", 65535)
    return dataset


def palette():
    dataset = stored(255 - GREY, PhotometricInterpretation="PALETTE COLOR", **EIGHT_BITS)
    for colour in ("Red", "Green", "Blue"):
        dataset.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        levels = (np.arange(255, -1, -1) * 257).astype("<u2")
        dataset.add_new(f"{colour}PaletteColorLookupTableData", "OW", levels.tobytes())
    return dataset


def picture(pixels, kind, **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, kind, **options)
    return buffer.getvalue()


SIGNED = DEEP.astype(np.int16) - 2048
SIGNED_TAGS = {"PixelRepresentation": 1, "WindowCenter": 0}
RGB = np.dstack([GREY] * 3)
RGB_TAGS = {"SamplesPerPixel": 3, "PlanarConfiguration": 0, **EIGHT_BITS}
CURVED = np.rint(4095 * np.sqrt(DEEP / 4095)).astype(np.uint16)
STRAIGHTEN = np.rint(4095 * (np.arange(4096) / 4095) ** 2)
LOGIT = np.rint(2048 + 250 * np.log((GREY + 4.0) / (259.0 - GREY))).astype(np.uint16)
JUNK = np.random.default_rng(0).integers(0, 16, DEEP.shape, np.uint16) << 12
J2K = {"codecformat": "j2k", "bitspersample": 12}

FRAMES = {
    "JPEG baseline": (uid.JPEGBaseline8Bit, imagecodecs.jpeg8_encode(GREY, 98), EIGHT_BITS),
    "JPEG 12-bit": (
        uid.JPEGExtended12Bit,
        imagecodecs.jpeg8_encode(DEEP, 95, bitspersample=12),
        {},
    ),
    "JPEG lossless": (
        uid.JPEGLosslessSV1,
        imagecodecs.jpeg8_encode(DEEP, lossless=True, predictor=1, bitspersample=12),
        {},
    ),
    "JPEG-LS": (uid.JPEGLSLossless, imagecodecs.jpegls_encode(DEEP), {}),
    "JPEG 2000": (uid.JPEG2000Lossless, imagecodecs.jpeg2k_encode(DEEP, 0, **J2K), {}),
    "JPEG 2000 signed": (uid.JPEG2000, imagecodecs.jpeg2k_encode(SIGNED, 0, **J2K), SIGNED_TAGS),
    "HTJ2K": (uid.HTJ2KLossless, imagecodecs.htj2k_encode(DEEP, reversible=True), {}),
    "JPEG YBR": (
        uid.JPEGBaseline8Bit,
        imagecodecs.jpeg8_encode(RGB, 98),
        {"PhotometricInterpretation": "YBR_FULL_422", **RGB_TAGS},
    ),
}

_WAYS = {
    "explicit": hand(),
    "implicit": stored(DEEP, uid.ImplicitVRLittleEndian),
    "big endian": stored(DEEP.astype(">u2"), uid.ExplicitVRBigEndian),
    "deflated": stored(DEEP, uid.DeflatedExplicitVRLittleEndian),
    "RLE": rle(),
    **{name: compressed(syntax, frame, **tags) for name, (syntax, frame, tags) in FRAMES.items()},
    "fragments": compressed(*FRAMES["JPEG-LS"][:2], fragments=5),
    "no preamble": to_bytes(hand())[132:],
    "no file meta": bare(),
    "MONOCHROME1": stored(4095 - DEEP, PhotometricInterpretation="MONOCHROME1"),
    "MONOCHROME1 and INVERSE": stored(
        4095 - DEEP, PhotometricInterpretation="MONOCHROME1", PresentationLUTShape="INVERSE"
    ),
    "negative slope": stored(4095 - DEEP, RescaleSlope=-1, RescaleIntercept=4095),
    "modality table": stored(CURVED, ModalityLUTSequence=table(STRAIGHTEN)),
    "VOI table": stored(CURVED, VOILUTSequence=table(STRAIGHTEN), **NO_WINDOW),
    "narrow window": stored(DEEP // 4 + 900, WindowCenter=1412, WindowWidth=1024),
    "several windows": hand(WindowCenter=[2048, 100], WindowWidth=[4096, 50]),
    "no window": hand(**NO_WINDOW),
    "zero width": hand(WindowWidth=0),
    "window for 8 bits": hand(WindowCenter=128, WindowWidth=256),
    "window beside the data": hand(WindowCenter=30000, WindowWidth=100),
    "sigmoid": stored(LOGIT, VOILUTFunction="SIGMOID", WindowWidth=1000),
    "signed": stored(SIGNED, **SIGNED_TAGS),
    "signed without extension": stored(SIGNED & 0xFFF, **SIGNED_TAGS),
    "high bit 15": stored(DEEP << 4, HighBit=15),
    "high bit 15, unused": stored(DEEP + 1, HighBit=15),
    "empty VOI table": hand(VOILUTSequence=[Dataset()]),
    "lossy overshoot": compressed(
        uid.JPEGExtended12Bit,
        imagecodecs.jpeg8_encode(1023 - DEEP // 4, 90, bitspersample=12),
        PhotometricInterpretation="MONOCHROME1",
        **{"BitsStored": 10, "HighBit": 9, "WindowCenter": 512, "WindowWidth": 1024},
    ),
    "signed JPEG lossless": compressed(
        uid.JPEGLosslessSV1,
        imagecodecs.jpeg8_encode(
            np.vstack([DEEP, 0 * DEEP[:1]]) ^ 2048, lossless=True, bitspersample=12
        ),
        Rows=len(DEEP) + 1,
        **SIGNED_TAGS,
    ),
    "junk bits": stored(DEEP | JUNK),
    "padding": padded(),
    "tall pixels": stored(np.repeat(DEEP, 2, axis=1), PixelSpacing=[0.2, 0.1]),
    "zero spacing": hand(PixelSpacing=[0, 0]),
    "RGB capture": stored(
        RGB,
        PhotometricInterpretation="RGB",
        Modality="OT",
        SOPClassUID=uid.SecondaryCaptureImageStorage,
        **RGB_TAGS,
    ),
    "palette": palette(),
    "wrong body part": hand(BodyPartExamined="CHEST"),
    "PNG": picture(GREY, "PNG"),
    "16-bit PNG": picture(DEEP, "PNG"),
    "RGB PNG": picture(RGB, "PNG"),
    "JPEG file": picture(GREY, "JPEG", quality=98),
}
WAYS = {name: way if isinstance(way, bytes) else to_bytes(way) for name, way in _WAYS.items()}
