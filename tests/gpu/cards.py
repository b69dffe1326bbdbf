"""The ways to put two ranks on real cards."""

import pytest

from tests.support.machines import Host

each_placement = pytest.mark.parametrize(
    ("host", "device"), [(Host(1), "cuda:0"), (Host(2), "cuda")], ids=["one_card", "two_cards"]
)
each_backend = pytest.mark.parametrize(
    ("host", "device", "backend"),
    [
        pytest.param(Host(1), "cuda:0", "shm", id="one_card-shm"),
        pytest.param(Host(1, gloo="working"), "cuda:0", "gloo", id="one_card-gloo"),
        pytest.param(Host(2, nccl="working"), "cuda", "nccl", id="two_cards-nccl"),
        pytest.param(Host(2), "cuda", "shm", id="two_cards-shm"),
        pytest.param(Host(2, gloo="working"), "cuda", "gloo", id="two_cards-gloo"),
    ],
)


def places(host):
    """Of the two ranks."""
    return ["GPU 0", f"GPU {host.gpus - 1}"]
