"""The GPU path under a real Ray, with GPUs that are only declared and the CPU engine for them.

This shows how scorers are placed, fed and restarted. It shows nothing about CUDA.
"""

import json
import os
from collections import Counter
from itertools import groupby

import pytest

from batchage.demo.export import radiograph
from batchage.hand.composites import COMPOSITES
from tests.batch.kills import stored
from tests.batch.ray_nodes import with_site
from tests.batch.runs import invoke
from tests.support import GIRL, batchage, hand, rows_by_name, save

BAD_SHAPE = (GIRL.film().shape[0] - 2, GIRL.film().shape[1])

CRASH, FAILED = "ctypes.string_at(0)", "scoring_failed"

SITE = """
import ctypes, json, os, resource, sys, time

if "batchage" in sys.orig_argv or any("default_worker" in word for word in sys.orig_argv):
    from batchage.backends import select

    def chosen(name, failures=None):
        if failures:
            return select.Backend("cpu", False, str(failures))
        return select.Backend("cpu", True, "a test") if name == "auto" else choose(name)

    choose, select.choose_backend = select.choose_backend, chosen
    select.gpus = lambda: (select.Gpu("declared", (9, 0), exclusive={exclusive}),) * {gpus}

if any("default_worker" in word for word in sys.orig_argv):
    from batchage.archive import limits
    from batchage.hand.scorer import Scorer

    limits.MAX_SECONDS_A_FILE = {seconds}
    assess, begin = Scorer.assess_for_both_sexes, Scorer.__init__
    first_try = lambda tries=iter([True]): next(tries, False)  # in this process

    def note(**facts):
        facts |= dict(pid=os.getpid(), gpu=os.environ.get("CUDA_VISIBLE_DEVICES"))
        with open({log!r}, "a") as log:
            log.write(json.dumps(facts) + "\\n")

    def noted_begin(self, *arguments, **options):
        if os.environ.get("CUDA_VISIBLE_DEVICES"):  # not a reader's own, for the hand detector
            note(dumps=resource.getrlimit(resource.RLIMIT_CORE)[1])
            {at_start}
        begin(self, *arguments, **options)

    def noted_assess(self, films):
        note(films=len(films))
        if any(film.shape == {bad_shape} for film in films):
            {fault}
        while open({log!r}).read().count("dumps") < {scorers}:  # or the run might end without one
            time.sleep(0.1)
        return assess(self, films)

    Scorer.assess_for_both_sexes, Scorer.__init__ = noted_assess, noted_begin

    from batchage.batch import ray_actors as actors

    score, scored = actors.GpuScorerActor._score, []

    def score_after_a_queue(self, films):
        for _ in range(900):
            if scored or len(films) + len(self._waiting) >= {queue}:
                break
            time.sleep(0.1)
        scored.append(len(films))
        return score(self, films)

    actors._FILMS_A_CALL, actors.GpuScorerActor._score = 1, score_after_a_queue
"""


def run_on_gpus(base, *options, queue=0, **machine):
    usual = {"gpus": 2, "exclusive": False, "seconds": 120, "fault": CRASH, "at_start": "pass"}
    site = SITE.format(log=str(base / "log"), bad_shape=BAD_SHAPE, queue=queue, **usual | machine)
    command = ["run", base / "export", "-o", base / "results", "--runner", "ray", *options]
    (base / "output").write_text(
        batchage(*command, env=os.environ | with_site(base / "site", site))
    )
    return [json.loads(line) for line in (base / "log").read_text().splitlines()]


@pytest.fixture
def base(tmp_path):
    for n in range(40):
        save(tmp_path / f"export/{n:02}", hand(str(n)) if n < 16 else b"a report")
    return tmp_path


def test_a_film_that_kills_a_scorer_costs_one_row(base):
    save(base / "export/03", radiograph(GIRL.film()[:-2], "bad", "F", 99))
    invoke("run", base / "export", "-o", base / "on-the-cpu", "--backend", "cpu")
    log = run_on_gpus(base, "--workers", 4, "--scorers-per-gpu", 2, exclusive=True, scorers=2)

    assert rows_by_name(base / "results")["03"]["reason"] == FAILED
    found, expected = (stored(base / name) for name in ("results", "on-the-cpu"))
    assert found.slice(0, 3).equals(expected.slice(0, 3)) and found[4:].equals(expected[4:])
    # In exclusive mode a GPU has one scorer at a time, whatever was asked for.
    for gpu in "01":
        pids = [entry["pid"] for entry in log if entry["gpu"] == gpu]
        assert len(list(groupby(pids))) == len(set(pids)) > 0
    assert {entry["dumps"] for entry in log if "dumps" in entry} == {0}


def test_calls_that_wait_for_the_gpu_are_merged_and_each_gets_its_own_rows(tmp_path):
    for n in range(30):
        save(tmp_path / f"export/{n:02}", hand(str(n), COMPOSITES[n % len(COMPOSITES)]))
    invoke("run", tmp_path / "export", "-o", tmp_path / "on-the-cpu", "--backend", "cpu")
    # A reader has two calls under way, so the GPU is held until both readers are waiting for it.
    log = run_on_gpus(tmp_path, "--workers", 2, gpus=1, scorers=1, queue=4)

    assert max(entry.get("films", 0) for entry in log) > 1
    assert stored(tmp_path / "results").equals(stored(tmp_path / "on-the-cpu"))


def test_films_that_freeze_one_scorer_for_two_readers_cost_their_rows(tmp_path):
    bad = radiograph(GIRL.film()[:-2], "bad", "F", 99)
    for n in range(30):  # the first two chunks have 10 and 7 files
        save(tmp_path / f"export/{n:02}", {0: bad, 5: hand(), 15: bad}.get(n, b"a report"))
    run_on_gpus(tmp_path, "--workers", 2, gpus=1, scorers=1, seconds=8, fault="time.sleep(1000)")
    rows = rows_by_name(tmp_path / "results")
    assert [rows[n]["reason"] for n in ("00", "05", "15")] == [FAILED, None, FAILED]


@pytest.mark.parametrize(("gpus", "options"), [(4, []), (2, ["--scorers-per-gpu", 2])])
def test_scorers_are_spread_over_the_gpus(base, gpus, options):
    log = run_on_gpus(base, "--workers", 4, *options, gpus=gpus, scorers=4)
    scorers = {entry["pid"]: entry["gpu"] for entry in log if entry["gpu"]}
    assert Counter(scorers.values()) == {str(gpu): 4 // gpus for gpu in range(gpus)}


def test_readers_score_for_themselves_if_the_scorer_dies_as_it_starts(base):
    log = run_on_gpus(base, "--workers", 2, gpus=1, scorers=1, at_start=CRASH)
    assert sum(entry.get("films", 0) for entry in log if not entry["gpu"]) == 16
    assert [row["status"] for row in rows_by_name(base / "results").values()].count("ok") == 16


@pytest.mark.parametrize(
    ("fault", "why"),
    [("raise OSError('off the bus')", "failed to start (off the bus)"), (CRASH, "keeps dying")],
)
def test_readers_score_for_themselves_if_the_gpu_is_lost_during_the_run(base, fault, why):
    save(base / "export/00", radiograph(GIRL.film()[:-2], "first", "F", 99))
    lost = repr(str(base / "lost"))
    log = run_on_gpus(
        base,
        "--workers=1",
        gpus=1,
        scorers=1,
        seconds=8,
        fault=f"if not os.path.exists({lost}): os.mkdir({lost}); {CRASH}",
        at_start=f"if os.path.exists({lost}) and first_try(): {fault}",
    )
    assert why in (base / "output").read_text()
    # Two of the 16 were on their way to the scorer already.
    assert sum(entry.get("films", 0) for entry in log if not entry["gpu"]) >= 14
    assert [row["status"] for row in rows_by_name(base / "results").values()].count("ok") == 16


WITHOUT_RAY = """
import ctypes, os
from batchage.backends import load, select

choose, load_scorer = select.choose_backend, load.load_scorer

def chosen(name, failures=None):
    on_gpu = name == "auto" and not failures
    return select.Backend("tensorrt", True, "a test") if on_gpu else choose(name, failures)

def loaded(bundle, backend):
    if backend.on_gpu:
        {fault}
    open({folder!r} + f"/worker-{{os.getpid()}}", "w").close()
    return load_scorer(bundle, backend)

select.choose_backend, load.load_scorer = chosen, loaded
"""


@pytest.mark.parametrize(
    ("fault", "why"), [(CRASH, "dies as it starts"), ("raise OSError", "no NVIDIA GPU")]
)
def test_a_small_run_falls_back_to_all_cores(tmp_path, fault, why):
    for n in range(80):
        save(tmp_path / f"export/{n:02}", hand(str(n)))
    site = with_site(tmp_path / "site", WITHOUT_RAY.format(fault=fault, folder=str(tmp_path)))
    command = ["run", tmp_path / "export", "-o", tmp_path / "results", "--workers", 2]
    output = batchage(*command, env=os.environ | site | {"CUDA_VISIBLE_DEVICES": ""})
    [line] = [line for line in output.splitlines() if "back end cpu" in line]
    assert why in line
    rows = rows_by_name(tmp_path / "results").values()
    assert Counter((row["status"], row["backend"]) for row in rows) == {("ok", "cpu"): 80}
    assert len(list(tmp_path.glob("worker-*"))) == 2
