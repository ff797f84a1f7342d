from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from pscluster.common.model.tensors import TensorSpec
from pscluster.psserver.coordinator.placement import arrange, repair
from pscluster.psserver.coordinator.planner import table_of
from tests.psserver.coordinator.rig import MODEL, Job

slots, replicas = st.integers(1, 64), st.integers(1, 3)
clusters = st.lists(st.integers(0, 3), min_size=1, max_size=8).map(
    lambda hosts: {f"s{index}": f"h{host}" for index, host in enumerate(hosts)}
)


def apart(servers):
    return {f"s{index}": f"h{index}" for index in range(servers)}


def fresh(count, hosts, copies):
    return arrange([[] for _ in range(count)], hosts, copies)


def copied(before, after):
    return sum(len(set(new) - set(old)) for old, new in zip(before, after, strict=True))


def spread(owners, hosts):
    load = Counter(owners)
    return max(load[server] for server in hosts) - min(load[server] for server in hosts)


@given(slots, clusters, clusters, replicas)
def test_copies_are_on_different_hosts_whatever_came_before(count, before, hosts, copies):
    for row in arrange(fresh(count, before, copies), hosts, copies):
        assert len(row) == len(set(row)) == min(copies, len(hosts))
        assert len({hosts[owner] for owner in row}) == min(copies, len(set(hosts.values())))


@given(slots, clusters, clusters, replicas)
def test_an_arrangement_is_a_fixed_point(count, before, hosts, copies):
    table = arrange(fresh(count, before, copies), hosts, copies)
    assert arrange(table, hosts, copies) == table
    assert repair(table, hosts) == table


@given(slots, st.integers(1, 8), st.integers(1, 8), replicas)
def test_the_load_is_even(count, before, servers, copies):
    hosts = apart(servers)
    table = arrange(fresh(count, apart(before), copies), hosts, copies)
    assert spread([owner for row in table for owner in row], hosts) <= 1
    assert spread([row[0] for row in table], hosts) <= 2  # Only a slot's own owners can change roles.


@given(slots, st.integers(3, 8), replicas)
def test_a_join_copies_only_to_the_joiner(count, servers, copies):
    before = fresh(count, apart(servers), copies)
    after = arrange(before, apart(servers + 1), copies)
    assert copied(before, after) == sum(f"s{servers}" in row for row in after)


@given(slots, st.integers(2, 8), replicas)
def test_a_leave_copies_little_more_than_the_leaver_held(count, servers, copies):
    before = fresh(count, apart(servers), copies)
    held = sum(f"s{servers - 1}" in row for row in before)
    assert copied(before, arrange(before, apart(servers - 1), copies)) <= held + held // 4 + 1


@pytest.mark.parametrize("servers", [2, 3, 5])
def test_a_repair_copies_nothing_and_shares_out_the_promotions(servers):
    before, hosts = fresh(60, apart(servers), 2), apart(servers - 1)
    after = repair(before, hosts)
    assert copied(before, after) == 0
    assert all(row and set(row) <= hosts.keys() for row in after)
    assert spread([row[0] for row in after], hosts) <= 1


def test_hosts_that_go_with_the_launcher_never_have_both_copies():
    large = replace(MODEL, tensors=(TensorSpec("weight", (10**8,)),))
    for tied, shares_a_chunk in (((), True), (("host-s0", "host-s1"), False)):
        rows = table_of(Job("w0", "s0", "s1", "s2", "s3", model=large, tied=tied).view)
        assert ({"s0", "s1"} in map(set, rows)) == shares_a_chunk and {len(row) for row in rows} == {2}
