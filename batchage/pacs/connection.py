"""What DICOMweb and DIMSE have in common: three requests, and the ways in which they fail."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Literal, NamedTuple

from pydicom import Dataset

from batchage.errors import BatchageError
from batchage.pacs.address import Pacs

Level = Literal["STUDY", "SERIES", "IMAGE"]
# Attributes by keyword, with a backslash between values. In a query, "" asks for the value.
Attributes = dict[str, str]
Save = Callable[[str, bytes], None]  # takes a SOP Instance UID, and the whole file

UID_OF: Mapping[Level, str] = {
    "STUDY": "StudyInstanceUID",
    "SERIES": "SeriesInstanceUID",
    "IMAGE": "SOPInstanceUID",
}
_UID = re.compile(r"(?=.{1,64}\Z)[0-9]+(\.[0-9]+)*")


class Answer(NamedTuple):
    matches: list[Attributes]
    cut_off: bool = False  # the server said so; many do not


class Series(NamedTuple):
    study_uid: str
    series_uid: str


class RequestError(BatchageError):
    """This request failed, and others may succeed."""


class InterruptedRequestError(RequestError):
    """The server broke off, fell silent or was busy, so the request is worth another try."""

    def __init__(self, message: str = "The PACS broke off or did not answer in time.") -> None:
        super().__init__(message)


class AccessError(BatchageError):
    """The server does not let us in, or we do not trust it."""


class UnreachableError(AccessError):
    """Nothing answers, so the connection is worth another try."""


class Connection(ABC):
    """One connection, for one thread at a time. It opens when needed, also after a fault."""

    def __init__(self, pacs: Pacs) -> None:
        self.pacs = pacs

    @abstractmethod
    def find(self, level: Level, query: Attributes) -> Answer:
        """Each match has all the keywords of the query."""

    @abstractmethod
    def retrieve(self, series: Series, uids: Collection[str], save: Save) -> None:
        """Hand each of these instances to `save` once it has arrived whole."""

    @abstractmethod
    def store(self, dataset: Dataset) -> None:
        """Raises unless the server confirms that it has the object."""

    @abstractmethod
    def close(self) -> None: ...


def is_uid(text: str) -> bool:
    """Whether text from a server or a file is a UID, and so is safe in a path or URL."""
    return bool(_UID.fullmatch(text))
