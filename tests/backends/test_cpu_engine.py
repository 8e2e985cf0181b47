import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from batchage.backends import cpu_engine, plan_cache
from batchage.backends.bundle import NETWORKS, load_bundle
from batchage.backends.cpu_engine import CpuEngine
from batchage.errors import BatchageError
from tests.backends.helpers import alter_weights, varied_inputs


def same(ours, theirs):
    return all(map(np.array_equal, ours, theirs))


@pytest.mark.parametrize("network", NETWORKS)
def test_a_long_run_gives_the_same_bits_as_single_samples(shipped, monkeypatch, network):
    monkeypatch.setattr(cpu_engine, "_SAMPLES_BEFORE_GROUPING", 20)
    engine, inputs = CpuEngine(shipped, network), varied_inputs(shipped, network, 18)
    singly, grouped = engine(*inputs), engine(*inputs)
    assert same(singly, grouped)


def test_results_belong_to_the_caller(shipped, cpu):
    [films] = varied_inputs(shipped, "detector", 2)
    first = cpu["detector"](films[:1])
    kept = [array.copy() for array in first]
    assert not same(cpu["detector"](films[1:]), kept)
    assert same(first, kept)


@pytest.mark.parametrize("network", NETWORKS)
def test_a_cached_plan_spares_compiling_and_gives_the_same_bits(shipped, monkeypatch, network):
    inputs = varied_inputs(shipped, network, 2)
    compiled = CpuEngine(shipped, network)
    monkeypatch.setattr(cpu_engine.openvino.Core, "compile_model", None)
    assert same(CpuEngine(shipped, network)(*inputs), compiled(*inputs))


def test_a_model_never_gets_the_plan_of_another(shipped, copied):
    inputs = shipped.reference("keypoints")[0]
    ours = CpuEngine(shipped, "keypoints")(*inputs)
    alter_weights(copied, "keypoints", 1.5)
    assert not same(CpuEngine(load_bundle(copied), "keypoints")(*inputs), ours)


def test_a_graph_that_changes_after_loading_is_not_cached_as_the_first(copied):
    bundle = load_bundle(copied)
    alter_weights(copied, "stages", 1.02)
    with pytest.raises(BatchageError, match="changed after the model was loaded"):
        CpuEngine(bundle, "stages")
    assert plan_cache.cached_keys() == []


def test_an_engine_outlives_its_folder(copied, monkeypatch):
    monkeypatch.setattr(cpu_engine, "_SAMPLES_BEFORE_GROUPING", 7)
    bundle = load_bundle(copied)
    engine, views = CpuEngine(bundle, "keypoints"), varied_inputs(bundle, "keypoints", 6)
    shutil.rmtree(copied)
    assert same(engine(*views), engine(*views))


@pytest.mark.parametrize("fault", ["cut short", "not for OpenVINO"])
def test_an_unusable_plan_is_replaced(shipped, fault):
    inputs = shipped.reference("detector")[0]
    expected = CpuEngine(shipped, "detector")(*inputs)
    [key] = plan_cache.cached_keys()
    if fault == "cut short":
        os.truncate(plan_cache.plan_path(key), 100_000)
    else:
        plan_cache.keep_recent(key, b"text" * 1000, "cpu_")
    assert same(CpuEngine(shipped, "detector")(*inputs), expected)
    assert len(plan_cache.read_plan(key)) > 1_000_000


@pytest.mark.parametrize("folder", ["a file", "relative"])
def test_it_works_without_a_place_for_the_cache(shipped, cpu, tmp_path, monkeypatch, folder):
    (tmp_path / "a file").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", "~" if folder == "relative" else str(tmp_path / folder))
    inputs = shipped.reference("detector")[0]
    assert same(CpuEngine(shipped, "detector")(*inputs), cpu["detector"](*inputs))
    assert os.listdir(tmp_path) == ["a file"]


SIGNAL_AFTER_AN_ENGINE = """
import gc, signal
from batchage.backends.bundle import load_bundle
from batchage.backends.cpu_engine import CpuEngine

first, second = (CpuEngine(load_bundle(), name) for name in ("keypoints", "stages"))
del first, second
gc.collect()
signal.signal(signal.SIGTERM, lambda *_: print("handled"))
signal.raise_signal(signal.SIGTERM)
"""


def test_signals_are_still_handled_after_engines_are_dropped():
    command = [sys.executable, "-c", SIGNAL_AFTER_AN_ENGINE]
    assert subprocess.check_output(command, text=True) == "handled\n"
