"""Trying again, until there is an answer or the patience is spent."""

import contextlib
import itertools
import math
import queue
import random
import secrets
import threading
import time
from collections.abc import Callable, Generator
from typing import Any

import grpc

from ._config import Config
from ._errors import ConfigError, OutcomeUnknown, Refused, StaleWarning, Unavailable, warn
from ._route import PROBE_INTERVAL, Route
from ._wire import Fields, encode

MAX_REQUEST_BYTES = 2 << 20
# Longer than a controller waits for a quorum or for a commit.
TRY_TIMEOUT = 8.0
# A leader that hangs is replaced long before its connection fails. So once a call has waited this
# long, the other controllers are asked whether one of them leads.
PROBE_AFTER = 0.4
TRANSIENT = {"UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED", "UNKNOWN", "INTERNAL"}
RETRY_AFTER_HEADER = "rackem-retry-after-ms"


class Tries:
    """The tries of one call."""

    def __init__(self, route: Route, patience: float) -> None:
        self.route, self.patience = route, patience
        self.start = time.monotonic()
        self.untrusted: set[str] = set()
        # Whether an earlier try may have taken effect.
        self.in_doubt = False

    def answered(self, address: str, answer: threading.Event) -> bool:
        """Waits for a try. If it is given up, the next one is due."""
        start, moves = time.monotonic(), self.route.moves
        while not answer.wait(PROBE_INTERVAL):
            waited = time.monotonic() - start
            if waited >= PROBE_AFTER:
                self.route.probe()
            if self.route.moves != moves and self.route.current != address:
                self.pause("the leader has changed")
                return False
            if waited >= TRY_TIMEOUT:
                self.route.steer(address, (), failed=True)
                self.pause(f"{address} did not answer")
                return False
        return True

    def failed(self, address: str, call: Any) -> None:
        """Raises, unless the same call may fare better later or elsewhere."""
        code, cause = call.code().name, call.details() or ""
        wait = dict(call.trailing_metadata() or ()).get(RETRY_AFTER_HEADER)
        if wait is not None:
            elapsed = time.monotonic() - self.start
            if elapsed < self.patience:
                # Many calls that wait for one allowance must not all come back at once.
                time.sleep(int(wait) / 1000 + min(elapsed / 4, 1) * random.SystemRandom().random())
                return
            if self.in_doubt or code in TRANSIENT:
                raise Unavailable(cause) from None
        if code not in TRANSIENT:
            raise Refused(code, cause) from None
        self.route.steer(address, call.trailing_metadata(), failed=True)
        if "CERTIFICATE_VERIFY_FAILED" in cause:
            self.untrusted.add(address)
            if len(self.untrusted) == len(self.route.addresses):
                fix = "get the cluster's ca.pem from an operator, and point `ca` at it"
                raise ConfigError(f"the client file's `ca` is not this cluster's: {cause}; {fix}") from None
        self.pause(cause)

    def pause(self, cause: str) -> None:
        self.in_doubt = True
        elapsed = time.monotonic() - self.start
        if elapsed >= self.patience:
            raise Unavailable(cause) from None
        # Short while an election may be under way, and longer in an outage.
        time.sleep(min(max(elapsed / 16, 0.02), 1) * random.SystemRandom().uniform(0.5, 1.5))


class Connection:
    def __init__(self, config: Config, patience: float) -> None:
        self.route, self.patience = Route(config), patience

    def call(self, method: str, request: bytes, patience: float) -> Any:
        """The request must be safe to repeat."""
        tries = Tries(self.route, patience)
        while True:
            address, done = self.route.current, threading.Event()
            call = self.route.start(address, method, request, TRY_TIMEOUT)
            try:
                call.add_done_callback(lambda _, done=done: done.set())
                if not tries.answered(address, done):
                    continue
                if call.code() == grpc.StatusCode.OK:
                    self.route.steer(address, call.initial_metadata(), failed=False)
                    return call.result()
                tries.failed(address, call)
            finally:
                call.cancel()

    def read(self, method: str, fields: Fields, patience: float | None = None) -> Any:
        """Takes a stale answer only if no other controller has a better one."""
        request = encode(method, fields)
        answer = self.call(method, request, self.patience if patience is None else patience)
        for _ in range(len(self.route.addresses) // 2):
            if answer.stale:
                self.route.steer(self.route.current, (), failed=True)
                with contextlib.suppress(Unavailable, Refused):
                    answer = self.call(method, request, 0)
        if answer.stale:
            warn("the controllers have no quorum, so this answer may be out of date", StaleWarning)
        return answer

    def change(self, method: str, request_id: str | None, fields: Fields) -> Any:
        request_id = request_id or secrets.token_hex(12)
        request = encode(method, {**fields, "request_id": request_id})
        if len(request) > MAX_REQUEST_BYTES:
            raise Refused("OUT_OF_RANGE", f"the request has {len(request)} bytes, and the limit is {MAX_REQUEST_BYTES}")
        try:
            return self.call(method, request, self.patience)
        except Unavailable as error:
            raise OutcomeUnknown(request_id, error.cause) from None

    def stream(
        self,
        method: str,
        fields: Callable[[], Fields],
        patience: float,
        deadline: float = math.inf,
        reply: Callable[[Any], Fields | None] | None = None,
    ) -> Generator[Any, None, None]:
        """A stream's messages. After a break it asks again, with what `fields` gives then.

        For a method that takes a stream too, `reply` gives what to send back for each message, if anything.
        """
        tries = Tries(self.route, patience)
        while (left := deadline - time.monotonic()) > 0:
            address, opened = self.route.current, threading.Event()
            first, replies = encode(method, fields()), queue.SimpleQueue[bytes | None]()
            request = itertools.chain([first], iter(replies.get, None)) if reply else first
            call = self.route.start(address, method, request, None if left == math.inf else left, True)
            try:
                threading.Thread(target=await_headers, args=(call, opened), daemon=True).start()
                if not tries.answered(address, opened):
                    continue
                for message in call:
                    if reply and (answer := reply(message)) is not None:
                        replies.put(encode(method, answer))
                    yield message
                    tries.start = math.inf
                return
            except grpc.RpcError:
                if time.monotonic() >= deadline:
                    break
                # A stream that has given something gets its patience anew, from the break.
                tries.start = min(tries.start, time.monotonic())
                tries.failed(address, call)
            finally:
                call.cancel()
                # gRPC reads the requests on a thread, which this lets go.
                replies.put(None)
        raise TimeoutError


def await_headers(call: Any, opened: threading.Event) -> None:
    """On a thread of its own, because gRPC cannot wait for them with a limit."""
    call.initial_metadata()
    opened.set()
