import itertools

import pytest

from tests.evaluation.helpers import evaluate, write_results


@pytest.fixture
def run(tmp_path):
    """Evaluate rows of results against the text of a sheet."""
    numbers = itertools.count()

    def run(films, labels, *options, **more):
        folder = tmp_path / str(next(numbers))
        write_results(folder / "results", films)
        (folder / "labels.csv").write_text(labels, encoding="utf-8")
        return evaluate(folder / "results", folder / "labels.csv", *options, **more)

    return run
