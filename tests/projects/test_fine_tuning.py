"""Fine-tuning libraries from PyPI, unedited, each against one process that runs without us."""

import json
import os
import random
import sys
from pathlib import Path

import pytest
import torch

from tests.core.intercept.scripts import regression
from tests.core.intercept.test_no_distributed import JETSON
from tests.core.intercept.test_serving import WINDOWS_PC, train, train_by
from tests.support.docs import documented
from tests.support.machines import CPU, Host

SCRIPTS = Path(__file__).with_name("scripts")
WORDS = ["<end>", "<unknown>", "red", "green", "blue", "cyan", "black", "white"]
TEXTS = [" ".join(random.Random(seed).choices(WORDS[2:], k=5)) for seed in range(8)]
UTF8 = {"PYTHONIOENCODING": "utf-8"}  # Their logs and progress bars are not ASCII.
OFFLINE = UTF8 | {"HF_HUB_OFFLINE": 1, "USE_HUB_KERNELS": 0}


@pytest.fixture
def model(tmp_path):
    import tokenizers
    import transformers

    numbers = {word: number for number, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, WORDS[1]))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=WORDS[0])
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), num_hidden_layers=1, initializer_range=0.5, **sizes
    )
    torch.manual_seed(0)
    for part in (tokenizer, transformers.LlamaForCausalLM(config)):
        part.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def load_file(path):
    from safetensors.torch import load_file

    return load_file(path)


def assert_same_adapter(found, expected):
    found, expected = (load_file(each / "adapter_model.safetensors") for each in (found, expected))
    assert min(each.abs().max() for each in expected.values()) > 1e-3  # Half of them start at zero.
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.fine_tuning
def test_trl_with_lora(model, tmp_path):
    """torchao is installed, which PEFT imports, and which names torch.distributed's operators."""
    script = SCRIPTS / "with_trl.py", model
    train(*script, tmp_path / "alone", *TEXTS, host=CPU, env=OFFLINE, under=())
    command, files = documented("anyreduce run -n 2 sft.py"), {"sft.py": script[0]}
    _, output = train_by(command, model, tmp_path / "two", *TEXTS, env=OFFLINE, files=files)
    assert output.count("is served by shm") == 1
    assert_same_adapter(tmp_path / "two", tmp_path / "alone")
    train(*script, tmp_path / "one", *TEXTS, host=JETSON, env=OFFLINE)
    assert_same_adapter(tmp_path / "one", tmp_path / "alone")


@pytest.mark.fine_tuning
def test_trls_own_command(model, tmp_path):
    (tmp_path / "texts").mkdir()
    rows = "\n".join(json.dumps({"text": text}) for text in TEXTS)
    (tmp_path / "texts" / "train.jsonl").write_text(rows)

    def config(name, batch):
        settings = {"model_name_or_path": str(model), "dataset_name": str(tmp_path / "texts")}
        settings |= {"output_dir": str(tmp_path / name), "per_device_train_batch_size": batch}
        settings |= {"optim": "sgd", "learning_rate": 0.5, "max_steps": 4, "report_to": "none"}
        (file := tmp_path / f"{name}.yaml").write_text(json.dumps(settings | {"bf16": False}))
        return file

    alone = "-m", "trl.scripts.sft", "--config", config("alone", len(TEXTS))
    train(*alone, host=CPU, env=OFFLINE, under=())
    command = documented("anyreduce run trl sft --config sft.yaml --num_processes 2")
    _, output = train_by(command, env=OFFLINE, files={"sft.yaml": config("two", len(TEXTS) // 2)})
    assert output.count("is served by shm") == 1
    found, expected, before = (
        load_file(folder / "model.safetensors")
        for folder in (tmp_path / "two", tmp_path / "alone", model)
    )
    assert (expected["lm_head.weight"] - before["lm_head.weight"]).abs().max() > 1e-3
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.fine_tuning
def test_diffusers_imports_beside_torchao_without_torch_distributed():
    code = "import torchao; from diffusers import UNet2DConditionModel as U; print(U.__name__)"
    assert "UNet2DConditionModel" in train("python", "-c", code, host=JETSON, env=OFFLINE)[1]


@pytest.mark.fine_tuning
@pytest.mark.parametrize(
    ("backend", "host"),
    [
        ("nccl", WINDOWS_PC),
        ("gloo", WINDOWS_PC),
        ("gloo opened_by_the_script", Host(2, nccl="absent")),
    ],
    ids=str,
)
def test_each_stage_of_deepspeeds_zero(backend, host):
    command = documented("anyreduce run -n 2 train_deepspeed.py")
    files = {"train_deepspeed.py": SCRIPTS / "with_deepspeed.py"}
    ranks, output = train_by(command, *backend.split(), host=host, env=UTF8, files=files)
    assert output.count("is served by shm") == 1
    regression.train(alone := regression.make_model(0), regression.samples())
    expected = dict.fromkeys((1, 2, 3), alone(regression.samples()[:, :3]).detach().float())
    torch.testing.assert_close(ranks, [expected] * 2, rtol=0, atol=1e-6)


@pytest.mark.llama_factory
def test_llama_factory(model, tmp_path):
    rows = [{"instruction": text, "output": text} for text in TEXTS]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    columns = {"prompt": "instruction", "query": None, "response": "output"}
    listed = {"colours": {"file_name": "rows.json", "columns": columns}}
    (tmp_path / "dataset_info.json").write_text(json.dumps(listed))
    # The sessions share a torch whose commands are on no PATH.
    (torchrun := tmp_path / "torchrun").write_text(
        f"#!{sys.executable}\nfrom torch.distributed.run import main\nmain()"
    )
    torchrun.chmod(0o755)
    env = OFFLINE | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}

    def arguments(name, batch):
        settings = {"model_name_or_path": str(model), "output_dir": str(tmp_path / name)}
        settings |= {"dataset": "colours", "dataset_dir": str(tmp_path), "template": "empty"}
        settings |= {"stage": "sft", "do_train": True, "finetuning_type": "lora", "lora_rank": 2}
        settings |= {"optim": "sgd", "learning_rate": 0.5, "max_steps": 4, "report_to": "none"}
        (file := tmp_path / f"{name}.yaml").write_text(
            json.dumps(settings | {"per_device_train_batch_size": batch})
        )
        return "train", file

    train("-m", "llamafactory.cli", *arguments("alone", len(TEXTS)), host=CPU, env=env, under=())
    command = documented("anyreduce run llamafactory-cli train config.yaml")
    _, output = train_by(
        command, env=env, files={"config.yaml": arguments("two", len(TEXTS) // 2)[1]}
    )
    assert output.count("is served by shm") == 1
    assert_same_adapter(tmp_path / "two", tmp_path / "alone")
