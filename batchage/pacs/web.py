"""DICOMweb: QIDO-RS, WADO-RS and STOW-RS."""

import io
import os
import re
import ssl
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from email.message import Message
from typing import Any
from urllib.parse import unquote, urljoin

import requests
from dicomweb_client import DICOMwebClient
from pydicom import Dataset, dcmread
from pydicom.datadict import keyword_dict

from batchage.archive.header import text
from batchage.errors import BatchageError
from batchage.pacs.address import Pacs
from batchage.pacs.connection import (
    UID_OF,
    AccessError,
    Answer,
    Attributes,
    Connection,
    InterruptedRequestError,
    Level,
    RequestError,
    Save,
    Series,
    UnreachableError,
)

_AS_STORED = 'multipart/related; type="application/dicom"; transfer-syntax=*'
_BLOCK_BYTES = 2**22  # requests would read 10 kB at a time
_BUSY = (408, 429, 502, 503, 504)
_NOT_DICOMWEB = "The answer is not DICOMweb. Check the URL, which often ends in /dicom-web."


class _TooLargeError(RequestError):
    """HTTP 413, with which a server turns down a query that matches too much."""


class _Session(requests.Session):
    """Talks to the named server alone, and turns each failure into words without secrets."""

    def __init__(self, pacs: Pacs) -> None:
        super().__init__()
        self.trust_env = False  # no proxy, and no password from ~/.netrc
        self.more_remain = False
        if pacs.uses_tls:
            system = ssl.get_default_verify_paths()
            self.verify = str(pacs.ca or system.cafile or "") or True
            self.cert = str(pacs.certificate) if pacs.certificate else None
        self.headers["Accept"] = "application/dicom+json"
        self.headers["Accept-Encoding"] = "identity"  # compressing films would load the server
        token, password = pacs.token(), pacs.password()
        if token and password:
            raise AccessError("Both a token and a password are set. Keep one of them.")
        if token:
            self.headers["Authorization"] = f"Bearer {token}"
        elif password:
            self.auth = (os.fsencode(password[0]), os.fsencode(password[1]))  # type: ignore[assignment]

    def get_redirect_target(self, response: requests.Response) -> str | None:
        target = super().get_redirect_target(response)
        if target and self.should_strip_auth(response.url, urljoin(response.url, target)):
            raise AccessError(
                "The PACS redirects to another host or port, which is not followed. If that one "
                "is the PACS, give its URL."
            )
        return target

    def request(self, method: Any, url: Any, *args: Any, **options: Any) -> requests.Response:
        url, mark, query = url.partition("?")
        # These need no escape in a query, and Orthanc matches nothing where they have one.
        url += mark + re.sub("%(2A|2F|3A|40)", lambda escape: unquote(escape[0]), query)
        headers = options.get("headers", {})
        headers.pop("Host", None)  # dicomweb-client leaves the port out of it
        if "json" in headers.get("Accept", ""):  # Orthanc logs an error for the client's list
            del headers["Accept"]
        with _naming_network_faults():
            response = super().request(method, url, *args, **options)
        if response.status_code >= 300:
            response.close()
            raise _refusal(response.status_code)
        self.more_remain = "additional results" in response.headers.get("Warning", "").lower()
        if "json" in response.headers.get("Content-Type", ""):  # the client fails on a charset
            response.headers["Content-Type"] = "application/dicom+json"
        return response


@contextmanager
def _naming_network_faults() -> Iterator[None]:
    try:
        yield
    except requests.RequestException as error:
        if isinstance(error, requests.exceptions.SSLError) and "EOF" not in str(error):
            raise AccessError(
                "TLS failed: the PACS's certificate is not trusted or names another host, or "
                "the PACS wants one from us. See --ca and --certificate."
            ) from None
        if error.args and hasattr(error.args[0], "reason"):  # urllib3 could not connect
            raise UnreachableError("The PACS cannot be reached at that address.") from None
        raise InterruptedRequestError from None


def _refusal(status: int) -> BatchageError:
    if status == 401:
        return AccessError(
            "The PACS wants a password or token, or refused ours (HTTP 401). Set "
            "BATCHAGE_PACS_USER and BATCHAGE_PACS_PASSWORD, or BATCHAGE_PACS_TOKEN."
        )
    if status == 403:  # often for one protected patient alone
        return RequestError("The PACS does not permit this account to do that (HTTP 403).")
    if status in _BUSY:
        return InterruptedRequestError(f"The PACS is busy or out of service (HTTP {status}).")
    if status == 404:
        return RequestError("The PACS has no such object, or the URL is wrong (HTTP 404).")
    kind = _TooLargeError if status == 413 else RequestError
    return kind(f"The PACS refused the request (HTTP {status}).")


class WebConnection(Connection):
    def __init__(self, pacs: Pacs) -> None:
        super().__init__(pacs)
        self._session, self._base = _Session(pacs), pacs.url.geturl().rstrip("/")
        self._client = DICOMwebClient(
            self._base, self._session, timeout=pacs.timeout, permissive_uid=True
        )
        self._client.set_http_retry_params(retry=False)

    def find(self, level: Level, query: Attributes) -> Answer:
        matches: dict[str, Attributes] = {}
        while True:
            known = len(matches)
            try:
                with _expecting_dicomweb():
                    page = [
                        _attributes(found, query) for found in self._search(level, query, known)
                    ]
            except _TooLargeError:
                return Answer(list(matches.values()), cut_off=True)
            matches |= {match[UID_OF[level]]: match for match in page}
            if not self._session.more_remain or len(matches) == known:
                return Answer(list(matches.values()), self._session.more_remain)

    def _search(self, level: Level, query: Attributes, offset: int) -> list[dict[str, Any]]:
        filters = {keyword: value for keyword, value in query.items() if value}
        options: dict[str, Any] = {
            "fields": [keyword for keyword in query if keyword not in filters],
            "search_filters": filters,
            "offset": offset or None,
        }
        if level == "STUDY":
            return self._client.search_for_studies(**options)
        study = filters.pop("StudyInstanceUID")
        if level == "SERIES":
            return self._client.search_for_series(study, **options)
        return self._client.search_for_instances(study, filters.pop("SeriesInstanceUID"), **options)

    def retrieve(self, series: Series, uids: Collection[str], save: Save) -> None:
        # The client's own call parses each file, and writing that out again would change it.
        for uid in uids:
            path = f"studies/{series.study_uid}/series/{series.series_uid}/instances/{uid}"
            with _expecting_dicomweb():
                content = self._download(f"{self._base}/{path}")
                header = dcmread(io.BytesIO(content), stop_before_pixels=True, force=True)
            if text(header, "SOPInstanceUID") != uid:
                raise RequestError("The PACS sent something other than the image asked for.")
            save(uid, content)

    def _download(self, url: str) -> bytes:
        headers, timeout = {"Accept": _AS_STORED}, self.pacs.timeout
        response = self._session.get(url, headers=headers, timeout=timeout, stream=True)
        with response, _naming_network_faults():
            body = b"".join(response.iter_content(_BLOCK_BYTES))
        return _only_part(response, body)

    def store(self, dataset: Dataset) -> None:
        with _expecting_dicomweb():
            receipt = self._client.store_instances([dataset])
        stored = [
            item.get("ReferencedSOPInstanceUID")
            for item in receipt.get("ReferencedSOPSequence") or []
        ]
        if dataset.SOPInstanceUID not in stored or receipt.get("FailedSOPSequence"):
            raise RequestError("The PACS did not confirm that it stored the object.")

    def close(self) -> None:
        self._session.close()


@contextmanager
def _expecting_dicomweb() -> Iterator[None]:
    try:
        yield
    except BatchageError:
        raise
    except Exception:  # a wrong answer makes the client and pydicom raise anything, and quote it
        raise RequestError(_NOT_DICOMWEB) from None


def _attributes(match: dict[str, Any], query: Attributes) -> Attributes:
    def values(keyword: str) -> list[Any]:
        return match.get(f"{keyword_dict[keyword]:08X}", {}).get("Value") or []

    return {key: "\\".join(str(v).strip() for v in values(key) if v is not None) for key in query}


def _only_part(response: requests.Response, body: bytes) -> bytes:
    header = Message()
    header["Content-Type"] = response.headers.get("Content-Type", "")
    boundary = header.get_boundary()
    if not boundary:
        # Without a length or an end mark, a file that broke off would look whole.
        has_end = {"Content-Length", "Transfer-Encoding"} & {*map(str.title, response.headers)}
        if header.get_content_type() != "application/dicom" or not has_end:
            raise RequestError(_NOT_DICOMWEB)
        return body
    mark = b"--" + boundary.encode()
    start, end = body.find(b"\r\n\r\n", body.find(mark)), body.rfind(b"\r\n" + mark + b"--")
    if not 0 <= start < end:
        raise InterruptedRequestError("The PACS broke off in the middle of an image.")
    return body[start + 4 : end]
