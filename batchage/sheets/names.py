"""Which films one typed name can mean: a path, a UID, an accession number or a patient id."""

import unicodedata
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Literal, NamedTuple

import polars as pl

FILE = "#file"  # a position in a table of films
NAME = "#name"  # what a row calls its film
LOOSE = "#loose"  # the name fits only with another extension, other spacing or its zeros restored

_PLAIN, _FOLDED = "#plain", "#folded"
_IMAGES = "dcm|dicom|ima|png|jpe?g|jp2|tiff?|bmp|webp"
_POINT_FILES = r"mrk\.json|json|fcsv|roi|zip|csv|tsv|txt"
_SEPARATOR = r"[\s\p{Pd}\p{Cf}.,'/_]"
_WHOLE_NUMBER = r"^([0-9]+)[.,]00?$"  # a column of numbers with gaps comes out of pandas as 1377.0
_IN_PATHS = {"\\": "/", "!": "/", "\u00a0": " "}
_LONG_ID = 6  # characters; in a shorter id, 1-23 and 12-3 may be two sites' children

Fold = Callable[[pl.Expr], pl.Expr]


class _Rule(NamedTuple):
    """A name fits a film where the two are equal once each is folded."""

    fold_name: Fold
    fold_film: Fold
    is_loose: bool


def fits(
    names: pl.Series, films: pl.DataFrame, column: str, *, typed_films: bool = False
) -> pl.DataFrame:
    """Return NAME, FILE (a position in `films`) and LOOSE, for every film that each name means.

    A name goes by the strictest rule under which it fits anything. A loose fit counts only
    where the name can mean nothing else, and no other name means that film. With `typed_films`,
    the films' own names come from a sheet or from files of points, and may have lost zeros too.
    """
    wanted = _wanted(names, column)
    left, found = wanted.select(_PLAIN).unique(), []
    spellings = _Spellings(films[column])
    for rule in _rules(column, typed_films):
        pairs = _pairs(left, spellings, rule)
        found.append(pairs.with_columns(pl.lit(rule.is_loose).alias(LOOSE)))
        left = left.join(pairs, on=_PLAIN, how="anti")
    pairs = pl.concat(found)
    if pairs[LOOSE].any():
        own, name = pl.lit(films[column].cast(pl.String)).gather(FILE), pl.col(_PLAIN)
        if column == "path":
            own = own.str.replace(r"^.*[/\\!]", "")
        elif _may_be_spaced(column):  # rows may space one id in several ways
            name = _unspaced(name)
        pairs = pairs.with_columns(own=own, name=name)
        is_alone = pl.col("own").n_unique().over(_PLAIN) == 1
        is_unclaimed = pl.col("name").n_unique().over(FILE) == 1
        pairs = pairs.filter(~pl.col(LOOSE) | (is_alone & is_unclaimed))
    return wanted.join(pairs, on=_PLAIN).select(NAME, FILE, LOOSE)


def may_be_named(names: pl.Series, films: pl.DataFrame, column: str) -> pl.Series:
    """Return for each film whether some name fits it under any rule, however doubtfully.

    `fits` gives the same answer among these films as among all, so the others need not be read.
    """
    wanted = _wanted(names, column).select(_PLAIN).unique()
    spellings = _Spellings(films[column])
    near = pl.concat(_pairs(wanted, spellings, rule) for rule in _rules(column, False)[1:])
    return pl.int_range(films.height, dtype=pl.UInt32, eager=True).is_in(near[FILE].implode())


def loosest(ids: pl.Expr) -> pl.Expr:
    """Return ids without letter case, spacing or leading zeros, to check one against another."""
    return _unspaced(ids.str.replace(_WHOLE_NUMBER, "$1")).str.strip_chars_start("0")


def spellings_to_ask(name: str) -> list[str]:
    """Return an id as typed and without its spaces and dashes, for a server that matches as is."""
    return [*dict.fromkeys([name, "".join(name.replace("-", " ").split()) or name])]


def plain_path(path: str) -> str:
    """Return one spelling for a path typed on any system. A zip counts as a folder."""
    spelled = unicodedata.normalize("NFC", path).translate(str.maketrans(_IN_PATHS))
    return spelled.removeprefix("./")


def path_endings(path: str) -> Iterator[str]:
    """Yield each way to name a file, the fullest first: a/b.png, a/b, b.png, b."""
    rest = plain_path(path)
    extension = rest.rpartition("/")[2].rpartition(".")
    # The last number of a UID is no extension.
    suffix = f".{extension[2]}" if extension[0] and not extension[2].isdigit() else ""
    while rest:
        yield rest
        if suffix:
            yield rest.removesuffix(suffix)
        rest = rest.partition("/")[2]


def plain_paths(paths: pl.Expr) -> pl.Expr:
    """Return `plain_path` of a column, less the start that says where a path is counted from."""
    slashed = normalized(paths, "NFC").str.replace_many(_IN_PATHS)
    return slashed.str.replace(r"^(\.{0,2}/)+", "")


def without_extension(paths: pl.Expr) -> pl.Expr:
    """Return paths without their extensions. The last number of a UID is none."""
    return paths.str.replace(r"\.[^./]*[^./0-9][^./]*$", "")


def normalized(text: pl.Expr, form: Literal["NFC", "NFKC"]) -> pl.Expr:
    """Return text in a normal form of Unicode. That is slow, so plain ASCII is spared it."""
    is_ascii = text.str.len_bytes() == text.str.len_chars()
    return pl.when(is_ascii).then(text).otherwise(pl.when(~is_ascii).then(text).str.normalize(form))


def _wanted(names: pl.Series, column: str) -> pl.DataFrame:
    plain = pl.col(NAME).str.replace(_WHOLE_NUMBER, "$1")
    plain = plain_paths(plain) if column == "path" else plain
    distinct = names.cast(pl.String).drop_nulls().unique()
    return distinct.to_frame(NAME).with_columns(plain.alias(_PLAIN))


def _may_be_spaced(column: str) -> bool:
    return column in ("patient_id", "accession_number")


def _unspaced(ids: pl.Expr) -> pl.Expr:
    text = normalized(ids, "NFKC").str.to_lowercase()
    bare = text.str.replace_all(_SEPARATOR, "")
    between_digits = text.str.replace_all(rf"(\d){_SEPARATOR}+(\d)", "$1|$2")
    short = between_digits.str.replace_all(_SEPARATOR, "")
    return pl.when(bare.str.len_chars() >= _LONG_ID).then(bare).otherwise(short)


def _rules(column: str, typed_films: bool) -> list[_Rule]:
    extensions = f"{_IMAGES}|{_POINT_FILES}" if typed_films else _IMAGES

    def caseless(text: pl.Expr) -> pl.Expr:
        return text.str.to_lowercase()

    def core(text: pl.Expr) -> pl.Expr:
        if column == "path":
            return caseless(text).str.replace(rf"\.({extensions})$", "")
        return _unspaced(text) if _may_be_spaced(column) else text

    def zeroless(text: pl.Expr) -> pl.Expr:
        start = "^|/" if column == "path" else "^"
        return core(text).str.replace(rf"({start})0+([0-9]+)$", "$1$2")

    return [
        _Rule(lambda text: text, lambda text: text, is_loose=False),
        _Rule(caseless, caseless, is_loose=False),
        _Rule(core, core, is_loose=True),
        # A spreadsheet drops zeros and never adds any, so 0123 does not find 123.
        _Rule(zeroless if typed_films else core, zeroless, is_loose=True),
    ]


def _pairs(wanted: pl.DataFrame, spellings: "_Spellings", rule: _Rule) -> pl.DataFrame:
    wanted = wanted.with_columns(rule.fold_name(pl.col(_PLAIN)).alias(_FOLDED))
    pairs = [pl.DataFrame(schema={_PLAIN: pl.String, FILE: pl.UInt32})]
    for spelling in spellings.like(wanted[_PLAIN], rule):
        folded = spelling.to_frame(_FOLDED).select(rule.fold_film(pl.col(_FOLDED)))
        pairs.append(folded.with_row_index(FILE).join(wanted, on=_FOLDED).select(_PLAIN, FILE))
    return pl.concat(pairs).unique()


class _Spellings:
    """A column of the films' own names. Their paths are cut up once, for all rules."""

    def __init__(self, own: pl.Series) -> None:
        self._own = own.cast(pl.String)
        self._endings: dict[int, pl.Series] = {}

    def like(self, names: pl.Series, rule: _Rule) -> Iterator[pl.Series]:
        """Yield the films' names in each form that some row of the sheet uses."""
        if names.is_empty():
            return
        if self._own.name != "path":
            yield self._own
            return
        deepest = self._steps.list.len().max()
        for steps in names.str.count_matches("/", literal=True).unique() + 1:
            if deepest is not None and steps <= deepest:
                if steps not in self._endings:
                    self._endings[steps] = self._steps.list.tail(steps).list.join("/")
                yield (endings := self._endings[steps])
                if not rule.is_loose:
                    yield endings.to_frame().select(without_extension(pl.first())).to_series()

    @cached_property
    def _steps(self) -> pl.Series:
        return self._own.to_frame().select(plain_paths(pl.first()).str.split("/")).to_series()
