"""Runs on a real S3 server, in a network that holds nothing but loopback.

The client's threads stay in the network in which they began, so all such tests are in this file.
"""

import io
import os
import random
import shutil
import ssl
import subprocess
import sys
import tarfile
import tempfile
import threading
import zipfile
from collections import Counter
from contextlib import ExitStack
from datetime import timedelta
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl
import pydicom
import pytest
from PIL import Image
from pydicom.uid import CTImageStorage

from batchage import score_archive
from batchage.analysis.audit.review_list import whole_review_list
from batchage.archive import bucket_login, ranges, read_ahead
from batchage.archive.buckets import find_object
from batchage.archive.reader import read
from batchage.archive.walk import missing_members, resolved, walk, which_exist
from batchage.demo.export import to_bytes
from batchage.hand.composites import COMPOSITES
from batchage.results.current import current_films
from batchage.results.store import Store
from batchage.review.room import Reader, ReadingRoom
from batchage.review.work_lists import Choice
from tests.archive.storage import picture
from tests.batch import bucket_server as s3
from tests.batch.bucket_server import KEY_ID, NODE_KEY_ID, NODE_SECRET, PUBLIC, SECRET, delete, put
from tests.batch.ray_nodes import Cluster, assert_only_loopback, traced
from tests.batch.runs import invoke, record
from tests.pacs.servers import own_network_or_skip
from tests.support import COMMAND, GIRL, batchage, hand, rows_by_name, save

EXPIRED, DENIED, THROTTLED = (400, "ExpiredToken"), (403, "AccessDenied"), (503, "SlowDown")
ODD_NAME = "Müller [1] 50%20 #2?+/a!b.zip!c.dcm"
FILM, OTHER_FILM = to_bytes(hand("anna")), to_bytes(hand("bert", COMPOSITES[4]))
CT = to_bytes(hand("ct", Modality="CT", SOPClassUID=CTImageStorage))


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(content := io.BytesIO(), "w", method) as container:
        for name, member in members.items():
            container.writestr(name, member)
    return content.getvalue()


def tarred(name, member):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as container:
        info = tarfile.TarInfo(name)
        info.size = len(member)
        container.addfile(info, io.BytesIO(member))
    return content.getvalue()


@pytest.fixture(scope="module")
def server():
    if not s3.WEED:
        pytest.skip("needs `weed` on PATH, from conda-forge's seaweedfs")
    with own_network_or_skip(), ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        relay = stack.enter_context(s3.serving(folder))
        variables = s3.environment(relay.endpoint, folder)
        stack.enter_context(mock.patch.dict(os.environ, variables, clear=True))
        yield relay


@pytest.fixture(autouse=True)
def relay(server, monkeypatch):
    monkeypatch.setattr(bucket_login, "PATIENCE", timedelta(seconds=1))
    server.reset()
    return server


@pytest.fixture(scope="module")
def mixed(server, tmp_path_factory):
    """The same archive on disk and in a bucket, both scored."""
    base = tmp_path_factory.mktemp("mixed")
    members = {
        "IM2": OTHER_FILM,
        "inner.zip": zipped({"IM3": to_bytes(hand("inner", COMPOSITES[0]))}),
    }
    files = {
        "IM1": FILM,
        ODD_NAME: to_bytes(hand("odd", COMPOSITES[2])),
        "hand.png": picture(COMPOSITES[3].film(), "PNG"),
        "cd.zip": zipped(members),
        "backup.tar.gz": tarred("IM4", to_bytes(hand("tarred", COMPOSITES[5]))),
        "slices.zip": zipped({f"CT{n}": CT for n in range(20)}, zipfile.ZIP_STORED),
        "half.dcm": FILM[:100_000],
        "empty.dcm": b"",
        "tiny.zip": b"PK",
        **{f"ct/{n}.dcm": CT for n in range(10)},
        **{f"notes/{n // 100}/{n}.txt": b"a report" for n in range(1100)},
    }
    for name, content in files.items():
        save(base / "export" / name, content)
    put({f"export/{name}": content for name, content in files.items()})
    put({"export/": b"", "export/ct/": b"", "export/unused/": b"", "export-2/IM9": FILM})
    invoke("run", base / "export", "-o", base / "local")
    server.reset()
    invoke("run", "s3://films/export/", "-o", base / "results", "--workers", 1)
    return base, server.requests, server.sent


def stored(results, root):
    rows = pl.read_parquet(results / "*.parquet")
    rows = rows.with_columns(pl.col("path").str.strip_prefix(str(root))).sort("path")
    return rows.drop("run_id", "processed_at", "arrival", "file_stamp", "file_ctime", "file_inode")


def assert_no_secret(output, *folders):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    texts = [output.encode(), *(path.read_bytes() for path in files)]
    texts += [pl.read_parquet(p).write_json().encode() for p in files if p.suffix == ".parquet"]
    assert not [word for word in (KEY_ID, SECRET) if any(word.encode() in text for text in texts)]


def test_a_bucket_gives_the_rows_that_a_folder_does(mixed):
    base, *_ = mixed
    rows = stored(base / "results", "s3://films/export")
    assert rows.height == 1139 and rows["gp_age_years"].count() == 5
    assert rows.equals(stored(base / "local", base / "export"))
    assert record(base / "results")["archives"] == ["s3://films/export"]
    assert_no_secret("", base / "results")


def test_other_images_cost_one_range_and_a_zip_is_read_in_part(mixed):
    _, requests, _ = mixed
    ranges_of = {}
    for request in requests:
        if request.method == "GET" and request.key:
            first, last = map(int, request.range.removeprefix("bytes=").split("-"))
            ranges_of.setdefault(request.key.removeprefix("export/"), []).append(last + 1 - first)
    assert len(CT) > 6 * ranges.BLOCK
    assert all(ranges_of[f"ct/{n}.dcm"] == [ranges.BLOCK] for n in range(10))
    assert all(len(sizes) == 1 for key, sizes in ranges_of.items() if key.startswith("notes"))
    assert ranges_of["IM1"] == [ranges.BLOCK, len(FILM) - ranges.BLOCK]
    assert sum(ranges_of["slices.zip"]) < 20 * len(CT) / 2


def test_headers_are_fetched_far_ahead_and_films_as_memory_allows(relay, monkeypatch):
    monkeypatch.setattr(read_ahead, "_MOST_BYTES", 3 * len(FILM))
    monkeypatch.setattr(ranges, "KEPT_BYTES", ranges.BLOCK)  # so only what is held stays
    put({f"ahead/{n:02}": CT if n % 3 else FILM for n in range(30)})
    entries, ahead = [*walk(resolved(["s3://films/ahead"]))], read_ahead.ReadAhead(None)
    relay.reset()
    for start in (0, 20):  # a worker hands back what it has not begun
        for n, entry in enumerate(islice(ahead.of(entries[start:], pixels=True), 20), start):
            assert (read(entry).film is not None) == (n % 3 == 0)
            asked = Counter(request.key for request in relay.requests)
            assert sum(count == 2 for count in asked.values()) <= n // 3 + 1 + 3
            assert n < 10 or len(asked) == 30
    assert asked == {f"ahead/{n:02}": 1 if n % 3 else 2 for n in range(30)}


def test_a_rerun_only_lists(mixed, relay, tmp_path):
    results = shutil.copytree(mixed[0] / "results", tmp_path / "results")
    summary = score_archive(["s3://films/export", Path("S3://films/export/notes")], results)
    assert summary.unchanged == 1139 and not any(summary.counts.values())
    # A zip that could not be opened is tried again.
    assert {request.key for request in relay.requests if request.range} <= {"export/tiny.zip"}
    assert any("continuation-token" in request.query for request in relay.requests)


def test_a_dry_run_and_other_study_dates_fetch_no_pixels(relay, tmp_path):
    put({"dated/IM1": FILM})
    for options in (["--dry-run"], ["--since", "2026-01-01"]):
        relay.reset()
        invoke("run", "s3://films/dated", "-o", tmp_path / "results", *options)
        assert relay.sent == ranges.BLOCK


def test_show_review_and_report_fetch_their_films(mixed, tmp_path):
    base, *_ = mixed
    for name in ("cd.zip!inner.zip!IM3", "IM1"):
        pictures = []
        for results in ("local", "results"):
            invoke("show", base / results, name, "-o", tmp_path / "film.png")
            pictures.append(np.asarray(Image.open(tmp_path / "film.png")))
            (tmp_path / "film.png").unlink()
        assert np.array_equal(*pictures)

    films, who = [], Reader(reader="A", mode="check")
    for results in ("local", "results"):
        room = ReadingRoom(base / results, whole_review_list, None)
        listed = room.make_list(who, Choice(name="sample"))["films"]
        films.append(sorted(room.pixels(who, film["id"]).tobytes() for film in listed))
    assert len(films[0]) >= 4 and films[0] == films[1]

    batchage("report", base / "results", "-o", tmp_path / "reports", "--all")  # a new process
    reports = map(pydicom.dcmread, (tmp_path / "reports").rglob("*.dcm"))
    assert {report.PatientID for report in reports} == {"anna", "bert", "inner", "odd", "tarred"}


DURING_A_SLOW_IMPORT = """
import builtins, time

def slowed(name, globals=None, locals=None, fromlist=(), level=0, real=builtins.__import__):
    if name == "_obstore" and fromlist == ("*",):  # it has its modules, but no functions yet
        time.sleep(1)
    return real(name, globals, locals, fromlist, level)

builtins.__import__ = slowed
from batchage.archive import bucket_login, buckets

bucket_login.allow("s3://films", bucket_login.configured_server("s3://films"))
first = buckets.REQUESTS.submit(buckets.find_object, "s3://films/ready")
time.sleep(0.5)
assert buckets.find_object("s3://films/ready").size == first.result().size == 3
"""


def test_no_thread_meets_the_client_library_half_imported(server):
    subprocess.run([sys.executable, "-c", DURING_A_SLOW_IMPORT], check=True)


def test_no_key_goes_to_another_server_than_the_runs(mixed, relay, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"{relay.endpoint}/another")
    output = invoke("show", mixed[0] / "results", "IM1", "-o", tmp_path / "film.png", code=1)
    assert f"Set AWS_ENDPOINT_URL={relay.endpoint};" in output and not relay.requests


def test_a_replaced_moved_or_removed_object(tmp_path):
    results, command = tmp_path / "results", ["run", "s3://films/night", "-o", tmp_path / "results"]
    twin = hand("carl", GIRL)
    twin.PixelData = twin.pixel_array[:, ::-1].tobytes()
    twin = to_bytes(twin)
    size = max(len(FILM), len(twin))
    put({"night/a": FILM.ljust(size, b"\0"), "night/b": OTHER_FILM, "night/c": CT})
    invoke(*command)
    put({"night/a": twin.ljust(size, b"\0"), "night/moved": OTHER_FILM})
    delete("night/b")
    delete("night/c")
    assert "has changed" in invoke("show", results, "night/a", "-o", tmp_path / "a.png", code=1)
    assert "no longer" in invoke("show", results, "night/b", "-o", tmp_path / "b.png", code=1)
    output = invoke(*command)
    assert "Read 2 files" in output and "their old rows are replaced: 1" in output
    rows = rows_by_name(results)
    assert rows["a"]["patient_id"] == "carl" and "b" not in rows and "c" in rows
    assert sorted(row["patient_id"] for row in rows.values()) == ["anna", "bert", "carl", "ct"]


def test_an_object_replaced_within_a_second_or_while_it_is_read():
    [root] = resolved(["s3://films/swap"])
    for _ in range(20):
        put({"swap/a": CT[:-1] + b"1"})
        [entry] = walk([root])
        put({"swap/a": CT[:-1] + b"2"})
        [later] = walk([root])
        if entry.stamp // 10**9 == later.stamp // 10**9:
            break
    assert entry.size == later.size and entry.stamp != later.stamp

    put({"swap/a": FILM})
    [entry] = walk([root])
    assert read(entry, pixels=False).columns["patient_id"] == "anna"
    put({"swap/a": FILM[:-2] + b"\1\1"})
    reading = read(entry)
    assert reading.film is None and reading.columns["reason"] == "vanished"


def test_reading_by_ranges_is_as_reading_a_file(monkeypatch):
    monkeypatch.setattr(ranges, "KEPT_BYTES", 6 * ranges.BLOCK)
    monkeypatch.setattr(ranges, "LARGEST_RANGE", 3 * ranges.BLOCK)
    dice = random.Random(0)
    put({"random": (content := dice.randbytes(10 * ranges.BLOCK + 17))})
    resolved(["s3://films/random"])
    item = find_object("s3://films/random")
    with ranges.open_object(item) as file:
        for _ in range(150):
            place, size = dice.randrange(len(content) + 9), int(2 ** dice.uniform(0, 20))
            if dice.random() < 0.3:
                ranges.fetch(item, dice.randrange(len(content)), dice.randrange(len(content)))
            file.seek(place - len(content), io.SEEK_END)
            assert file.read(size) == content[place : place + size]
    assert sum(key[0] == item for key in ranges._ranges) <= 6


def test_throttling_is_retried(relay, tmp_path):
    put({"busy/IM1": FILM, "busy/cd.zip": zipped({"IM2": OTHER_FILM})})
    tries = Counter()

    def throttle(request):
        tries[request] += 1
        return {1: THROTTLED, 2: (429, "TooManyRequests")}.get(tries[request])

    relay.spoil = throttle
    with mock.patch.object(bucket_login, "PATIENCE", timedelta(seconds=20)):
        invoke("run", "s3://films/busy", "-o", tmp_path)
    assert [row["status"] for row in rows_by_name(tmp_path).values()] == ["ok", "ok"]


def test_expired_credentials_stop_the_run_and_keep_its_rows(mixed, relay, tmp_path, monkeypatch):
    add = Store.add

    def expire_after_rows(store, rows):
        if rows := list(rows):
            relay.spoil = lambda _: EXPIRED
        add(store, rows)

    command = ["run", "s3://films/export/notes", "-o", tmp_path, "--workers", 1]
    with mock.patch.object(Store, "add", expire_after_rows):
        output = invoke(*command, code=1)
    assert "400 ExpiredToken" in output and "Renew" in output and ".txt" not in output
    kept = rows_by_name(tmp_path)
    assert 0 < len(kept) < 1100 and {row["status"] for row in kept.values()} == {"skipped"}
    assert_no_secret(output, tmp_path)
    relay.reset()
    assert f"Read {1100 - len(kept):,} files" in invoke(*command)


def test_one_forbidden_object_costs_its_row_until_it_can_be_read(relay, tmp_path):
    put({"locked/a": CT, "locked/b": CT, "locked/cd.zip": zipped({"c": CT})})
    relay.spoil = lambda request: DENIED if request.key in ("locked/a", "locked/cd.zip") else None
    output = invoke("run", "s3://films/locked", "-o", tmp_path)
    reasons = {name: row["reason"] for name, row in rows_by_name(tmp_path).items()}
    assert reasons == {"a": "not_permitted", "b": "other_modality", "cd.zip": "not_permitted"}
    assert_no_secret(output, tmp_path)
    relay.reset()
    invoke("run", "s3://films/locked", "-o", tmp_path)
    reasons = {name: row["reason"] for name, row in rows_by_name(tmp_path).items()}
    assert reasons == dict.fromkeys(["a", "b", "cd.zip!c"], "other_modality")


@pytest.mark.parametrize("fault", [EXPIRED, THROTTLED, (404, "NoSuchBucket")])
def test_a_listing_that_breaks_off_changes_no_row(mixed, relay, tmp_path, fault):
    results = shutil.copytree(mixed[0] / "results", tmp_path / "results")
    before = stored(results, "")
    relay.spoil = lambda request: fault if "continuation-token" in request.query else None
    assert fault[1] in invoke("run", "s3://films/export", "-o", results, code=1)
    assert stored(results, "").equals(before)


@pytest.mark.parametrize("fault", [EXPIRED, DENIED, THROTTLED, (404, "NoSuchBucket")])
def test_only_a_bucket_that_answers_can_say_what_is_gone(relay, fault):
    put({"there/a": b"1", "there/cd.zip": zipped({"a": str(fault)})})
    resolved(["s3://films/there"])
    here, gone = "s3://films/there/a", "s3://films/there/b"
    members = ["s3://films/there/cd.zip!a", "s3://films/there/cd.zip!b"]
    for spoil in (lambda _: fault, lambda request: request.range and fault):
        relay.spoil = spoil
        assert not missing_members(members)
    relay.spoil = lambda _: fault
    assert which_exist([here, gone]) == {}
    relay.reset()
    assert which_exist([here, gone, "s3://never-named/a"]) == {here: True, gone: False}
    assert missing_members(members) == {members[1]}


def test_a_film_filed_under_the_wrong_child_stays_withdrawn_while_out_of_reach(relay, tmp_path):
    command = ["run", "s3://films/filed", "-o", tmp_path]
    put({"filed/wrong": FILM})
    invoke(*command)
    delete("filed/wrong")
    put({"filed/right": to_bytes(hand("dora"))})
    for spoil in (lambda _: None, lambda request: request.key == "filed/wrong" and DENIED):
        relay.spoil = spoil
        put({"filed/log": os.urandom(8)})
        invoke(*command)
        current = current_films(tmp_path, ["patient_id"])["patient_id"].drop_nulls()
        assert current.to_list() == ["dora"]


def test_a_key_that_the_client_cannot_name_hides_only_its_folder(mixed, tmp_path):
    put({"export/notes/9/a\tb": b"odd"})
    try:
        paths = Counter(entry.path for entry in walk(resolved(["s3://films/export/notes"])))
        assert len(paths) == paths.total() == 1001 and "s3://films/export/notes/9" in paths
    finally:
        delete("export/notes/9/a\tb")

    put({"odd/a": b"1", "odd/mac/b": b"2", "odd/mac/c\t": b"3"})
    invoke("run", "s3://films/odd", "-o", tmp_path)
    reasons = {name: row["reason"] for name, row in rows_by_name(tmp_path).items()}
    assert reasons == {"a": "not_an_image", "mac": "unreadable_folder"}
    delete("odd/mac/c\t")
    invoke("run", "s3://films/odd", "-o", tmp_path)
    assert set(rows_by_name(tmp_path)) == {"a", "b"}


def test_one_object_is_one_film(tmp_path):
    put({"one/hand.png": picture(GIRL.film(), "PNG")})
    output = invoke("run", "s3://films/one/hand.png", "--sex", "F", "-o", tmp_path)
    row = rows_by_name(tmp_path)["hand.png"]
    assert row["status"] == "ok" and "Greulich" in output


@pytest.mark.parametrize(
    ("url", "variables", "expected"),
    [
        ("s3://films/expo", {}, "holds no object"),
        ("s3://missing/export", {}, "NoSuchBucket. Check the bucket's name"),
        ("s3://films/export", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "credentials are wrong"),
        ("s3://films/export", {"AWS_SKIP_SIGNATURE": "true"}, "asked without credentials"),
        ("s3://films/export", {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}, "no usable answer"),
        ("s3://films/export", {"AWS_SESSION_TOKEN": SECRET}, "credentials are wrong"),
        ("s3://films/export", {"AWS_CA_BUNDLE": "/missing.pem"}, "cannot be used"),
        (f"s3://{KEY_ID}:{SECRET}@films/export", {}, "not in the URL"),
        (f"s3://films/export?secret={SECRET}", {}, "not in the URL"),
        ("s3://films//export", {}, "cannot hold //"),
        ("s3://", {}, "s3://BUCKET/PREFIX"),
    ],
)
def test_a_run_that_cannot_begin_says_why(tmp_path, monkeypatch, url, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    output = invoke("run", url, "-o", tmp_path / "results", code=1)
    assert expected in output and not (tmp_path / "results").exists()
    assert_no_secret(output)


def test_variables_from_a_file_with_carriage_returns(mixed, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION", "AWS_ENDPOINT_URL"):
        monkeypatch.setenv(name, f"{os.environ[name]}\r")
    assert len([*walk(resolved(["s3://films/export/ct"]))]) == 10


def test_another_region_is_named_as_the_fault(relay, tmp_path):
    relay.spoil = lambda _: (301, "PermanentRedirect")
    assert "Set AWS_REGION" in invoke("run", "s3://films/export", "-o", tmp_path, code=1)


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_public_bucket(relay, tmp_path, monkeypatch, scheme):
    """SeaweedFS stands in for Google, whose XML interface lists and reads as S3's does."""
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    put({"IM1": FILM, "cds/cd.zip": zipped({"IM2": OTHER_FILM})}, PUBLIC)
    invoke("run", f"{scheme}://{PUBLIC}", "-o", tmp_path / "results")
    rows = pl.read_parquet(tmp_path / "results/*.parquet").filter(status="ok").sort("path")
    assert rows["path"].to_list() == [f"{scheme}://open/IM1", f"{scheme}://open/cds/cd.zip!IM2"]
    invoke("show", tmp_path / "results", f"{scheme}://open/IM1", "-o", tmp_path / "film.png")
    assert {request.key_id for request in relay.requests} == {None}


def test_a_token_for_google_is_sent_and_never_shown(relay, tmp_path, monkeypatch):
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", SECRET)
    monkeypatch.delenv("GOOGLE_SKIP_SIGNATURE")
    relay.spoil = lambda _: (401, "AuthenticationRequired")
    output = invoke("run", "gs://films/export", "-o", tmp_path, code=1)
    assert "have expired" in output and {request.key_id for request in relay.requests} == {SECRET}
    assert_no_secret(output)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_server_with_the_hospitals_own_certificate(mixed, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=s3"
    make += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with s3.Relay() as secure:
        secure.socket = context.wrap_socket(secure.socket, server_side=True)
        threading.Thread(target=secure.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", secure.endpoint.replace("http", "https"))
        try:
            assert "certificate" in invoke("run", "s3://films/export", "-o", tmp_path / "r", code=1)
            monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
            assert len([*walk(resolved(["s3://films/export/ct"]))]) == 10
        finally:
            secure.shutdown()


def test_a_private_rays_workers_find_the_profile(mixed, relay, tmp_path):
    keys = f"[study]\naws_access_key_id = {KEY_ID}\naws_secret_access_key = {SECRET}\n"
    save(tmp_path / "home/.aws/credentials", keys.encode())
    env = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
    env |= {"HOME": str(tmp_path / "home"), "AWS_PROFILE": "study"}
    results, trace = tmp_path / "results", tmp_path / "trace"
    command = [*COMMAND, "run", "s3://films/export/ct", "s3://films/export/cd.zip", "-o", results]
    command = [*traced(trace), *command, "--runner", "ray"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    rows, expected = rows_by_name(results), rows_by_name(mixed[0] / "results")
    assert len(rows) == 12 and record(results)["runner"] == "ray"
    assert all(row["gp_age_years"] == expected[name]["gp_age_years"] for name, row in rows.items())
    assert {request.key_id for request in relay.requests} == {KEY_ID}
    assert_no_secret(done.stdout + done.stderr, results)
    if trace.exists():
        assert_only_loopback(trace)


def test_a_clusters_node_reads_from_the_drivers_server_with_its_own_keys(mixed, relay, tmp_path):
    own = {"AWS_ACCESS_KEY_ID": NODE_KEY_ID, "AWS_SECRET_ACCESS_KEY": NODE_SECRET}
    own |= {"AWS_ENDPOINT_URL_S3": f"{relay.endpoint}/another"}
    with tempfile.TemporaryDirectory(prefix="ba", dir="/tmp", ignore_cleanup_errors=True) as home:
        cluster = Cluster(Path(home))
        drivers, cluster.env = cluster.env, cluster.env | own
        command = ["run", "s3://films/export/ct", "-o", tmp_path, "--address", cluster.address]
        try:
            cluster.start_head(jobs=False)
            cluster.start_node("first", env={})
            relay.spoil = lambda request: request.key_id == NODE_KEY_ID and EXPIRED
            refusal = batchage(*command, code=1, env=drivers)
            relay.reset()
            output = batchage(*command, env=drivers)
        finally:
            cluster.close()
        assert "Node first" in refusal and "ExpiredToken" in refusal
        assert len(rows_by_name(tmp_path)) == 10
        assert {request.key_id for request in relay.requests if request.range} == {NODE_KEY_ID}
        assert_no_secret(refusal + output, tmp_path, Path(home))
