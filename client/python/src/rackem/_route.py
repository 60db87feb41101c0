"""The channels to the controllers, and which of them to try."""

import re
import ssl
import threading
import time
from collections.abc import Iterator
from typing import Any

import grpc

from ._config import Config, present_token, read_text
from ._errors import ConfigError, Error
from ._wire import METHODS

LEADER_HEADER = "rackem-leader"
PROBE_INTERVAL = 0.1
PROBE_TIMEOUT = 3.0
OPTIONS = (
    # The cluster's CA gives this name to nothing else, so a controller is recognised at any address.
    ("grpc.ssl_target_name_override", "controller.rackem"),
    ("grpc.max_receive_message_length", 64 << 20),
    # Pings find a hung or vanished controller while a call or a stream waits on it.
    ("grpc.keepalive_time_ms", 1000),
    ("grpc.keepalive_timeout_ms", 2000),
    ("grpc.http2.ping_timeout_ms", 2000),
    ("grpc.http2.max_pings_without_data", 0),
    # Despite its name, the first is how long connecting may take.
    ("grpc.min_reconnect_backoff_ms", 3000),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    # A proxy that is set for downloads does not lead to the controllers.
    ("grpc.enable_http_proxy", 0),
)


def bare(endpoint: str) -> str:
    address = endpoint.strip().removeprefix("https://").rstrip("/")
    found = re.fullmatch(r"(?:[\w.-]+|\[[0-9a-fA-F:.]+\]):(\d{1,5})", address, re.ASCII)
    if not found or int(found[1]) > 65535:
        raise ConfigError(f"{endpoint[:80]!r} is not a controller's address; write host:port")
    return address


class Route:
    """Threads share one. No method waits for the network."""

    def __init__(self, config: Config) -> None:
        if isinstance(config.endpoints, str) or not config.endpoints:
            raise ConfigError("`endpoints` must be a list of at least one host:port")
        self.addresses = tuple(dict.fromkeys(map(bare, config.endpoints)))
        token, ca = config.token.strip(), read_text(config.ca)
        if not (token.isascii() and token.isprintable()):
            raise ConfigError("the token has characters that no token has")
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=ca.encode("ascii", "ignore").decode())
        except (ssl.SSLError, ValueError):
            raise ConfigError(f"{config.ca} is not a certificate in PEM form") from None
        self.current = self.addresses[0]
        # Counts the times that a probe has moved `current`.
        self.moves = 0
        self._token = token
        self._credentials = grpc.ssl_channel_credentials(ca.encode())
        self._lock = threading.RLock()
        self._closed = False
        self._channels: dict[str, grpc.Channel] = {}
        self._probes: dict[str, Any] = {}
        self._probed_at = -PROBE_TIMEOUT
        # The epoch and term of the latest leader that a probe has found.
        self._found = (0, 0)

    def start(
        self, address: str, method: str, request: bytes | Iterator[bytes], timeout: float | None, stream: bool = False
    ) -> Any:
        """Begins a call, and gives its future or its stream."""
        with self._lock:
            if self._closed:
                raise Error("the client is closed")
            if address not in self._channels:
                self._channels[address] = grpc.secure_channel(f"dns:///{address}", self._credentials, OPTIONS)
            channel: Any = self._channels[address]
            names = (f"/rackem.v1.Scheduler/{method}", None, METHODS[method][1].FromString)
            if not isinstance(request, bytes):
                begin = channel.stream_stream(*names)
            else:
                begin = channel.unary_stream(*names) if stream else channel.unary_unary(*names).future
            metadata = (("authorization", f"Bearer {present_token(self._token)}"),)
            return begin(request, timeout=timeout, metadata=metadata)

    def steer(self, address: str, metadata: Any, failed: bool) -> None:
        """Goes to the leader that an answer names, if that is one of ours; else, if the call failed, to the next."""
        leader = dict(metadata or ()).get(LEADER_HEADER)
        with self._lock:
            # Many calls that fail on one controller move on once.
            if self.current != address:
                return
            if leader in self.addresses:
                self.current = leader
            elif failed:
                self.current = self.addresses[(self.addresses.index(address) + 1) % len(self.addresses)]

    def probe(self) -> None:
        """Asks the other controllers whether one leads, and acts on their answers to the last round."""
        with self._lock:
            since = time.monotonic() - self._probed_at
            if since < PROBE_INTERVAL:
                return
            self._probed_at += since
            for address in self.addresses:
                probe = self._probes.get(address)
                if probe is not None and not probe.done():
                    continue
                self._probes.pop(address, None)
                if probe is not None and since < PROBE_TIMEOUT and probe.code() == grpc.StatusCode.OK:
                    answer = probe.result()
                    if answer.leads and (answer.epoch, answer.term) >= self._found and address != self.current:
                        self._found, self.current, self.moves = (answer.epoch, answer.term), address, self.moves + 1
                if address != self.current:
                    self._probes[address] = self.start(address, "ProbeLeader", b"", PROBE_TIMEOUT)

    def close(self) -> None:
        with self._lock:
            self._closed, channels, self._channels = True, self._channels, {}
        for channel in channels.values():
            channel.close()
