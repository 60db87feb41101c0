"""What one call does between its tries."""

from types import SimpleNamespace

import grpc
import pytest

import rackem
from rackem import _connection

SHED = SimpleNamespace(
    code=lambda: grpc.StatusCode.UNAVAILABLE,
    details=lambda: "busy",
    trailing_metadata=lambda: [("rackem-retry-after-ms", "300")],
)


def test_a_call_that_is_shed_waits_for_as_long_as_its_patience_lasts(monkeypatch):
    waits = []
    monkeypatch.setattr(_connection.time, "sleep", waits.append)
    route = SimpleNamespace(steer=lambda *_, **__: pytest.fail("another controller would do no better"))
    _connection.Tries(route, patience=3600).failed("c1", SHED)
    [wait] = waits
    assert 0.3 <= wait <= 1.3
    with pytest.raises(rackem.Unavailable, match="busy"):
        _connection.Tries(route, patience=0).failed("c1", SHED)
