"""Objects in S3 and Google Cloud Storage: their names, their listing, and single requests.

The client library's messages quote keys and credentials, so none is passed on.
"""

import re
import zlib
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

# Before any thread starts, or one may find the library half imported by another.
from obstore.exceptions import BaseError, InvalidPathError

from batchage.archive import bucket_login
from batchage.archive.bucket_login import Server, client
from batchage.errors import BatchageError
from batchage.reasons import NotScored

REQUESTS = ThreadPoolExecutor(64, "bucket")  # its threads wait for a server, and need no cores

_SCHEME = re.compile(r"(s3|gs)://?", re.IGNORECASE)  # a Path keeps one slash of two
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_ODD_KEY = re.compile(r"(^|/)\.{0,2}/|(^|/)\.\.?$|[\0-\x1f\x7f\ud800-\udfff]")
_REPLY = re.compile(r"status code: (\d{3})(?:.*?<Code>([A-Za-z]{1,40})</Code>)?", re.DOTALL)
_PAGE = 1000
_REFUSED, _MISSING, _ELSEWHERE = (400, 401, 403), 404, 301


class Object(NamedTuple):
    """One version of an object."""

    url: str
    size: int
    stamp: int  # its time in ns. Servers give whole seconds, and the fraction is a CRC of the ETag.
    etag: str

    def __str__(self) -> str:
        return self.url


class Prefix(NamedTuple):
    """An archive in a bucket: all objects below `url`, or the one object of that name."""

    url: str
    server: Server
    is_object: bool

    def __str__(self) -> str:
        return self.url


class BucketError(BatchageError):
    """A request has failed for good. `status` is the HTTP status, if the server gave one."""

    def __init__(self, message: str, status: int | None = None, what: str = "") -> None:
        super().__init__(message)
        self.status, self._what = status, what

    def as_reason(self) -> NotScored:
        """Return the reason for one object's row. Each is one that the next run tries again."""
        if self.status == _MISSING:
            return NotScored("vanished", "The object is gone.")
        reason = "not_permitted" if self.status in _REFUSED else "io_error"
        return NotScored(reason, f"The object could not be read: {self._what}.")


class _OddKeyError(Exception):
    """The library gives no page of a listing on which there is a key that it cannot name."""


def is_url(name: object) -> bool:
    """Return whether a path or text names something in a bucket."""
    return bool(_SCHEME.match(str(name)))


def checked_url(name: object) -> str:
    """Return a typed URL as results spell it. Raise without quoting it: it may hold a secret."""
    bucket, _, key = _SCHEME.sub("", str(name), 1).partition("/")
    if not _NAME.fullmatch(bucket) or re.search(r"\?[\w-]+=", key):
        raise BatchageError(
            "Give a bucket as s3://BUCKET/PREFIX or gs://BUCKET/PREFIX. Credentials and the "
            "endpoint belong in the environment, not in the URL."
        )
    if _ODD_KEY.search(key := key.rstrip("/")):
        raise BatchageError("A prefix cannot hold //, a part . or .., or a control character.")
    return f"{str(name)[:2].lower()}://{bucket}/{key}".rstrip("/")


def bucket_of(url: str) -> str:
    """Return the start of a URL, such as `s3://films`."""
    return "/".join(url.split("/", 3)[:3])


def open_prefix(url: str) -> Prefix:
    """Return the archive at a URL that the user has named, on the server that is set for it."""
    server, found = bucket_login.configured_server(bucket := bucket_of(url)), None
    bucket_login.allow(bucket, server)
    try:
        found = find_object(url) if _key(url) else None
    except BucketError as error:  # the right to list a prefix need not cover its own name
        if error.status not in _REFUSED:
            raise
    return Prefix(url, server, bool(found and found.size))


def require_prefix(prefix: Prefix) -> None:
    """Raise unless this process can list the archive, and it holds something."""
    bucket_login.allow(bucket_of(prefix.url), prefix.server)
    if not (find_object(prefix.url) if prefix.is_object else _holds_objects(prefix.url)):
        raise BatchageError(
            f"The archive {prefix} holds no object. A prefix must end where a folder's name would."
        )


def find_object(url: str) -> Object | None:
    """Return the object as it is now, or None if the server says that there is none."""
    try:
        with _explained(url):
            return _object(url, client(bucket_of(url)).head(_key(url)))
    except BucketError as error:
        if error.status != _MISSING:
            raise
    return None


def which_exist(urls: Iterable[str]) -> dict[str, bool]:
    """Return whether each object exists, leaving out all for which that is not certain."""
    found: dict[str, bool] = {}
    silent: set[str] = set()

    def ask(url: str) -> None:
        try:
            if bucket_of(url) not in silent:
                found[url] = find_object(url) is not None
        except BatchageError as error:
            if getattr(error, "status", None) not in _REFUSED:
                silent.add(bucket_of(url))  # or each would take its time to fail

    list(REQUESTS.map(ask, urls))
    # A missing bucket, or a proxy in the way, answers just as a missing object does.
    for bucket, url in {bucket_of(url): url for url in found if not found[url]}.items():
        try:
            _holds_objects(url)
        except BatchageError:
            found = {url: is_there for url, is_there in found.items() if bucket_of(url) != bucket}
    return found


def list_pages(prefix: Prefix) -> Iterator[Sequence[Object | str]]:
    """Yield an archive's objects, and the URLs of folders that cannot be listed for an odd key.

    Any other failure raises, so a listing that ends is complete.
    """
    if prefix.is_object:
        yield [*filter(None, [find_object(prefix.url)])]
    else:
        yield from _pages(prefix.url)


def read_range(item: Object, start: int, end: int) -> memoryview:
    """Return these bytes of this version of the object, in one request. Raise `NotScored`."""
    try:
        with _explained(item.url):
            reply = client(bucket_of(item.url)).get(_key(item.url), options={"range": (start, end)})
            now = _object(item.url, reply.meta)
            # Or one child's header could be joined to another's pixels.
            if now.size != item.size or (now.etag != item.etag if item.etag else now != item):
                raise NotScored("vanished", "The object was replaced during the run.")
            content = memoryview(reply.bytes())
    except BucketError as error:
        raise error.as_reason() from None
    except BatchageError:
        raise NotScored("io_error", "The settings for the bucket could not be used.") from None
    if len(content) != end - start:
        raise NotScored("io_error", "The server sent other bytes than were asked for.")
    return content


def _key(url: str) -> str:
    return url[len(bucket_of(url)) + 1 :]


def _object(url: str, meta: Mapping[str, Any]) -> Object:
    etag = (meta["e_tag"] or "").removeprefix("W/").strip('"')
    stamp = int(meta["last_modified"].timestamp()) * 10**9 + zlib.crc32(etag.encode()) % 10**9
    return Object(url, meta["size"], stamp, etag)


def _holds_objects(url: str) -> bool:
    with suppress(_OddKeyError), _explained(url):
        return bool(next(client(bucket_of(url)).list(_key(url) or None, chunk_size=1), None))
    return True


def _pages(folder: str) -> Iterator[Sequence[Object | str]]:
    """All depths at once. After an odd key, folder by folder, so that it hides only its own."""
    store, given = client(bucket := bucket_of(folder)), array("q")
    with suppress(_OddKeyError), _explained(folder):
        for page in store.list(_key(folder) or None, chunk_size=_PAGE):
            objects = _without_markers(folder, page)
            given.extend(hash(item.url) for item in objects)
            yield objects
        return
    try:
        with _explained(folder):
            level = store.list_with_delimiter(_key(folder) or None)
    except _OddKeyError:
        yield [folder]
        return
    known = set(given)
    yield [o for o in _without_markers(folder, level["objects"]) if hash(o.url) not in known]
    for inner in level["common_prefixes"]:
        for found in _pages(f"{bucket}/{inner}"):
            yield [item for item in found if hash(str(item)) not in known]


def _without_markers(folder: str, page: Iterable[Mapping[str, Any]]) -> list[Object]:
    """Consoles make a folder as an object `name/`, which the library lists as `name`."""
    bucket = bucket_of(folder)
    objects = [_object(f"{bucket}/{meta['path']}", meta) for meta in page]
    folders = {item.url[:end] for item in objects for end in _slashes(item.url)}
    objects = [o for o in objects if o.url != folder and (o.size or o.url not in folders)]

    def if_marker(item: Object) -> Object | None:
        with suppress(BucketError):
            found = find_object(item.url)
            return None if found and found.size == item.size else item
        return None

    doubtful = [item for item in objects if not item.size or item.url in folders]
    markers = set(REQUESTS.map(if_marker, doubtful))
    return [item for item in objects if item not in markers]


def _slashes(url: str) -> Iterator[int]:
    return (slash.start() for slash in re.finditer("/", url))


@contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        yield
    except InvalidPathError:
        raise _OddKeyError from None
    except (BaseError, OSError, ValueError) as error:
        raise _in_words(bucket_of(url), error) from None


def _in_words(bucket: str, error: Exception) -> BucketError:
    status, what = None, "its server gave no usable answer"
    advice = "Check the endpoint, its certificate, the network and the source of the credentials."
    if reply := _REPLY.search(str(error)):
        status, what = int(reply[1]), f"its server answered {reply[1]} {reply[2] or ''}".rstrip()
        advice = "Try again later."
    elif "redirect without LOCATION" in str(error):
        status, what = _ELSEWHERE, "it is in another region"
    if status == _MISSING and not (isinstance(error, FileNotFoundError) or "Bucket" in what):
        status = None  # from whatever hands out the credentials
    if status == _ELSEWHERE or "AuthorizationHeaderMalformed" in what:
        advice = "Set AWS_REGION to the bucket's."
    elif status == _MISSING:
        advice = "Check the bucket's name and the endpoint."
    elif status in _REFUSED and client(bucket).config.get("skip_signature") in (True, "true"):
        advice = (
            "It was asked without credentials. Give some in the environment, or set "
            f"{bucket_login.MACHINE_ROLE}=1 to use those of this cloud machine."
        )
    elif status in _REFUSED:
        advice = (
            "The credentials are wrong, have expired, or lack the right to list and read. Renew "
            "them and repeat the command; finished rows are kept."
        )
    return BucketError(f"{bucket} cannot be read: {what}. {advice}", status, what)
