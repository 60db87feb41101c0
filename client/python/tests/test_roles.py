"""Jobs with roles, steps in them, and sizes that change."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import PATIENCE, until

import rackem
from rackem import Role

UNTIL_GO = "while [ ! -e go ]; do sleep 0.1; done"


def test_roles_share_a_block_and_a_channel_and_are_read_apart(client):
    say = 'printf "$RACKEM_ROLE $RANK/$WORLD_SIZE $RACKEM_BLOCK $RACKEM_IMEX_CHANNEL $A$B"'
    roles = [
        Role("server", ["sh", "-c", f"{say}; touch up$RANK; sleep 600"], nodes=2, sidecar=True, env={"B": "s"}),
        Role("client", ["sh", "-c", f"{say}; {UNTIL_GO}"], gpus_per_node=0),
    ]
    job_id = client.submit(roles=roles, same_block=["server", "client"], env={"A": "a", "B": "b"})
    until(lambda: Path("up0").exists() and Path("up1").exists())

    step = client.exec(job_id, ["sh", "-c", "echo $RACKEM_ROLE $RANK $B$C; exit $RANK"], all=True, env={"C": "c"})
    assert (step.status, list(map(str, step.lines))) == (1, ["server 0 sc", "server 1 sc"])
    step = client.exec(job_id, ["sh", "-c", "echo $RACKEM_ROLE $B >&2"], role="CLIENT")
    assert [(line.role, line.stderr, line.text) for line in step.lines] == [("client", True, "client b")]
    assert "absent" in client.exec(job_id, ["/absent"], role="client").failure
    with pytest.raises(ValueError, match="it has server, client"):
        client.exec(job_id, ["true"], role="router")
    assert [client.signal(job_id, "CONT", role=role).tasks for role in ("server", "client", None)] == [2, 1, 3]

    Path("go").touch()
    job = client.wait(job_id)
    assert job.state == "completed"
    assert [(one.name, one.sidecar, one.shares_nodes, one.spec.nodes) for one in job.roles] == [
        ("server", True, False, 2),
        ("client", False, True, 1),
    ]
    assert [(node.role, node.rank) for node in job.nodes] == [("server", 0), ("server", 1), ("client", 0)]
    place = f"r1 {job.nodes[0].imex_channel}"
    assert [(line.role, line.rank, line.text) for line in client.logs(job_id)] == [
        ("server", 0, f"server 0/2 {place} as"),
        ("server", 1, f"server 1/2 {place} as"),
        ("client", 0, f"client 0/1 {place} ab"),
    ]
    assert [chunk.role for chunk in client.output(job_id, role="client")] == ["client"]
    assert [line.rank for line in client.logs(job_id, role="server", rank=1)] == [1]
    with pytest.raises(rackem.Refused):
        client.exec(job_id, ["true"])


def test_roles_make_the_request_that_a_file_makes(cluster, client):
    Path("job.toml").write_text(
        "command = ['true']\nhold = true\nno_mpi = true\nresize = 'live'\nrequeue_on_exit = [3, 4, 5, 9]\n"
        "same_block = ['a', 'b']\n[roles.a]\nnodes = '1-2'\nrestart = 'node'\nno_mpi = false\nenv = { A = 1 }\n"
        "[roles.b]\ncommand = ['false']\ngpus_per_node = 0\nsidecar = true\n"
    )
    job = int(cluster.rackem("submit", "--file", "job.toml", "--request-id", "file"))
    roles = [
        Role("a", nodes=(1, 2), restart="node", no_mpi=False, env={"A": "1"}),
        Role("b", ["false"], gpus_per_node=0, sidecar=True),
    ]
    options = {"hold": True, "no_mpi": True, "resize": "live", "requeue_on_exit": [9, 3, 4, 5], "request_id": "file"}
    # The controllers refuse a known id with any other body.
    assert client.submit(["true"], roles=roles, same_block=[["a", "b"]], **options) == job
    with pytest.raises(TypeError, match="time"):
        Role("a", time="1h")


def test_a_job_grows_and_a_rank_that_starts_again_has_lines_of_its_own(client):
    script = "printf 'rank %s' $RANK; sleep 600"
    job = client.submit(["sh", "-c", script], nodes=(1, 2), resize="live", time="1h", grace=1)

    def has_started(times):
        parts = client.job(job).parts
        return [(part.state, part.starts, part.extra) for part in parts] == [("running", times, True)]

    until(lambda: has_started(1) and list(client.logs(job, rank=1)))
    assert client.wait(client.submit(["true"], time="1h")).state == "completed"
    until(lambda: has_started(2) and len(list(client.logs(job, rank=1))) == 2)
    first, second = client.logs(job, rank=1)
    assert (first.text, second.text) == ("rank 1", "rank 1") and first.launch < second.launch
    assert [size.nodes for size in client.job(job).sizes][-3:] == [2, 1, 2]


def test_a_step_outlasts_the_leader(cluster, client):
    job = client.submit(["sleep", "600"])
    until(lambda: client.job(job).state == "running")
    leader = cluster.leader()
    with ThreadPoolExecutor() as pool:
        script = f"echo before; echo >> began; {UNTIL_GO}; echo after"
        running = pool.submit(client.exec, job, ["sh", "-c", script])
        try:
            until(Path("began").exists)
            cluster.rackem("dev", "kill", leader)
        finally:
            Path("go").touch()
        step = running.result(PATIENCE)
    cluster.rackem("dev", "restart", leader)
    cluster.leader()
    assert (step.status, list(map(str, step.lines)), Path("began").read_text()) == (0, ["before", "after"], "\n")
