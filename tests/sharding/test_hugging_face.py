"""Accelerate's FSDP, unedited, and the example that fine-tunes a language model."""

import re
from pathlib import Path

import pytest
import torch

from tests.core.intercept.test_serving import WINDOWS_PC, train
from tests.sharding import plain
from tests.support.docs import documented
from tests.support.processes import ROOT, Job

pytestmark = pytest.mark.hugging_face

WORDS = ["one", "two", "three", "four", "five"]


@pytest.mark.parametrize("checkpoint", ["SHARDED", "FULL"])
@pytest.mark.parametrize("version", [1, 2])
def test_accelerates_fsdp(version, checkpoint):
    launcher = f"""accelerate launch --num_processes=2 --use_fsdp --fsdp_version={version}
        --fsdp_state_dict_type={checkpoint}_STATE_DICT --fsdp_cpu_ram_efficient_loading=false
        --fsdp_auto_wrap_policy=SIZE_BASED_WRAP --fsdp_min_num_params=20"""
    ranks, output = train(*launcher.split(), Path(__file__).with_name("with_accelerate.py"))
    model = plain.make_model(0, torch.float32)
    plain.train(model, plain.make_optimizer(model), plain.batches().float())
    assert "is served by shm" in output
    assert sum(rank["held"] for rank in ranks) == sum(map(torch.numel, model.parameters()))
    for rank in ranks:
        torch.testing.assert_close(rank["weights"], model.state_dict(), rtol=0, atol=1e-5)


def save_a_tiny_model(folder):
    import tokenizers
    import transformers

    vocabulary = tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)})
    tokenizer = tokenizers.Tokenizer(vocabulary)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"vocab_size": len(WORDS), "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def finetune(folder, *flags):
    tiny = [f"--model={folder}", "--length=8", "--rate=0.02", f"--save={folder / 'saved.ckpt'}"]
    with Job(host=WINDOWS_PC, env={"HF_HUB_OFFLINE": 1}) as job:
        example = ROOT / "examples" / "finetune_lightning.py"
        process = job.start(example, folder / "text.txt", *tiny, *flags)
        job.wait()
        assert process.returncode == 0
        is_split = "--strategy=split" in flags
        assert ("split over 2 GPUs" if is_split else "2 ranks, backend shm") in job.output()
        found = re.findall(r"step +(\d+) +loss (\S+)", job.output())
    return {int(step): float(loss) for step, loss in found}


@pytest.fixture
def tiny(tmp_path):
    save_a_tiny_model(tmp_path)
    (tmp_path / "text.txt").write_text("\r\n".join(WORDS * 64), "utf-8-sig")  # As from Notepad.
    return tmp_path


@pytest.mark.parametrize("flags", [[], ["--strategy=split", "--chunks=2"]], ids=["fsdp", "split"])
def test_the_example_learns_saves_for_transformers_and_resumes(tiny, flags):
    import transformers

    losses = finetune(tiny, "--steps=30", *flags)
    assert losses[0] > 1.5 > 0.2 > losses[29]
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    saved = torch.load(tiny / "saved.ckpt")["state_dict"]
    model.load_state_dict({name.removeprefix("model."): each for name, each in saved.items()})
    assert model(torch.tensor([[0, 1, 2, 3, 4]])).logits.argmax(-1).tolist() == [[1, 2, 3, 4, 0]]

    resumed = finetune(tiny, "--steps=31", f"--resume={tiny / 'saved.ckpt'}", *flags)
    assert list(resumed) == [30]
    assert resumed[30] < 0.2


def test_the_examples_command_in_the_docs(tiny):
    words = documented("python examples/finetune_lightning.py book.txt --strategy split --chunks 4")
    small = f"--model={tiny}", "--length=8", "--rate=0.02", "--steps=10"
    with Job(host=WINDOWS_PC, env={"HF_HUB_OFFLINE": 1}) as job:
        (tiny / "text.txt").rename(job.folder / "book.txt")
        process = job.start(ROOT / words[1], *words[2:], *small)
        job.wait()
        assert (process.returncode, "split over 2 GPUs" in job.output()) == (0, True)
