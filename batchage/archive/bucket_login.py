"""Which server holds a bucket, and with which credentials a process may ask it.

Credentials come from the process's own environment and files, and go to the client library alone.
Where there are none, that library would ask a metadata address, so requests then go unsigned.
"""

import configparser
import os
import re
import threading
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import cache, partial
from ipaddress import ip_address
from pathlib import Path
from typing import Any, NamedTuple

from batchage.errors import BatchageError

MACHINE_ROLE = "BATCHAGE_MACHINE_ROLE"
# Three failures in a row must fit into the time that a worker has for a file.
PATIENCE = timedelta(seconds=20)
_TIMEOUTS = {"read_timeout": "15s", "timeout": "100s"}

_ENDPOINT_NAME = {"s3": "AWS_ENDPOINT_URL", "gs": "GOOGLE_BASE_URL"}
_ENDPOINT = re.compile(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(?::(\d+))?(/[\w./-]*)?", re.ASCII)
_FILES = {
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "AWS_CONFIG_FILE": "~/.aws/config",
    "CLOUDSDK_CONFIG": "~/.config/gcloud",
}
# The library reads these itself. With only a part of a set, it would ask the metadata address.
_AWS_ROLES = (
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
)
_GOOGLE_LOGINS = (
    "GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
)  # fmt: skip
_KEYS = ("access_key_id", "secret_access_key", "session_token")
_PROFILE_SIGN_INS = {"role_arn", "sso_session", "sso_start_url", "credential_process"}
_UNSIGNED = {"skip_signature": True}

_clients: dict[str, Callable[[], Any]] = {}  # by bucket; no other is ever asked
_lock = threading.Lock()


class Server(NamedTuple):
    """Where a bucket is. It holds no secret, so it may go to workers and into the results."""

    endpoint: str  # empty for Amazon's or Google's own
    region: str


def configured_server(bucket: str) -> Server:
    """Return the server that the environment names for a bucket such as `s3://films`."""
    name = _ENDPOINT_NAME[bucket[:2]]
    endpoint, region = _first_set(name), ""
    if bucket.startswith("s3"):
        profile = _profile()
        endpoint = _first_set(f"{name}_S3", name, "AWS_ENDPOINT") or profile.get("endpoint_url", "")
        region = _first_set("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region", "")
    if endpoint and not _is_endpoint(endpoint):
        raise BatchageError(
            f"The endpoint ({name}) must look like https://HOST:PORT, without a user or password."
        )
    if not re.fullmatch(r"[\w-]*", region, re.ASCII):
        raise BatchageError("The region (AWS_REGION) must look like eu-west-2.")
    return Server(endpoint.rstrip("/"), region)


def allow(bucket: str, server: Server) -> None:
    """Let this process ask a bucket that the user has named. Credentials are read anew."""
    _clients[bucket] = cache(partial(_connect, bucket, server))


def allow_as_before(endpoints: Mapping[str, str]) -> None:
    """Let it ask the buckets of earlier runs, provided that their endpoints are set as then.

    Keys may name patients, and must not go to Amazon only because a variable is missing.
    """
    for bucket, endpoint in endpoints.items():
        _clients[bucket] = cache(partial(_connect_as_before, bucket, endpoint))


def client(bucket: str) -> Any:
    """Return the obstore store for a bucket. Raise unless the bucket has been allowed."""
    if bucket not in _clients:
        raise BatchageError(
            f"The results do not say which server holds {bucket}. Repeat `batchage run` on it."
        )
    with _lock:
        return _clients[bucket]()


def login(bucket: str) -> dict[str, Any]:
    """Return the client's settings for signing, beyond those that it finds in the environment."""
    on_s3 = bucket.startswith("s3")
    if _is_on("AWS_SKIP_SIGNATURE" if on_s3 else "GOOGLE_SKIP_SIGNATURE"):
        return _UNSIGNED
    found = _aws_login() if on_s3 else _google_login()
    if found is not None:
        return found
    is_forbidden = on_s3 and _is_on("AWS_EC2_METADATA_DISABLED")
    return {} if _is_on(MACHINE_ROLE) and not is_forbidden else _UNSIGNED


def login_files() -> dict[str, str]:
    """Return the variables with which a process that has another HOME finds the same files."""
    return {name: os.path.expanduser(os.environ.get(name) or path) for name, path in _FILES.items()}


def _is_endpoint(text: str) -> bool:
    """The library would crash on a port or an address that cannot exist."""
    if not (found := _ENDPOINT.fullmatch(text)):
        return False
    if re.search(r"\]$|(^|\.)\d+\.?$", host := found[1]):
        try:
            ip_address(host.strip("[]"))
        except ValueError:
            return False
    return int(found[2] or 0) < 2**16


def _aws_login() -> dict[str, Any] | None:
    if keys := _whole_keys(lambda name: _first_set(name.upper())):
        return keys
    if any(all(map(os.environ.get, names)) for names in _AWS_ROLES):
        return {}
    profile = _profile()
    if _PROFILE_SIGN_INS & profile.keys():
        raise BatchageError(
            "The AWS profile signs in or takes a role, which batchage cannot do. First run: "
            'eval "$(aws configure export-credentials --format env)"'
        )
    return _whole_keys(profile.get)


def _whole_keys(value_of: Callable[[str], str | None]) -> dict[str, Any] | None:
    keys = {name: _for_a_header(value) for name in _KEYS if (value := value_of(f"aws_{name}"))}
    return keys if keys.keys() >= {*_KEYS[:2]} else None


def _for_a_header(value: str) -> str:
    """The library would crash on a character that HTTP does not allow there."""
    if not (value.isascii() and value.isprintable()):
        raise BatchageError("A key or token for the bucket holds a character that none can have.")
    return value


def _google_login() -> dict[str, Any] | None:
    if token := _first_set("GOOGLE_BEARER_TOKEN"):
        return {"bearer_token": _for_a_header(token)}
    if _first_set(*_GOOGLE_LOGINS):
        return {}
    file = os.path.join(login_files()["CLOUDSDK_CONFIG"], "application_default_credentials.json")
    return {"application_credentials": file} if os.path.isfile(file) else None


def _profile() -> dict[str, str]:
    """The library does not read the files of the `aws` command."""
    name, files = _first_set("AWS_PROFILE") or "default", login_files()
    found: dict[str, str] = {}
    sections = {
        files["AWS_CONFIG_FILE"]: (name, f"profile {name}"),
        files["AWS_SHARED_CREDENTIALS_FILE"]: (name,),
    }
    for file, titles in sections.items():
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read(file, "utf-8-sig")
        except (configparser.Error, UnicodeError):  # their messages quote the line
            raise BatchageError(f"{file} is not in the form that `aws configure` writes.") from None
        for title in filter(parser.has_section, titles):
            found |= dict(parser[title])
        services = parser.get(f"services {found.get('services')}", "s3", fallback="")
        if nested := re.search(r"endpoint_url\s*=\s*(\S+)", services + found.get("s3", "")):
            found["endpoint_url"] = nested[1]
    if not found and name != "default":
        raise BatchageError(f"AWS_PROFILE names {name!r}, and there is no such profile.")
    return found


def _connect_as_before(bucket: str, endpoint: str) -> Any:
    server = configured_server(bucket)
    if server.endpoint != endpoint:
        name = _ENDPOINT_NAME[bucket[:2]]
        how = f"Set {name}={endpoint}" if endpoint else f"Unset {name}"
        raise BatchageError(
            f"{bucket} was scored from another server than is set now. {how}; or, if the bucket "
            "has moved, repeat `batchage run` on it."
        )
    return _connect(bucket, server)


def _connect(bucket: str, server: Server) -> Any:
    # Not at the top: Ray's guard imports this module without site-packages.
    from obstore.exceptions import BaseError
    from obstore.store import GCSStore, S3Store

    on_s3 = bucket.startswith("s3")
    place = {"base_url": server.endpoint}
    if on_s3:
        place = dict.fromkeys(("endpoint", "aws_endpoint_url_s3"), server.endpoint)
    config = {name: value for name, value in {**place, "region": server.region}.items() if value}
    options: Any = {**_TIMEOUTS, "allow_http": server.endpoint.startswith("http:")}
    retries = {
        "max_retries": 30,
        "retry_timeout": PATIENCE,
        "backoff": {"max_backoff": PATIENCE / 5},
    }
    kind: Any = S3Store if on_s3 else GCSStore
    try:
        if on_s3 and (certificates := _first_set("AWS_CA_BUNDLE")):
            options["root_certificate"] = Path(certificates).read_bytes()
        return kind(
            bucket[5:], config=config | login(bucket), client_options=options, retry_config=retries
        )
    except (BaseError, OSError, ValueError):  # their messages may quote a secret
        prefix = "AWS" if on_s3 else "GOOGLE"
        raise BatchageError(
            f"The settings for {bucket} cannot be used: a credential is incomplete, unreadable or "
            f"of an unknown kind. Check the {prefix}_ variables, and the files that they name."
        ) from None


def _first_set(*names: str) -> str:
    """Without the carriage return that a file of variables from Windows leaves."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")


def _is_on(name: str) -> bool:
    return _first_set(name).lower() in ("1", "true", "yes", "y", "on")
