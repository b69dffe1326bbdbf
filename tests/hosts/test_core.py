"""anyreduce.init() on two hosts. One job of four processes opens one group after another."""

import os
import re
import sys
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyreduce
from tests.core.backends.test_conformance import CHECKS
from tests.support.hosts import ADDRESSES, NAMES, results, start_ranks
from tests.support.machines import weights
from tests.support.processes import caught

pytestmark = [pytest.mark.xdist_group("hosts"), pytest.mark.slow]  # They share one run.

HOSTS = (0, 0, 1, 1)
# Which process takes each rank, the reduction asked for, and the one that the plan must have.
CASES = {
    "blocks": ((0, 1, 2, 3), "auto", "hierarchical"),
    "flat": ((0, 1, 2, 3), "cpu", "cpu"),
    "uneven and interleaved": ((2, 0, 3), "auto", "hierarchical"),
    "one each": ((1, 2), "auto", "cpu"),
}
ELEMENTS = (1 << 20) + 3  # Several chunks of the buffer, and a rest.


def pattern(rank):
    return (torch.arange(ELEMENTS) % 251 + 1).float() * (rank + 1)


def check_values(group):
    parts = torch.stack([pattern(rank) for rank in range(group.world_size)])
    own, last = parts[group.rank], group.world_size - 1
    expected = {"sum": parts.sum(0), "mean": parts.mean(0), "min": parts[0], "max": parts[-1]}
    right = {op: group.all_reduce(own.clone(), op).equal(expected[op]) for op in expected}
    for source, part in enumerate(parts):
        right[f"broadcast from {source}"] = group.broadcast(own.clone(), source).equal(part)
    right["all_gather"] = group.all_gather(own).equal(parts)
    dist.reduce(total := own.clone(), last)
    right["reduce"] = total.equal(expected["sum"] if group.rank == last else own)
    dist.all_reduce(total := own.clone(), group=dist.new_group())
    right["new_group"] = total.equal(expected["sum"])
    return [name for name in right if not right[name]]


def train(wrap, seed, rows):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).double()
    wrapped, optimizer = wrap(model), torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for batch in torch.randn(4, 12, 3, generator=torch.Generator().manual_seed(0)).double():
        optimizer.zero_grad()
        (wrapped(batch[rows]) - 1).square().mean().backward()
        optimizer.step()
    return weights(model)


def copies_crossing(group, hosts, operation):
    """In units of the tensor's size. The least of three, since TCP resends on a busy machine."""
    tensor, crossed = pattern(group.rank), []
    for _ in range(3):
        before = hosts.bytes_crossed()
        group.barrier()
        operation(tensor)
        group.barrier()
        crossed.append(hosts.bytes_crossed() - before)
    return min(crossed) / tensor.nbytes


def gloo_addresses():
    """The store listens on every interface, and Gloo on one."""
    sockets = psutil.Process().net_connections("tcp")
    return {sock.laddr.ip for sock in sockets if sock.status == "LISTEN"} - {"::", "0.0.0.0"}


def examine(group, hosts):
    return {
        "plan": group.plan,
        "wrong": check_values(group),
        "weights": train(group.wrap, group.rank, slice(group.rank, None, group.world_size)),
        "all_reduce": copies_crossing(group, hosts, group.all_reduce),
        "broadcast": copies_crossing(group, hosts, group.broadcast),
        "listening": gloo_addresses(),
        "memory": set(re.findall(r"(\d+) +/memfd:", Path("/proc/self/maps").read_text())),
    }


def open_each_group(hosts):
    process = int(os.environ["RANK"])
    tried = {"socket.bind": set(), "socket.connect": set()}

    def note_local_sockets(event, arguments):
        if event in tried and isinstance(arguments[1], str | bytes):
            tried[event].add(arguments[1])

    sys.addaudithook(note_local_sockets)
    found = {"shm": caught(anyreduce.init, "shm", "cpu")}
    for index, (name, (processes, reduction, _)) in enumerate(CASES.items()):
        if process not in processes:
            continue
        for addresses in tried.values():
            addresses.clear()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RANK", str(processes.index(process)))
            patch.setenv("WORLD_SIZE", str(len(processes)))
            patch.setenv("MASTER_ADDR", NAMES[HOSTS[processes[0]]])  # Loopback, on that host.
            patch.setenv("MASTER_PORT", str(20000 + index))
            with anyreduce.init(device="cpu", reduction=reduction, timeout=120) as group:
                found[name] = examine(group, hosts)
                if name == "uneven and interleaved":
                    found[name]["digests"] = [check(group) for check in CHECKS]
        found[name] |= {event: set(addresses) for event, addresses in tried.items()}
    return found


@pytest.fixture(scope="module")
def found(hosts):
    with hosts.jobs(open_each_group, hosts) as jobs:
        start_ranks(jobs, HOSTS)
        return results(jobs, HOSTS)


def by_rank(found, case):
    return [found[process][case] for process in CASES[case][0]]


def hosts_of(case):
    return [HOSTS[process] for process in CASES[case][0]]


@pytest.mark.parametrize("case", CASES)
def test_plan(found, case):
    (plan,) = {rank["plan"] for rank in by_rank(found, case)}
    assert (plan.backend, plan.reduction) == ("gloo", CASES[case][2])
    assert [rank.host for rank in plan.ranks] == [NAMES[host] for host in hosts_of(case)]
    assert "different hosts" in plan.passed_over["shm"]


@pytest.mark.parametrize("case", CASES)
def test_values(found, case):
    assert [rank["wrong"] for rank in by_rank(found, case)] == [[]] * len(hosts_of(case))


def test_hierarchical_passes_the_conformance_suite(found):
    first, *others = (rank["digests"] for rank in by_rank(found, "uneven and interleaved"))
    assert others == [first] * 2


@pytest.mark.parametrize("case", CASES)
def test_training_matches_one_process(found, case):
    first, *others = (rank["weights"] for rank in by_rank(found, case))
    assert all(torch.equal(other, first) for other in others)
    expected = train(lambda model: model, seed=0, rows=slice(None))
    torch.testing.assert_close(first, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("case", CASES)
def test_gloo_listens_on_the_link_and_not_where_the_name_points(found, case):
    listening = [rank["listening"] for rank in by_rank(found, case)]
    assert listening == [{ADDRESSES[host]} for host in hosts_of(case)]


@pytest.mark.parametrize("case", ["blocks", "uneven and interleaved"])
def test_hierarchical_sends_the_least_that_can_cross_the_link(found, case):
    own, flat = by_rank(found, case)[0], by_rank(found, "flat")[0]
    assert (own["all_reduce"], own["broadcast"]) == pytest.approx((2, 1), rel=0.05)
    assert own["all_reduce"] < 0.7 * flat["all_reduce"]


@pytest.mark.parametrize("case", CASES)
def test_shm_is_tried_only_within_a_host(found, case):
    def on(host, key):
        ranks = zip(by_rank(found, case), hosts_of(case), strict=True)
        return set().union(*(rank[key] for rank, its_host in ranks if its_host == host))

    assert not on(0, "memory") & on(1, "memory")
    for host in (0, 1):
        shares = CASES[case][2] == "hierarchical" and hosts_of(case).count(host) > 1
        assert bool(on(host, "memory")) == bool(on(host, "socket.bind")) == shares
        assert on(host, "socket.connect") <= on(host, "socket.bind")


def test_shm_across_hosts_is_refused_on_every_rank(found):
    for error in (process["shm"] for process in found):
        assert isinstance(error, anyreduce.BackendError)
        assert 'backend="shm" was asked for, but the ranks are on different hosts' in str(error)


def open_on_loopback():
    return caught(anyreduce.init, "gloo", "cpu")


def test_an_interface_that_the_user_names_is_used_even_if_it_cannot_work(hosts):
    with hosts.jobs(open_on_loopback, env={"GLOO_SOCKET_IFNAME": "lo"}) as jobs:
        start_ranks(jobs, (0, 1))
        for error in results(jobs, (0, 1)):
            assert isinstance(error, anyreduce.BackendError)
            assert "127.0.0.1" in str(error)
