"""One `rackem dev` cluster for all of the tests. RACKEM_BINARY names the binary."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

import rackem

# Only a failing test waits this long.
PATIENCE = 120


def until(probe):
    deadline = time.monotonic() + PATIENCE
    while not (found := probe()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)
    return found


class Cluster:
    def __init__(self, folder):
        self.folder, self.file = folder, folder / "dev/client.toml"

    def rackem(self, *words):
        command = [os.environ["RACKEM_BINARY"], *words]
        variables = {**os.environ, "RACKEM_CONFIG": str(self.file)}
        return subprocess.run(command, env=variables, check=True, stdout=subprocess.PIPE, text=True).stdout

    def controllers(self):
        return {one["name"]: one for one in json.loads((self.folder / "dev/cluster.json").read_text())["controllers"]}

    def leader(self):
        """Waits until all three are up and one leads."""

        def probe():
            status = json.loads(self.rackem("cluster", "status", "--json"))
            roles = sorted(one["role"] for one in status["controllers"])
            return roles == ["follower", "follower", "leader"] and status["leader"]

        return until(probe)


@pytest.fixture(scope="session")
def cluster():
    # pytest's own folders have paths too long for the daemons' sockets.
    with tempfile.TemporaryDirectory(prefix="rackem-test-") as name:
        folder = Path(name)
        (folder / "config.toml").write_text("[policy]\ndebug_nodes = 0\n[budgets.lab]\nshare = 1\n")
        words = ["dev", "--dir", "dev", "--config", "config.toml", "--racks", "1", "--trays", "2"]
        with subprocess.Popen([os.environ["RACKEM_BINARY"], *words], cwd=folder) as dev:
            try:
                until(lambda: dev.poll() is not None or (folder / "dev/cluster.json").exists())
                assert dev.poll() is None
                yield Cluster(folder)
            finally:
                dev.terminate()


@pytest.fixture
def client(cluster, monkeypatch, tmp_path):
    monkeypatch.setenv("RACKEM_CONFIG", str(cluster.file))
    monkeypatch.chdir(tmp_path)
    # Streams wait for ever, and a failing test must not.
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail("it never finished"))
    signal.alarm(2 * PATIENCE)
    with rackem.Client(retry_for=PATIENCE) as client:
        yield client
        for job in client.jobs():
            # It may have finished since.
            with contextlib.suppress(rackem.Refused):
                client.cancel(job.id)
    signal.alarm(0)
