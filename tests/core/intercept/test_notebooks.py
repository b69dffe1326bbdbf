"""Other people's trainers on several ranks, from a real Jupyter kernel."""

import multiprocessing
import sys

import pytest
import torch

from tests.core.intercept.test_serving import SCRIPTS, WINDOWS_PC, assert_as_one_process
from tests.support.docs import blocks
from tests.support.machines import CPU
from tests.support.notebook import notebook

pytestmark = pytest.mark.hugging_face
FIRST_CELL = f"""
    import os, runpy, sys
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0")
    sys.path.append({str(SCRIPTS)!r})

    def train(script):
        runpy.run_path(os.path.join({str(SCRIPTS)!r}, script))
"""
TINY_MODEL = """
    import torch, transformers
    model_name, sizes = "tiny", {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=4, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(model_name)
    dataset = [{"input_ids": row, "labels": row} for row in torch.randint(20, (8, 6))]
"""
# Training moves a weight by up to 1e-4. Adam magnifies the rounding of the smallest gradients.
AS_ON_THE_CPU = """
    alone = AutoModelForCausalLM.from_pretrained(model_name)
    arguments = TrainingArguments("alone", per_device_train_batch_size=8, use_cpu=True)
    Trainer(alone, arguments, train_dataset=dataset).train()
    for each in AutoModelForCausalLM.from_pretrained("trained"), model.cpu():
        torch.testing.assert_close(each.state_dict(), alone.state_dict(), rtol=0, atol=2e-6)
"""
AS_ENABLED = "from anyreduce._intercept.site import _anyreduce_hook; _anyreduce_hook.start()"
WITHOUT_FORK = """
    import multiprocessing
    del multiprocessing.context._concrete_contexts["fork"]
    multiprocessing.get_all_start_methods = lambda: ["spawn"]
"""
LAUNCHER = """
    from accelerate import notebook_launcher
    notebook_launcher(train, ["with_accelerate.py"], num_processes=2, use_port={})
"""


def saved_by(kernel):
    return [torch.load(path) for path in sorted(kernel.job.folder.glob("rank-*.pt"))]


def test_the_page_on_fine_tuning():
    """The Trainer asks for NCCL inside launch(), and then takes a split model."""
    launches, splits = (text for _, text in blocks("fine-tuning", "python"))
    with notebook(WINDOWS_PC, FIRST_CELL) as kernel:
        kernel.succeed(TINY_MODEL)
        assert kernel.succeed(launches).count("is served by shm") == 1
        assert "split over 2 GPUs" in kernel.succeed(splits)
        kernel.succeed(AS_ON_THE_CPU)


@pytest.mark.wine
def test_notebook_launcher_where_there_is_no_fork():
    on_windows = sys.platform == "win32"
    with notebook(CPU if on_windows else WINDOWS_PC, FIRST_CELL) as kernel:
        kernel.succeed("os.environ['ACCELERATE_USE_CPU'] = 'true'" if on_windows else WITHOUT_FORK)
        kernel.succeed(AS_ENABLED)
        shown = kernel.succeed(LAUNCHER.format(kernel.job.port))
        assert_as_one_process(
            saved_by(kernel), ("cpu",) * 2 if on_windows else ("cuda:0", "cuda:1")
        )
    assert "this system cannot fork, so anyreduce.launch() starts the ranks" in shown


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_notebook_launcher_forks_until_the_kernel_has_used_cuda():
    with notebook(WINDOWS_PC, FIRST_CELL) as kernel:
        kernel.succeed(AS_ENABLED)
        assert "cannot fork" not in kernel.succeed(LAUNCHER.format(kernel.job.port))
        assert_as_one_process(saved_by(kernel))
        kernel.succeed("import torch; torch.ones(1).cuda()")
        assert "anyreduce.launch(function, 2)" in kernel.run(LAUNCHER.format(kernel.job.port))[1]
