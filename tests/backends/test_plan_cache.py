import os
import random
import stat
import subprocess
import sys

import pytest

from batchage.backends import plan_cache
from batchage.errors import BatchageError
from batchage.files import UNFINISHED_SUFFIX

# Reports when it is about to ask for the plan and when it builds; a build lasts until stdin ends.
WORKER = """
import os, sys
from batchage.backends.plan_cache import load_or_build

def build():
    print("building", flush=True)
    sys.stdin.read()
    return str(os.getpid()).encode()

print("asking", flush=True)
print(load_or_build("key", build, bytes.decode))
"""


def fetch(fresh, key="key", load=bytes):
    """`fresh` comes back only if the cached plan was not used."""
    return plan_cache.load_or_build(key, lambda: fresh, load)


def refuse_old(plan):
    if plan == b"old":
        raise BatchageError("cannot load")
    return plan


@pytest.fixture
def start_worker(request):
    workers = []

    def start():
        worker = subprocess.Popen(
            [sys.executable, "-c", WORKER],
            cwd=request.config.rootpath,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        workers.append(worker)
        assert worker.stdout.readline() == "asking\n"
        return worker

    yield start
    for worker in workers:
        with worker:
            worker.kill()


def test_a_plan_is_built_once_and_kept_private(cache):
    assert [fetch(b"first"), fetch(b"second"), fetch(b"third", "other")] == [
        b"first", b"first", b"third"
    ]  # fmt: skip
    assert plan_cache.cached_keys() == ["key", "other"]
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in cache.iterdir()} == {0o600}


def test_the_default_folder_is_in_the_home(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert plan_cache.cache_folder() == tmp_path / ".cache" / "batchage"


def test_any_damage_means_a_rebuild(cache):
    chance = random.Random(0)
    fetch(chance.randbytes(100))
    for _ in range(30):
        intact = (cache / "key.plan").read_bytes()
        at = chance.randrange(len(intact))
        flipped = intact[:at] + bytes([intact[at] ^ 1 << chance.randrange(8)]) + intact[at + 1 :]
        (cache / "key.plan").write_bytes(chance.choice([flipped, intact[:at], b"", intact + b"\0"]))
        fresh = chance.randbytes(100)
        assert fetch(fresh) == fresh == fetch(b"unused")


def test_a_plan_that_no_longer_loads_is_replaced():
    fetch(b"old")
    assert fetch(b"new", load=refuse_old) == b"new" == fetch(b"unused")


def test_a_fresh_plan_that_does_not_load_is_an_error_and_not_kept():
    with pytest.raises(BatchageError, match="cannot load"):
        fetch(b"old", load=refuse_old)
    assert plan_cache.cached_keys() == []


def test_a_renamed_plan_is_not_used(cache):
    fetch(b"another model", "other")
    (cache / "other.plan").rename(cache / "key.plan")
    assert fetch(b"new") == b"new"


def test_a_plan_that_others_could_have_written_is_not_used(cache, monkeypatch):
    fetch(b"old")
    (cache / "key.plan").chmod(0o620)
    assert fetch(b"new") == b"new"
    someone_else = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: someone_else)
    assert fetch(b"newer") == b"newer"


def test_an_unwritable_cache_stops_an_explicit_build_but_not_a_run(cache):
    cache.parent.write_text("a file, where a folder should be")
    assert [fetch(b"first"), fetch(b"second")] == [b"first", b"second"]
    assert plan_cache.cached_keys() == []
    with pytest.raises(BatchageError, match="XDG_CACHE_HOME"):
        plan_cache.ensure_cached("key", lambda: b"plan")


def test_a_cache_that_cannot_be_locked_is_still_read(cache):
    fetch(b"old")
    (cache / "key.lock").unlink()
    (cache / "key.lock").mkdir()
    assert fetch(b"new") == b"old"


def test_force_replaces_a_sound_plan():
    assert plan_cache.ensure_cached("key", lambda: b"first")
    assert not plan_cache.ensure_cached("key", lambda: b"second")
    assert plan_cache.ensure_cached("key", lambda: b"third", force=True)
    assert fetch(b"unused") == b"third"


def test_one_worker_builds_while_the_others_wait(start_worker):
    builder = start_worker()
    assert builder.stdout.readline() == "building\n"
    others = [start_worker() for _ in range(3)]
    builder.stdin.close()
    for worker in others:
        worker.stdin.close()
    assert {worker.stdout.read() for worker in [builder, *others]} == {f"{builder.pid}\n"}


def test_a_killed_builder_is_relieved(start_worker):
    builder = start_worker()
    assert builder.stdout.readline() == "building\n"
    waiting = start_worker()
    builder.kill()
    waiting.stdin.close()
    assert waiting.stdout.read() == f"building\n{waiting.pid}\n"


def test_only_the_newest_of_a_family_are_kept():
    fetch(b"slow to build", "stages_tensorrt")
    os.utime(plan_cache.plan_path("stages_tensorrt"), (0, 0))
    for n in range(1, 21):
        plan_cache.keep_recent(f"cpu_{n:02}", b"plan", "cpu_")
        os.utime(plan_cache.plan_path(f"cpu_{n:02}"), (n, n))
    assert plan_cache.cached_keys() == [*(f"cpu_{n:02}" for n in range(5, 21)), "stages_tensorrt"]


def test_what_a_killed_writer_left_is_removed_in_time(cache):
    cache.mkdir(parents=True)
    old, new = (cache / f".{name}{UNFINISHED_SUFFIX}" for name in ("old", "new"))
    old.touch(), new.touch(), os.utime(old, (0, 0))
    plan_cache.keep_recent("cpu_1", b"plan", "cpu_")
    assert (old.exists(), new.exists()) == (False, True)
