"""What jobs and steps have used."""

import sys

from conftest import PATIENCE


def test_a_job_its_node_and_its_step_have_their_usage(client):
    job = client.submit(["sleep", "600"])
    next(seen for seen in client.watch(job) if seen.state == "running")
    assert client.exec(job, [sys.executable, "-c", "import time\nwhile time.process_time() < 0.2: pass"]).status == 0
    client.cancel(job)
    total = client.wait(job, timeout=PATIENCE).usage
    [step], [node] = client.steps(job), client.usage(job).nodes
    assert 0.2 <= step.usage.cpu_s <= total.cpu_s and total.energy_j > 0
    assert node.usage == total and node.now is None
