"""What a user would write: pydicom, apply_voi_lut and eager PyTorch on all cores, film by film.

It uses batchage's weights and method, so both sides do the same work and give the same ages.

    python -m benchmarks.plain_loop ARCHIVE AGES.csv
"""

import sys
from pathlib import Path

import cv2
import numpy as np
import pydicom
from pydicom.pixels import apply_voi_lut

from batchage.backends import torch_engine
from batchage.backends.bundle import load_bundle
from batchage.hand.scorer import Scorer


def main(archive: Path, output: Path) -> None:
    bundle = load_bundle()
    engines = [torch_engine.load(bundle, network, False) for network in ("keypoints", "stages")]
    scorer = Scorer(bundle.method, *engines)
    lines = ["path,plain_age"]
    for path in sorted(archive.resolve().iterdir()):
        dataset = pydicom.dcmread(path)
        shown = apply_voi_lut(dataset.pixel_array, dataset)
        factor = 560 / np.sqrt(shown.size)
        small = cv2.resize(shown, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)
        film = cv2.normalize(small, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
        lines.append(f"{path},{scorer.assess([film], [dataset.PatientSex])[0].maturity.bone_age}")
    output.write_text("\n".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
