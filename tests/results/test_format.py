"""What users rely on: the documented columns, and results that earlier releases stored."""

import re
import shutil
from pathlib import Path

import polars as pl

from batchage.hand.anatomy import BONES
from batchage.reasons import STATUS_OF
from batchage.results.read import load_results
from batchage.results.schema import SCHEMA
from batchage.results.settle import settle
from batchage.results.store import Store


def test_every_column_and_reason_is_documented():
    page = (Path(__file__).parents[2] / "docs/columns.md").read_text()
    documented = set(re.findall(r"`([\w<>]+)`", page))
    columns = {re.sub(f"_({'|'.join(BONES)})$", "_<bone>", name) for name in SCHEMA.names}
    assert (columns | set(STATUS_OF)) - documented == set()


def test_format_1_opens_whole_and_takes_new_rows(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "results")
    before = pl.read_parquet(folder / "*.parquet")
    with Store(folder) as store:
        store.add([{"path": "/new", "flags": []}])
        store.flush()
        settle(store)
    after = load_results(folder)
    assert (before.height, after.height) == (9, 10)
    assert after.filter(pl.col("path") != "/new").select(before.columns).equals(before)
