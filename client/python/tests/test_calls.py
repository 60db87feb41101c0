"""Each call, on a healthy cluster."""

import contextlib
import dataclasses
import importlib.metadata
import inspect
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest
from conftest import PATIENCE

import rackem

ROOT = Path(__file__).parents[3]


def test_the_example_and_the_manual_run(client, cluster):
    printed = subprocess.check_output([sys.executable, ROOT / "client/python/examples/gang.py"], text=True)
    assert "rank 1: block r1, channel" in printed and printed.endswith(" completed\n")
    manual = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/researcher/sdks.md").read_text(), re.DOTALL))
    Path("train.py").write_text("print('trained')")
    Path("serve.py").write_text("import time; time.sleep(600)")
    Path("ask.py").write_text("print('asked')")
    Path("torchrun").symlink_to(sys.executable)
    variables = {**os.environ, "PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    printed = subprocess.check_output([sys.executable, "-c", manual], text=True, env=variables)
    assert printed.count("trained") == 2 and "completed 0" in printed and "client 0 asked" in printed
    assert importlib.metadata.version("rackem") == cluster.rackem("--version").split()[1]
    assert (Path(rackem.__file__).parent / "py.typed").exists()


@pytest.mark.parametrize("command", ["submit", "update", "signal", "logs"])
def test_every_option_is_a_keyword(cluster, command):
    flags = re.findall(r"^ +(?:-\w, )?--([a-z-]+)(?: <\S+>)?(?:$|  )", cluster.rackem(command, "-h"), re.MULTILINE)
    options = {flag.replace("-", "_") for flag in flags} - {"help", "json", "retry_for", "label", "file"}
    assert options and options <= set(inspect.signature(getattr(rackem.Client, command)).parameters)


@pytest.mark.filterwarnings("ignore::rackem.RackemWarning")
def test_keywords_make_the_request_that_the_options_make(cluster, client):
    first = client.submit(["true"], hold=True)
    common = {
        "nodes": 2, "segment": 1, "consolidate_segments": True, "exclusive": "topo", "nodelist": "r1t[01-02]",
        "imex_per_segment": True, "account": "lab", "tasks_per_node": 2, "gpus_per_node": 2, "cpus_per_node": 1,
        "mem": "0.1G", "bandwidth": 1.5, "time": "1-2:03", "min_runtime": "1h30m", "signal": "usr1@90",
        "grace": "5s", "fence_after": "10m", "priority": -3, "requeue_on": "failure,stall", "max_attempts": 4,
        "start_timeout": "7m", "stall_timeout": "8m", "array": "1-3%2", "dependency": f"afterok:{first}",
        "comment": "é", "name": "all", "chdir": "/tmp", "output": "%j.out", "container_image": "/image.sqsh",
        "container_mounts": "/a:/b,/c", "container_workdir": "/w", "container_name": "box", "container_env": "A,B",
        "container_mount_home": True, "container_remap_root": True, "container_readonly": True,
    }  # fmt: skip
    rest = [{"spread_segments": True, "segment": 1, "no_requeue": True, "exclude": "r1t02"}, {"spares": 1}]
    rest += [
        {"nodes": "1-2", "resize": "live", "restart": "node", "requeue_on_exit": "3,10-12", "no_requeue_on_exit": 4},
        {"spares": 1, "run_on_spares": True},
        {"notify": "end,FAIL,time_limit_90", "mail_user": "ada@example.org"},
    ]
    for n, options in enumerate([common, *rest]):
        options = {"nodes": 1, **options, "hold": True, "request_id": f"same-{n}"}
        flags = [
            f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}") for key, value in options.items()
        ]
        job = int(cluster.rackem("submit", *flags, "--env=A=b", "--", "true"))
        # The controllers refuse a known id with any other body.
        assert client.submit(["true"], env={"A": "b"}, **options) == job
    with pytest.raises(rackem.Refused, match="a different request"):
        client.submit(["false"], request_id="same-1")


def test_features_and_a_gpu_type_are_asked_for(client):
    assert {(node.features, node.gpu_type) for node in client.nodes()} == {((), "nvidia_gb200")}
    with pytest.raises(rackem.Refused, match="no node has the features a&b and GPUs of type gb200"):
        client.submit(["true"], constraint="a,b", gpu_type="GB200")


def test_a_job_inherits_and_its_result_is_plain(client, monkeypatch):
    monkeypatch.setenv("INHERITED", "yes")
    script = r"echo $INHERITED $GIVEN $(pwd); printf 'a\r\nb\rc\377'; exit 3"
    job = client.wait(client.submit(["sh", "-c", script], env={"GIVEN": "too"}, time=timedelta(hours=1)))
    assert (job.name, job.state, job.exit_code, job.attempts[0].outcome) == ("sh", "failed", 3, "failed")
    assert (job.spec.time_limit, job.spec.segment, job.nodes[0].gpus) == (timedelta(hours=1), None, (0, 1, 2, 3))
    assert job.submitted_at <= job.ended_at < datetime.now(timezone.utc) + timedelta(hours=1)
    assert client.wait(job.id, timeout=0) == job
    assert list(map(str, client.logs(job.id))) == [f"yes too {Path.cwd()}", "a", "b", "c\ufffd"]
    assert b"".join(chunk.data for chunk in client.output(job.id)).endswith(b"a\r\nb\rc\xff")
    bare = client.submit(["/bin/sh", "-c", "printf $RANK$INHERITED"], nodes=2, inherit_env=False)
    client.wait(bare)
    assert list(map(str, client.logs(bare))) == ["0", "1"]
    assert list(map(str, client.logs(bare, rank=1))) == ["1"]
    assert [chunk.data for chunk in client.output(job.id, tail=1)] == [b"b\rc\xff"]
    assert list(client.output(bare, tail=0)) == []
    with pytest.warns(rackem.RackemWarning, match="no node has output of a stall hook"):
        assert list(client.logs(bare, stall_hook=True)) == []


def test_a_job_is_held_updated_signalled_requeued_and_cancelled(client):
    script = "trap 'echo caught' USR1; echo attempt $RACKEM_ATTEMPT; while :; do sleep 0.1; done"
    job = client.submit(["sh", "-c", script], begin=datetime.now(timezone.utc) + timedelta(days=1))
    client.hold(job)
    client.update(job, begin="+2h", time=0)
    client.update(job, name="renamed", begin="now", time="2h")
    assert (client.job(job).name, client.job(job).spec.time_limit) == ("renamed", timedelta(hours=2))
    assert "held" in client.why(job).reason
    with pytest.raises(TimeoutError, match=f"job {job} has not finished"):
        client.wait(job, timeout=0.1)
    client.release(job)
    lines = client.logs(job, follow=True)
    assert next(lines).text == "attempt 1"
    next(one for one in client.watch(job) if one.state == "running")
    assert client.signal(job, signal.SIGUSR1).tasks == 1
    next(line for line in lines if line.text == "caught")
    client.requeue(job)
    assert next(line for line in lines if line.attempt == 2).text == "attempt 2"
    client.cancel(job)
    assert client.wait(job).state == "cancelled" and all(line.attempt == 2 for line in lines)
    assert next(client.logs(job, attempt=2)).text == "attempt 2"


def test_arrays_and_pages(client, monkeypatch):
    array = client.submit(["sh", "-c", "exit $((RACKEM_ARRAY_TASK_ID == 7))"], array="0,1,7,8,40", hold=True)
    assert [client.job(f"{array}_{index}").id - array for index in (0, 1, 7, 8, 40)] == [0, 1, 2, 3, 4]
    with pytest.raises(rackem.Refused, match="has no task 9"):
        client.job(f"{array}_9")
    client.release(array)
    assert client.wait(array).array.index == 7
    assert client.wait(f"{array}_0").state == "completed"
    monkeypatch.setattr("rackem._listings.PAGE_SIZE", 1)
    assert [job.exit_code for job in client.jobs(all=True, array=array)] == [0, 0, 1, 0, 0]
    assert [node.name for node in client.nodes()] == ["r1t01", "r1t02"]


def test_listings(cluster, client):
    cluster.rackem("reservation", "create", "--nodes", "r1t01", "--start", "+30d", "--duration", "1h")
    [booked] = client.reservations()
    cluster.rackem("reservation", "delete", str(booked.id))
    assert (booked.nodes, booked.end - booked.start, booked.account) == ("r1t01", timedelta(hours=1), None)
    assert [(node.state, node.total.gpus) for node in client.nodes()] == [("ready", 4)] * 2
    assert [partition.nodes for partition in client.partitions()] == ["r1t[01-02]"]
    assert [fit.segment for fit in client.capacity(segment=2).segments] == [2]
    assert [budget.account for budget in client.budgets()] == ["lab"]
    assert [one.name for one in client.cluster().controllers] == ["c1", "c2", "c3"]


def test_inside_a_job_it_has_the_attempts_token(client):
    program = "import os, rackem; me = os.environ['RACKEM_JOB_ID']; rackem.Client.for_job(me).update(me, comment='in')"
    job = client.submit([sys.executable, "-c", program], env={"RACKEM_CONFIG": "/absent"})
    assert client.wait(job).spec.comment == "in"


def test_refusals_and_warnings(cluster, client):
    with pytest.raises(rackem.Refused) as refused:
        list(client.watch(10**9))
    assert refused.value.code == "NOT_FOUND"
    with pytest.warns(rackem.RackemWarning, match="segment"):
        client.submit(["true"], segment=2, hold=True)
    with pytest.raises(rackem.Refused, match="the limit is"):
        client.submit(["x" * (3 << 20)])
    with pytest.raises(rackem.Refused):
        client.submit(["true"], no_requeue=True, max_attempts=2)
    for keyword, value in [
        ("nodes", -1), ("nodes", "two"), ("time", 60), ("mem", 64), ("grace", "soon"), ("env", {"A": 1}),
        ("env", ["A=b"]), ("array", range(3)), ("dependency", 67), ("begin", [1]), ("requeue_on", ["x"]),
        ("no_requeue", "false"), ("nodes", (3, 2)), ("nodes", range(2)), ("restart", "tray"), ("resize", True),
        ("requeue_on_exit", [0]), ("roles", ["a"]), ("same_block", ["a", ["b"]]),
    ]:  # fmt: skip
        with pytest.raises((TypeError, ValueError), match=f"`{keyword}`"):
            client.submit(["true"], **{keyword: value})
    with pytest.raises(ValueError, match="minutes or months"):
        client.submit(["true"], time="6M")
    with pytest.raises(TypeError, match="list of strings"):
        client.submit("torchrun train.py")

    config = rackem.Config.load(cluster.file)
    assert config.token not in repr(config) + repr(client)
    with rackem.Client(dataclasses.replace(config, token="wrong")) as wrong, pytest.raises(rackem.Refused) as refused:
        wrong.jobs()
    assert refused.value.code == "UNAUTHENTICATED"
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "key.pem"]
    subprocess.run(["openssl", "req", "-x509", *key, "-subj", "/CN=other", "-out", "other.pem"], check=True)
    with rackem.Client(dataclasses.replace(config, ca="other.pem")) as wrong, pytest.raises(rackem.ConfigError):
        wrong.jobs()


def test_ctrl_c_and_close_end_a_wait(client):
    job = client.submit(["true"], hold=True)
    program = (
        "import rackem, signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"for job in rackem.Client().watch({job}): print(job.spec.comment, flush=True)"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            client.update(job, comment="waiting")
            assert b"waiting\n" in child.stdout
        finally:
            child.send_signal(signal.SIGINT)
        assert child.wait(PATIENCE) == -signal.SIGINT
    with ThreadPoolExecutor() as pool:
        with rackem.Client() as other:
            changes = other.watch(job)
            next(changes)
            client.update(job, comment="still")
            next(changes)
            waiting = pool.submit(list, changes)
        with pytest.raises(rackem.Error, match="closed"):
            waiting.result(PATIENCE)


def test_a_throttled_user_waits_or_is_told(client, cluster):
    Path("limits.toml").write_text(cluster.rackem("config", "show") + "[users.poller]\ncalls_per_second = 2\n")
    cluster.rackem("config", "apply", "limits.toml")
    token = cluster.rackem("token", "create", "--user", "poller").strip()
    config = dataclasses.replace(rackem.Config.load(cluster.file), token=token)
    with rackem.Client(config, retry_for=0) as hasty, pytest.raises(rackem.Refused, match="calls_per_second"):
        while True:
            with contextlib.suppress(rackem.Unavailable):
                hasty.budgets()
    with rackem.Client(config, retry_for=PATIENCE) as patient:
        assert [patient.budgets()[0].account for _ in range(3)] == ["lab"] * 3
