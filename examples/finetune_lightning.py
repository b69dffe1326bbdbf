"""Fine-tunes a language model on a text file, when the model is too large for one GPU.

It needs `pip install transformers`. Exits non-zero if the loss does not fall.
"""

import argparse
import statistics
import sys
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.strategies import Strategy
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from anyreduce_lightning import AnyReduceFSDPStrategy, AnyReduceSplitStrategy


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a text file, in UTF-8")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name, or a folder")
    parser.add_argument(
        "--strategy", choices=["fsdp", "split"], default="fsdp", help="how to share"
    )
    parser.add_argument("--ranks", type=int, default=2, help="how many GPUs")
    parser.add_argument("--chunks", type=int, default=1, help="for split: pieces of a batch")
    parser.add_argument("--steps", type=int, default=100, help="how long to train")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sample")
    parser.add_argument("--batch", type=int, default=4, help="samples in each process's step")
    parser.add_argument("--rate", type=float, default=5e-5, help="the learning rate")
    parser.add_argument("--save", default="finetuned.ckpt", help="where the checkpoint goes")
    parser.add_argument("--resume", help="a checkpoint to go on from")
    arguments = parser.parse_args()
    if arguments.chunks != 1 and arguments.strategy != "split":
        parser.error("--chunks needs --strategy split")
    return arguments


class LanguageModel(L.LightningModule):
    def __init__(self, name: str, rate: float) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
        self.rate, self.losses = rate, list[float]()

    def training_step(self, tokens: Tensor) -> Tensor:
        loss: Tensor = self.model(tokens, labels=tokens, use_cache=False).loss
        self.losses.append(float(self.trainer.strategy.reduce(loss.detach().clone())))
        self.print(f"step {self.global_step:4}  loss {self.losses[-1]:.4f}")
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.rate)


def read_samples(path: Path, model: str, length: int) -> list[Tensor]:
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        sys.exit(f"Cannot read {path} as UTF-8 text: {error}")
    tokens = AutoTokenizer.from_pretrained(model)(text, verbose=False).input_ids
    if len(tokens) < length:
        sys.exit(f"{path} has {len(tokens)} tokens. Give a longer text, or a smaller --length.")
    return list(torch.tensor(tokens).unfold(0, length, length))


def choose_strategy(arguments: argparse.Namespace, module: LanguageModel) -> Strategy:
    if arguments.strategy == "split":
        return AnyReduceSplitStrategy(chunks=arguments.chunks)
    # Each transformer block is gathered only while it runs. That is what saves the memory.
    names = module.model._no_split_modules or ()
    blocks = {type(each) for each in module.modules() if type(each).__name__ in names}
    return AnyReduceFSDPStrategy(auto_wrap_policy=blocks)


def main() -> None:
    arguments = parse_arguments()
    L.seed_everything(0)
    samples = read_samples(arguments.text, arguments.model, arguments.length)
    module = LanguageModel(arguments.model, arguments.rate)
    trainer = L.Trainer(
        strategy=choose_strategy(arguments, module),
        devices=arguments.ranks,
        max_steps=arguments.steps,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    loader = DataLoader[Tensor](samples, arguments.batch, shuffle=True)  # type: ignore[arg-type]
    trainer.fit(module, loader, ckpt_path=arguments.resume)
    trainer.save_checkpoint(arguments.save)

    half = len(module.losses) // 2
    if half and statistics.mean(module.losses[half:]) >= statistics.mean(module.losses[:half]):
        sys.exit("The loss did not fall. Try more --steps, or another --rate.")


if __name__ == "__main__":
    main()
