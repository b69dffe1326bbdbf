"""Supervised fine-tuning with LoRA: `with_trl.py MODEL OUTPUT TEXT...`."""

import os
import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

model, output, *texts = sys.argv[1:]
torch.manual_seed(0)
config = SFTConfig(
    output,
    per_device_train_batch_size=len(texts) // int(os.environ.get("WORLD_SIZE", 1)),
    max_steps=4,
    learning_rate=0.5,
    optim="sgd",
    bf16=False,
    report_to="none",
)
lora = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
trainer = SFTTrainer(
    model, config, train_dataset=Dataset.from_dict({"text": texts}), peft_config=lora
)
trainer.train()
trainer.save_model()
