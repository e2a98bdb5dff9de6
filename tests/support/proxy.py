"""An HTTP proxy on 127.0.0.1 in front of a test store. It counts, delays and breaks requests."""

import contextlib
import http.client
import importlib
import re
import threading
import time
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from tests.support.stores import environment

CUT_SHORT = "the connection breaks half-way through the answer"
ANSWER_LOST = "the store acts, but its answer never arrives"
UNREAD = "the store stops reading the request, and never answers"
GARBLED = "a bit of the request's body flips on the way"
_BLOCK_BYTES = 1 << 20
_CODES = {403: "AccessDenied", 404: "NoSuchUpload", 503: "SlowDown"}


@dataclass
class Request:
    method: str
    path: str
    sent: int
    headers: Message
    received: int = 0

    @property
    def ranged(self):
        return "Range" in self.headers

    @property
    def uploads_data(self):
        # These two requests carry only a description of the object.
        describes = self.method == "POST" and re.search("uploadId=|=resumable", self.path)
        return self.sent > 0 and "data" in self.path and not describes


class Proxy(ThreadingHTTPServer):
    """`fault(request)` may block, and may give a status to answer with or a fault from above."""

    request_queue_size = 256

    def __init__(self, bucket):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.bucket, self.requests = bucket, []
        self.delay, self.fault = 0.0, lambda request: None
        self.environment = environment(bucket.scheme, self.server_port)
        if bucket.scheme == "gs":
            # Unlike an emulator, which is sent only a few requests at a time, the proxy takes many.
            self.environment["FSSPEC_GS_ENDPOINT_URL"] = self.environment["STORAGE_EMULATOR_HOST"]
        self.closing = threading.Event()
        # The Cloud Storage emulator serves one request at a time and drops a longer queue.
        self.turns = threading.Semaphore(4 if bucket.scheme == "gs" else 64)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients that are killed or give up just go away."""

    def fail(self, wanted, outcome, times=1, after=0):
        """Lets `after` of the wanted requests pass, and then breaks `times` of them."""
        seen, lock = [], threading.Lock()

        def fault(request):
            with lock:
                if wanted(request):
                    seen.append(request)
                    return outcome if after < len(seen) <= after + times else None
            return None

        self.fault = fault
        return seen

    @contextlib.contextmanager
    def holding(self, wanted, after):
        """Lets `after` of the wanted requests pass, and drops the next ones once the block ends.

        Gives a function that waits until one is held.
        """
        reached, released = threading.Event(), threading.Event()
        self.fail(wanted, 503, times=1 << 30, after=after)
        choose = self.fault

        def hold(request):
            if status := choose(request):
                reached.set()
                released.wait()
            return status

        def wait():
            assert reached.wait(120), "the request never came"

        self.fault = hold
        try:
            yield wait
        finally:
            self.fault = lambda request: None
            released.set()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _relay(self):
        size = int(self.headers.get("Content-Length", 0))
        request = Request(self.command, unquote(self.path), size, self.headers)
        if "uploadType=multipart" in self.path:
            # Cloud Storage takes the object's name in the body. Tests look for it in the path.
            opening = re.match(rb'(--.*?)\r.*?"name": "(.*?)".*?\r\n\r\n', self.rfile.peek(1), re.S)
            if opening:
                request.path += f"&name={opening[2].decode()}"
                request.sent -= len(opening[0] + b"\r\n" + opening[1] + b"--")
        self.server.requests.append(request)
        time.sleep(self.server.delay)
        fault = self.server.fault(request)
        if fault == UNREAD:
            self.server.closing.wait()
            raise ConnectionError
        if isinstance(fault, int):
            self.rfile.read(size)
            body = f"<Error><Code>{_CODES.get(fault)}</Code><Message>Made up</Message></Error>"
            self._begin_answer(fault, [("Content-Length", len(body))])
            self.wfile.write(b"" if self.command == "HEAD" else body.encode())
            return
        store = http.client.HTTPConnection("127.0.0.1", self.server.bucket.port)
        with self.server.turns, contextlib.closing(store):
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            body = self._body(size, fault == GARBLED) if size else None
            store.request(self.command, self.path, body, headers)
            self._answer(request, store.getresponse(), fault)

    def _body(self, size, garbled):
        for start in range(0, size, _BLOCK_BYTES):
            wanted = min(_BLOCK_BYTES, size - start)
            block = self.rfile.read(wanted)
            if len(block) < wanted:
                raise ConnectionError
            yield _with_a_bit_flipped(block) if garbled else block

    def _answer(self, request, answer, fault):
        self.close_connection |= fault in (ANSWER_LOST, CUT_SHORT)
        if fault == ANSWER_LOST:
            return
        self._begin_answer(answer.status, answer.getheaders())
        if fault == CUT_SHORT:
            self.wfile.write(answer.read(answer.length // 2))
            return
        while block := answer.read(_BLOCK_BYTES):
            request.received += len(block)
            self.wfile.write(block)

    def _begin_answer(self, status, headers):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() != "connection":
                self.send_header(name, value)
        self.end_headers()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay


def _with_a_bit_flipped(block):
    changed = bytearray(block)
    changed[len(block) // 2] ^= 1
    return changed


@pytest.fixture
def proxy(bucket, monkeypatch):
    """Our client goes through it to `bucket`, and hardly waits between attempts."""
    # fsspec reads the environment once, and must not keep this proxy's address for later tests.
    importlib.import_module("fsspec")
    monkeypatch.setattr("reshard.storage.retry.FIRST_DELAY_SECONDS", 0.0005)
    with Proxy(bucket) as running:
        for name, value in running.environment.items():
            monkeypatch.setenv(name, value)
        yield running
