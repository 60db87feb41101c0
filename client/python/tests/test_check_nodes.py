"""Asking for group checks."""

import pytest

import rackem


@pytest.mark.parametrize("nodes", ["r1t01,r9t01", ["r1t01", "r9t01"]])
def test_the_nodes_are_a_hostlist_or_a_list(client, nodes):
    with pytest.raises(rackem.Error, match="there is no node r9t01"):
        client.check_nodes(nodes)
