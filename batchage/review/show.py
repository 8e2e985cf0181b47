"""Write the picture of one film, or of one child's chart."""

from contextlib import suppress
from pathlib import Path

from PIL import Image, PngImagePlugin

from batchage.errors import BatchageError
from batchage.files import atomic_write
from batchage.reports import film_wording as wording
from batchage.reports.film_lookup import film_of, find_path, reviewed_rows
from batchage.reports.film_picture import draw_picture
from batchage.results.kept import standard_of
from batchage.results.read import load_results

_MAKER = "batchage show"


def means_a_patient(results: Path, name: str) -> bool:
    """Whether `name` is a patient id, and not also the name of one film."""
    rows = load_results(results, ["patient_id"])
    theirs = rows.filter(patient_id=name)["path"]
    if theirs.is_empty():
        return False
    path = None
    with suppress(BatchageError):
        path = find_path(results, name)
    if path and path not in theirs:
        raise BatchageError(
            f"{name!r} is a patient id, and also names another patient's film. Add --chart for "
            f"the patient, or name the film by its path: {path}"
        )
    return path is None


def film_picture(results: Path, name: str) -> tuple[Image.Image, str]:
    """The picture of the film that `name` means, and its result in words."""
    path = find_path(results, name)
    rows = reviewed_rows(results, [path])
    if rows.is_empty():
        raise BatchageError(f"The row of {path} has just been erased.")
    [row] = rows.to_dicts()
    standard = standard_of(results, row)
    words = [wording.headline(row), *wording.particulars(row, standard)]
    try:
        picture = draw_picture(row, film_of(row), standard)
    except BatchageError as error:
        why = "" if row["status"] == "ok" else "\n" + "\n".join(words)
        raise BatchageError(f"{error}{why}") from None
    words += [wording.cautions(row), wording.provenance(row)]
    return picture, "\n".join(filter(None, words))


def write_picture(picture: Image.Image, output: Path) -> None:
    """It replaces only an earlier picture from `show`, since any other may be a film."""
    if output.suffix.lower() != ".png":
        raise BatchageError(f"{output} must end in .png.")
    if output.exists() and not _is_ours(output):
        raise BatchageError(f"{output} exists, and `{_MAKER}` did not draw it. Give -o another.")
    mark = PngImagePlugin.PngInfo()
    mark.add_text("Software", _MAKER)
    output.parent.mkdir(0o700, parents=True, exist_ok=True)
    with atomic_write(output) as file:
        picture.save(file, "PNG", pnginfo=mark)


def _is_ours(path: Path) -> bool:
    try:
        with Image.open(path, formats=["PNG"]) as picture:
            return picture.info.get("Software") == _MAKER
    except (OSError, Image.DecompressionBombError):
        return False
