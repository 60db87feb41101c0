"""Submitting to controllers of feature level 2, which drop the fields that they do not know."""

from types import SimpleNamespace

import pytest

import rackem


def client_of_level(level):
    """Its controller says nothing of the level in a probe, and takes every job."""
    client = rackem.Client.__new__(rackem.Client)
    client._connection = SimpleNamespace(
        patience=0,
        call=lambda *_: SimpleNamespace(feature_level=0),
        read=lambda *_: SimpleNamespace(feature_level=level),
        change=lambda *_: SimpleNamespace(job_id=1, warnings=[]),
    )
    return client


@pytest.mark.parametrize(
    ("options", "what"),
    [
        ({"roles": [rackem.Role("a")]}, "a job with roles"),
        ({"nodes": (1, 2)}, "a range of sizes"),
        ({"restart": "node"}, "`restart`"),
        ({"requeue_on_exit": [3]}, "`requeue_on_exit`"),
        ({"constraint": "ib"}, "`constraint`"),
        ({"cpu_bind": "cores"}, "`cpu_bind`"),
        ({"container_image": "/a.sqsh", "container_save": "/b.sqsh"}, "`container_save`"),
    ],
)
def test_what_would_be_dropped_is_refused(options, what):
    with pytest.raises(rackem.Refused, match=f"{what} needs feature level 3, and the cluster is at 2"):
        client_of_level(2).submit(["true"], **options)
    assert client_of_level(3).submit(["true"], **options) == 1


def test_what_loses_nothing_is_sent():
    options = {"nodes": 2, "restart": "gang", "no_mpi": True, "comment": "x", "container_env": "A"}
    assert client_of_level(2).submit(["true"], container_image="/a.sqsh", **options) == 1
