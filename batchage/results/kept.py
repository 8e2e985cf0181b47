"""A results folder keeps the tables of each standard that its rows name."""

import json
from pathlib import Path

from batchage.errors import BatchageError
from batchage.results.layout import STANDARDS, side_file
from batchage.results.rows import Row
from batchage.results.store import Store
from batchage.standards.standard import BUILT_IN, NamedStandard, digest_of, from_values, named
from batchage.standards.tw3 import TW3_ID


def keep_standard(store: Store, standard: NamedStandard) -> None:
    if standard.id != TW3_ID:
        store.write_json(f"{STANDARDS}/{_name(standard.id)}", standard.values)


def kept_standard(folder: Path, standard_id: str) -> NamedStandard:
    if standard_id == TW3_ID:
        return BUILT_IN
    path = side_file(folder, STANDARDS) / _name(standard_id)
    try:
        found = named("", from_values(json.loads(path.read_bytes())))
        if digest_of(found.id) == digest_of(standard_id):
            return NamedStandard(standard_id, found.by_sex)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        pass
    raise BatchageError(
        f"{path}, which holds the tables of the standard {standard_id}, is missing or changed. "
        "Restore it, or make a whole folder with `batchage rescore`."
    )


def standard_of(folder: Path, row: Row) -> NamedStandard:
    return kept_standard(folder, row["standard"] or TW3_ID)


def _name(standard_id: str) -> str:
    return f"{digest_of(standard_id)}.json"
