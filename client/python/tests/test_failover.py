"""Calls while controllers die or hang."""

import dataclasses
import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import PATIENCE, until

import rackem


def test_submits_a_watch_and_logs_go_through_a_leader_kill(cluster, client):
    script = "seq 1 500; printf hal; while [ ! -e go ]; do sleep 0.1; done; echo f; seq 501 1000"
    job = client.submit(["sh", "-c", script], nodes=2)
    leader, changes, lines = cluster.leader(), client.watch(job), client.logs(job, follow=True)
    states = [next(one for one in changes if one.state == "running")]
    read = list(itertools.islice(lines, 1000))
    ids, enough = {}, threading.Event()

    def submit(thread):
        for name in itertools.takewhile(lambda _: not enough.is_set(), (f"{thread}-{n}" for n in itertools.count())):
            ids[name] = client.submit(["true"], name=name, hold=True, inherit_env=False)

    with ThreadPoolExecutor() as pool:
        threads = [pool.submit(submit, thread) for thread in range(4)]
        try:
            until(lambda: len(ids) > 8)
            os.kill(cluster.controllers()[leader]["pid"], signal.SIGKILL)
            before = len(ids)
            until(lambda: len(ids) > before + 12 or any(thread.done() for thread in threads))
        finally:
            enough.set()
        for thread in threads:
            thread.result()
    assert client.cluster().leader != leader
    assert sorted((one.name, one.id) for one in client.jobs() if one.held) == sorted(ids.items())

    Path("go").touch()
    read += lines
    states += changes
    for rank in 0, 1:
        expected = [*map(str, range(1, 501)), "half", *map(str, range(501, 1001))]
        assert [line.text for line in read if line.rank == rank] == expected
    assert (states[-1].state, states[-1].attempt) == ("completed", 1)
    assert all(one != other for one, other in itertools.pairwise(states))
    cluster.rackem("dev", "restart", leader)


def test_a_hung_leader_is_left(cluster, client, monkeypatch):
    # With no pings and no limit on a try, only the probe can save this client's call.
    monkeypatch.setattr("rackem._connection.TRY_TIMEOUT", PATIENCE)
    options = [option for option in rackem._route.OPTIONS if "keepalive" not in option[0] and "ping" not in option[0]]
    leader, job = cluster.leader(), client.submit(["true"], hold=True)
    changes, pid = client.watch(job), cluster.controllers()[leader]["pid"]
    next(changes)
    client.update(job, comment="before")
    assert "before" in (one.spec.comment for one in changes)
    with monkeypatch.context() as patch, rackem.Client(retry_for=PATIENCE / 2) as unpinged:
        patch.setattr("rackem._route.OPTIONS", options)
        unpinged.job(job), unpinged.job(job)
        patch.undo()
        os.kill(pid, signal.SIGSTOP)
        try:
            unpinged.update(job, comment="after")
            assert "after" in (one.spec.comment for one in changes)
        finally:
            os.kill(pid, signal.SIGCONT)


def test_without_a_quorum_reads_are_stale_and_changes_unknown(cluster, client):
    leader, job = cluster.leader(), client.submit(["true"], hold=True)
    others = [name for name in cluster.controllers() if name != leader]
    alone = dataclasses.replace(rackem.Config.load(cluster.file), endpoints=[cluster.controllers()[leader]["grpc"]])
    for name in others:
        cluster.rackem("dev", "kill", name)
    try:
        with rackem.Client(retry_for=0.2, config=alone) as hasty, pytest.raises(rackem.OutcomeUnknown) as unknown:
            hasty.submit(["true"], name="unsure", hold=True)
        with pytest.warns(rackem.StaleWarning) as warned:
            assert client.job(job).held
        assert warned[0].filename == __file__
        dead = dataclasses.replace(alone, endpoints=[cluster.controllers()[others[0]]["grpc"]])
        with rackem.Client(dead, retry_for=0) as hasty, pytest.raises(rackem.Unavailable):
            hasty.nodes()
    finally:
        for name in others:
            cluster.rackem("dev", "restart", name)
    assert unknown.value.request_id in str(unknown.value)
    again = client.submit(["true"], name="unsure", hold=True, request_id=unknown.value.request_id)
    assert [one.id for one in client.jobs() if one.name == "unsure"] == [again]
