"""Group checks."""

import pytest
from conftest import until

import rackem

# It passes until the file `broken` is there, and then cannot run.
CHECK = """
[group_checks.ring]
run = ["sh", "-c", "[ ! -e {broken} ] || {{ echo no such library; exit 75; }}"]
interval = "0s"
"""


@pytest.fixture
def broken(cluster, tmp_path):
    plain, checked, broken = cluster.folder / "config.toml", tmp_path / "config.toml", cluster.folder / "broken"
    checked.write_text(plain.read_text() + CHECK.format(broken=broken))
    cluster.rackem("config", "apply", str(checked), "--force")
    yield broken
    cluster.rackem("config", "apply", str(plain), "--force")


def test_check_nodes_waits_for_what_the_tests_find(client, broken):
    until(lambda: not any(node.jobs for node in client.nodes()))
    found = client.check_nodes("r1t[01-02]")
    assert (found.bad, found.untested, found.failed_tests) == ((), (), ()) and found.rounds > 0

    broken.touch()
    found = client.check_nodes("r1t[01-02]")
    assert (found.bad, found.untested) == ((), ("r1t01", "r1t02"))
    test = found.failed_tests[0]
    assert (test.check, test.round, test.result, test.figure) == ("ring", 1, "untested", None)
    assert "no such library" in test.note

    with pytest.raises(rackem.Refused, match="there is no node r9t01"):
        client.check_nodes("r9t01")
