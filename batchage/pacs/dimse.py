"""DIMSE: C-FIND, C-GET or C-MOVE, and C-STORE."""

import socket
import ssl
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from threading import Condition, Lock
from typing import Any

from pydicom import DataElement, Dataset, config, uid
from pydicom.datadict import dictionary_VR, keyword_dict
from pydicom.multival import MultiValue
from pynetdicom import AE, Association, _config, build_context, build_role, evt
from pynetdicom.presentation import PresentationContext
from pynetdicom.status import code_to_category

from batchage.archive.tags import text, value
from batchage.pacs.address import Pacs
from batchage.pacs.connection import (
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
from batchage.pacs.kinds import IMAGE_CLASSES, REPORT_CLASSES

_FIND, _MOVE, _GET = (f"1.2.840.10008.5.1.4.1.2.2.{n}" for n in (1, 2, 3))  # of the study root
_UNCOMPRESSED: list[str] = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
# Lossy ones come last, for servers that convert every image to the first that they know.
_SYNTAXES = [
    *_UNCOMPRESSED, uid.ExplicitVRBigEndian, uid.DeflatedExplicitVRLittleEndian, uid.RLELossless,
    uid.JPEGLosslessSV1, uid.JPEGLossless, uid.JPEGLSLossless, uid.JPEG2000Lossless,
    uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.JPEGLSNearLossless, uid.JPEG2000, uid.HTJ2K,
    uid.JPEGExtended12Bit, uid.JPEGBaseline8Bit,
]  # fmt: skip
_PDU_BYTES = 2**20
_SUCCESS, _DUPLICATE, _NOT_AUTHORISED = 0x0000, 0x0111, 0x0124
_OUT_OF_RESOURCES, _UNKNOWN_DESTINATION, _CANCELLED = 0xA700, 0xA801, 0xFE00
_PENDING = (0xFF00, 0xFF01)


class Inbox:
    """Takes the instances that have been asked for, and no others. Connections share it."""

    def __init__(self) -> None:
        self._expected: dict[str, Save] = {}
        self._disk_error: OSError | None = None
        self._listener: AE | None = None
        self._lock, self._turn = Lock(), Condition()

    @contextmanager
    def expecting(self, uids: Collection[str], save: Save) -> Iterator[None]:
        with self._turn:
            # Anonymisers can give images of two studies one UID, and each must reach its own.
            self._turn.wait_for(lambda: self._expected.keys().isdisjoint(uids))
            self._expected.update(dict.fromkeys(uids, save))
        try:
            yield
        finally:
            with self._turn:
                for name in uids:
                    self._expected.pop(name, None)
                self._turn.notify_all()
            if self._disk_error:
                raise self._disk_error

    def take(self, event: evt.Event) -> int:
        request: Any = event.request
        name = str(request.AffectedSOPInstanceUID)
        save = self._expected.get(name)
        if save is None:
            return _NOT_AUTHORISED
        try:
            save(name, event.encoded_dataset())
        except OSError as error:
            self._disk_error = error
            return _OUT_OF_RESOURCES
        return _SUCCESS

    def listen(self, pacs: Pacs, interface: str) -> None:
        """Open the port for C-MOVE, unless it is open."""
        with self._lock:
            if self._listener or not pacs.move_port:
                return
            listener = _application(pacs)
            listener.require_called_aet = True
            listener.maximum_associations = 4 * pacs.connections + 10
            listener.add_supported_context("1.2.840.10008.1.1")  # C-ECHO, as some servers send
            for sop_class in IMAGE_CLASSES:
                listener.add_supported_context(sop_class, _SYNTAXES)
            handlers: list[Any] = [
                (evt.EVT_CONN_OPEN, _tune_socket),
                (evt.EVT_REQUESTED, _prefer_as_stored),
                (evt.EVT_C_STORE, self.take),
            ]
            try:
                listener.start_server((interface, pacs.move_port), False, evt_handlers=handlers)
            except OSError as error:
                raise AccessError(
                    f"Port {pacs.move_port} cannot be opened: {error.strerror}."
                ) from None
            self._listener = listener

    def close(self) -> None:
        if self._listener:
            self._listener.shutdown()


class DimseConnection(Connection):
    def __init__(self, pacs: Pacs, inbox: Inbox, storing: bool) -> None:
        super().__init__(pacs)
        self._inbox, self._storing = inbox, storing
        self._association: Association | None = None

    def find(self, level: Level, query: Attributes) -> Answer:
        matches, status, unreadable = [], None, False
        with self._using(_FIND, "queries (C-FIND)", RequestError) as association:
            for response, match in association.send_c_find(_identifier(level, query), _FIND):
                status = response.get("Status")
                if match is not None:
                    matches.append({keyword: _text(match, keyword) for keyword in query})
                unreadable |= match is None and status in _PENDING
        if status is None:
            raise self._broke_off()
        if unreadable:
            raise RequestError("The PACS's answer to a query holds a match that cannot be read.")
        if status == _SUCCESS:
            return Answer(matches)
        if matches or status == _CANCELLED or status & 0xFF00 == _OUT_OF_RESOURCES:
            return Answer(matches, cut_off=True)
        raise RequestError(f"The PACS refused the query (status {status:04X}).")

    def retrieve(self, series: Series, uids: Collection[str], save: Save) -> None:
        keys = {
            "StudyInstanceUID": series.study_uid,
            "SeriesInstanceUID": series.series_uid,
            "SOPInstanceUID": "\\".join(uids),
        }
        identifier, moving = _identifier("IMAGE", keys), bool(self.pacs.move_port)
        service = (_MOVE, "C-MOVE") if moving else (_GET, "C-GET; try --move-port")
        with self._using(*service) as association, self._inbox.expecting(uids, save):
            if moving:
                # Only on the interface that leads to the PACS.
                self._inbox.listen(self.pacs, association.requestor.address)
                responses = association.send_c_move(identifier, self.pacs.aet, _MOVE)
            else:
                responses = association.send_c_get(identifier, _GET)
            *_, status = (response.get("Status") for response, _ in responses)
        if status is None:
            raise self._broke_off()
        if status == _UNKNOWN_DESTINATION:
            raise AccessError(f"The PACS does not know {self.pacs.aet} as a C-MOVE destination.")
        if status != _SUCCESS:
            hint = f" It must know {self.pacs.aet} at port {self.pacs.move_port}." * moving
            raise RequestError(f"The PACS did not send the image (status {status:04X}).{hint}")

    def store(self, dataset: Dataset) -> None:
        kind = dataset.SOPClassUID
        with self._using(kind, kind.name, RequestError) as association:
            status = association.send_c_store(dataset).get("Status")
        if status is None:
            raise self._broke_off()
        if status != _DUPLICATE and code_to_category(status) not in ("Success", "Warning"):
            raise RequestError(f"The PACS refused the object (status {status:04X}).")

    def close(self) -> None:
        if self._association and self._association.is_established:
            self._association.release()

    def _broke_off(self) -> InterruptedRequestError:
        if self._association:
            self._association.abort()
        self._association = None
        return InterruptedRequestError()

    @contextmanager
    def _using(
        self, sop_class: str, name: str, refusal: type[Exception] = AccessError
    ) -> Iterator[Association]:
        if not (self._association and self._association.is_established):
            self._association = self._associate()
        if all(c.abstract_syntax != sop_class for c in self._association.accepted_contexts):
            raise refusal(f"The PACS does not offer {self.pacs.aet} {name}.")
        try:
            yield self._association
        except RuntimeError:  # pynetdicom's word for an association that has just ended
            raise self._broke_off() from None
        except KeyboardInterrupt:
            self._association.abort()
            raise

    def _associate(self) -> Association:
        pacs, host = self.pacs, self.pacs.url.hostname or ""
        getting = not (self._storing or pacs.move_port)
        opened: list[evt.Event] = []
        try:
            association = _application(pacs).associate(
                host,
                pacs.url.port or 0,
                self._contexts(),
                pacs.called_aet,
                _PDU_BYTES,
                [build_role(kind, scp_role=True) for kind in IMAGE_CLASSES] if getting else None,
                tls_args=(_tls_context(pacs), host) if pacs.uses_tls else None,
                evt_handlers=[
                    (evt.EVT_CONN_OPEN, _tune_socket),
                    (evt.EVT_CONN_OPEN, opened.append),
                    (evt.EVT_C_STORE, self._inbox.take),
                ],
            )
        except socket.gaierror:
            raise UnreachableError(f"The host {host} is not known.") from None
        if association.is_established:
            _keep_responses(association)
            return association
        reply = association.acceptor.primitive
        if reply and reply.result:
            raise (UnreachableError if reply.result == 2 else AccessError)(  # 2 is "for now"
                f"The PACS {pacs.called_aet} refused our AE title {pacs.aet} ({reply.reason_str}). "
                "Check both titles, and have ours registered or give another with --aet."
            )
        if reply:
            raise AccessError(f"The PACS offers {pacs.aet} none of the services that it needs.")
        tls = ", or TLS failed (see --ca and --certificate)" * pacs.uses_tls
        fault = "did not answer as a PACS does" if opened else "cannot be reached"
        raise UnreachableError(f"{host}:{pacs.url.port} {fault}{tls}.")

    def _contexts(self) -> list[PresentationContext]:
        if self._storing:
            return [build_context(kind, _UNCOMPRESSED) for kind in (_FIND, *REPORT_CLASSES)]
        if self.pacs.move_port:
            return [build_context(kind, _UNCOMPRESSED) for kind in (_FIND, _MOVE)]
        # With a context for each syntax, the server can send every image as it is stored.
        images = [build_context(kind, syntax) for kind in IMAGE_CLASSES for syntax in _SYNTAXES]
        return [build_context(kind, _UNCOMPRESSED) for kind in (_FIND, _GET)] + images


def _application(pacs: Pacs) -> AE:
    # pynetdicom would write patients' ids to the log of a program that calls us.
    _config.LOG_HANDLER_LEVEL = "none"
    _config.LOG_REQUEST_IDENTIFIERS = _config.LOG_RESPONSE_IDENTIFIERS = False
    entity = AE(pacs.aet)
    entity.maximum_pdu_size = _PDU_BYTES
    entity.connection_timeout = entity.acse_timeout = pacs.timeout
    entity.dimse_timeout = entity.network_timeout = pacs.timeout
    return entity


def _tls_context(pacs: Pacs) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=pacs.ca)
        if pacs.certificate:
            context.load_cert_chain(pacs.certificate)
    except ssl.SSLError:
        raise AccessError("--ca takes a PEM file, and --certificate one with its key.") from None
    return context


def _tune_socket(event: evt.Event) -> None:
    """pynetdicom reads 4 kB at a time, and waits for ever for the rest of a packet."""
    transport: Any = event.assoc.dul.socket
    line = transport.socket
    line.settimeout(event.assoc.network_timeout)
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def receive(count: int) -> bytearray:
        # Many servers hold a message's end back until its start is acknowledged, 40 ms later.
        with suppress(AttributeError):  # Linux only
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        content = bytearray()
        while len(content) < count and (block := line.recv(min(count - len(content), _PDU_BYTES))):
            content += block
        return content

    transport.recv = receive


def _keep_responses(association: Association) -> None:
    """pynetdicom's idle loop can take, and drop, the answer to a request that follows another."""
    messages: Any = association.dimse
    get = messages.get_msg
    messages.get_msg = lambda block=False: get(True) if block else (None, None)


def _prefer_as_stored(event: evt.Event) -> None:
    """A sender names the stored syntax first, whereas pynetdicom would go by our own order."""
    request: Any = event.assoc.requestor.primitive
    proposed = request.presentation_context_definition_list
    for context in proposed:
        known = [syntax for syntax in context.transfer_syntax if syntax in _SYNTAXES]
        context.transfer_syntax = known[:1] or context.transfer_syntax


def _identifier(level: Level, query: Attributes) -> Dataset:
    identifier = Dataset()
    if not all(map(str.isascii, query.values())):
        identifier.SpecificCharacterSet = "ISO_IR 192"
    identifier.QueryRetrieveLevel = level
    for keyword, wanted in query.items():
        tag = keyword_dict[keyword]
        identifier.add(
            DataElement(tag, dictionary_VR(tag), wanted or None, validation_mode=config.IGNORE)
        )
    return identifier


def _text(match: Dataset, keyword: str) -> str:
    found = text(match, keyword) or value(match, keyword)  # the first is quicker
    values = found if isinstance(found, MultiValue) else [found]
    return "\\".join(str(v).strip() for v in values if v is not None)
