"""Hugging Face's models, split and unedited, against the same on one card."""

import copy

import pytest
import torch

import anyreduce
from tests.core.split.models import cards_of, on_host, on_two_cards
from tests.support.machines import Host

pytestmark = pytest.mark.hugging_face
WORDS = 96


def gpt2(dropout=0.0):
    import transformers

    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    tokens = {"bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.GPT2Config(
        vocab_size=WORDS, n_positions=32, n_embd=16, n_layer=6, n_head=2, **drops, **tokens
    )
    return transformers.GPT2LMHeadModel(config)


def llama_with_lora(dropout=0.0):
    import peft
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 6}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=WORDS, eos_token_id=None, pad_token_id=0, **sizes, **heads
    )
    lora = peft.LoraConfig(
        "CAUSAL_LM", r=2, target_modules="all-linear", lora_dropout=dropout, init_lora_weights=False
    )
    return peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)


def batch(rows=5):
    tokens = torch.randint(1, WORDS, (rows, 9), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(9) >= torch.arange(rows)[:, None] % 3).long()
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask > 0, -100)}


def train_and_generate(model):
    inputs = {name: each.cuda() for name, each in batch().items()}
    optimizer, found = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3), {}
    for step in range(3):
        output = model.train()(**inputs, output_hidden_states=True)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found |= {step: output.logits, "hidden": torch.stack(output.hidden_states)}
    del inputs["labels"]
    for beams in 1, 2:
        found[f"{beams} beams"] = model.eval().generate(**inputs, max_new_tokens=4, num_beams=beams)
    return on_host(found | model.state_dict()), output.loss.item()


def compare(make):
    torch.manual_seed(0)
    model = make().double()
    expected, loss = train_and_generate(copy.deepcopy(model).cuda())
    for chunks in 1, 3:
        split = anyreduce.split(copy.deepcopy(model), chunks=chunks)
        found, found_loss = train_and_generate(split)
        assert set(cards_of(split)) == {0, 1}
        # Transformers computes the loss in float32, and chunks change the order of its sums.
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-10 if chunks == 1 else 1e-6)
        assert found_loss == pytest.approx(loss, abs=1e-6)


@pytest.mark.parametrize("make", [gpt2, llama_with_lora])
def test_training_and_generation_give_one_cards_result(make):
    on_two_cards(compare, make)


def gradients(make, chunks, checkpointing):
    torch.manual_seed(0)
    model = anyreduce.split(make(dropout=0.3).double().train(), shares=(1, 1), chunks=chunks)
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)
        model.enable_input_require_grads()
    for _ in range(2):
        model(**batch()).loss.backward()
    return on_host({name: p.grad for name, p in model.named_parameters() if p.requires_grad})


def recompute(make):
    for chunks in 1, 2:
        expected = gradients(make, chunks, None)
        for reentrant in True, False:
            found = gradients(make, chunks, {"use_reentrant": reentrant})
            torch.testing.assert_close(found, expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("make", [gpt2, llama_with_lora])
def test_checkpointing_repeats_dropout(make):
    on_two_cards(recompute, make)


def count_crossings(make, chunks):
    import simgpu

    model = anyreduce.split(make(), chunks=chunks)
    inputs = {name: batch(4)[name].cuda() for name in ("input_ids", "labels")}
    for _ in range(2):
        before = [card["bytes_sent"] for card in simgpu.counters()]
        model(**inputs).loss.backward()
    return (simgpu.counters()[1]["bytes_sent"] - before[1]) / (4 * 9 * 16 * 4)


@pytest.mark.parametrize(("make", "chunks"), [(gpt2, 1), (llama_with_lora, 2)])
def test_the_logits_never_cross(make, chunks):
    # The second card sends the last hidden state, and the gradient of the one that it was sent.
    assert on_two_cards(count_crossings, make, chunks) == 2


def split_a_placed_model():
    import accelerate

    model = accelerate.dispatch_model(gpt2(), {"transformer": 0, "lm_head": 0}, force_hooks=True)
    with pytest.raises(anyreduce.OptionError, match="Load it without `device_map`"):
        anyreduce.split(model)


def test_a_model_with_a_device_map_is_refused():
    on_two_cards(split_a_placed_model, host=Host(2))


def with_the_trainer():
    import transformers

    torch.manual_seed(0)
    model, rows, found = gpt2().double(), batch(16), []
    data = [{name: each[row] for name, each in rows.items()} for row in range(16)]
    for chunks in 0, 1, 2:
        each = copy.deepcopy(model)
        arguments = transformers.TrainingArguments(
            "out", per_device_train_batch_size=4, gradient_accumulation_steps=2, adam_epsilon=1e-3
        )
        if chunks:
            anyreduce.split(each, chunks=chunks)
        else:
            arguments._n_gpu = 1
        transformers.Trainer(each, arguments, train_dataset=data).train()
        assert set(cards_of(each)) == ({0, 1} if chunks else {0})
        each.save_pretrained("saved")
        found.append(type(model).from_pretrained("saved", dtype=torch.float64).state_dict())
    torch.testing.assert_close(found[1:], [found[0]] * 2, rtol=0, atol=1e-8)


def test_the_trainer_takes_a_split_model():
    on_two_cards(with_the_trainer, host=Host(2))  # The Trainer imports torch.distributed.
