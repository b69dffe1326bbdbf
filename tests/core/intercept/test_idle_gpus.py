"""Ranks on one GPU while another is idle: stopped if they have no group, and told if they have."""

import pytest

from tests.core.intercept.test_serving import WINDOWS_PC
from tests.core.launch.test_run import running
from tests.support.machines import Host

pytestmark = pytest.mark.exhaustive  # Each starts several interpreters.

OWN_GPU = "import torch; torch.cuda.set_device(RANK)"
OWN_MASK = "os.environ['CUDA_VISIBLE_DEVICES'] = str(RANK)"
TRAINS = """
import torch
model = torch.nn.Linear(1, 1).cuda()
model(torch.ones(1).cuda()).backward()
torch.optim.SGD(model.parameters()).step()
note("saved")
"""
SHARE = "rank 0 and rank 1 share GPU 0 while another GPU is idle"
SKIPS_ITS_GROUP = "import torch\nif hasattr(torch.distributed, 'Store'): sys.exit(3)"


@pytest.mark.parametrize(
    ("before", "host", "fix"),
    [
        pytest.param("", WINDOWS_PC, "needs DistributedDataParallel", marks=pytest.mark.slow),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = '0'", WINDOWS_PC, "leave out -n"),
        (SKIPS_ITS_GROUP, Host(2, distributed=False), "has no torch.distributed"),
    ],
    ids=["plain", "own mask", "no torch.distributed"],
)
def test_copies_of_a_plain_script_are_stopped_before_a_second_one_saves(before, host, fix):
    with running(before + TRAINS, host=host) as run:
        assert run.finish() == 1
        assert len(run.notes("saved")) <= 1
        assert f"{SHARE}, and no rank has opened a group" in run.job.output()
        assert fix in run.job.output()


def test_copies_of_a_script_with_data_parallel_are_stopped_too():
    code = TRAINS.replace(
        "model(torch.ones(1).cuda())", "torch.nn.DataParallel(model)(torch.ones(2, 1)).sum()"
    )
    with running(code, host=WINDOWS_PC, cards_each=2) as run:
        assert run.finish() == 1
        assert len(run.notes("saved")) <= 1
        assert (
            "rank 0 and rank 1 each run DataParallel on GPUs 0 and 1, and no rank has"
            in run.job.output()
        )
        assert "-n 2" not in run.job.output()


@pytest.mark.gpu
def test_a_script_with_no_optimizer_fails_at_its_end():
    with running("import torch; torch.ones(1).cuda()", host=Host(2)) as run:
        assert run.finish() != 0
        assert SHARE in run.job.output()


@pytest.mark.parametrize(
    ("before", "gpus", "ranks"),
    [
        (OWN_GPU, 2, 2),
        (OWN_MASK, 2, 2),
        (f"{OWN_GPU}; torch.ones(1).cuda(0)", 3, 2),
        (f"{OWN_GPU}; torch.ones(1).cuda(0), torch.ones(1).cuda(1)", 2, 2),
        ("", 1, 2),
        ("import torch; torch.cuda.set_device(RANK // 2); RANK == 2 and wait_for('saved-1')", 2, 3),
        ("import anyreduce; anyreduce.init(device='cpu').close()", 2, 2),
    ],
    ids=[
        "own GPU",
        "own mask",
        "a load on GPU 0",
        "both GPUs each",
        "one GPU",
        "a late rank takes the other",
        "a group",
    ],
)
def test_other_jobs_run(before, gpus, ranks):
    options = {"host": Host(gpus, nccl="absent"), "cards_each": 1 + ("cuda(0)" in before)}
    with running(before + TRAINS, f"-n{ranks}", "script.py", **options) as run:
        assert (run.finish(), len(run.notes("saved"))) == (0, ranks)
        assert "idle" not in run.job.output()


@pytest.mark.parametrize(("device", "notes"), [("0", 1), ("RANK", 0)])
def test_served_ranks_hear_of_it_once(device, notes):
    code = f"""
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")
        dist.all_gather_object([0, 0], "on the current GPU")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda({device}))
        model(torch.ones(1).cuda({device})).backward()
    """
    with running(code, host=WINDOWS_PC, cards_each=2) as run:
        assert (run.finish(), run.job.output().count(SHARE)) == (0, notes)
