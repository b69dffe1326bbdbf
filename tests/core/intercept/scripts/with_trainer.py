import os

import regression
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
tokens = torch.randint(20, (12, 6))
dataset = [{"input_ids": row, "labels": row} for row in tokens]
config = LlamaConfig(
    vocab_size=20,
    hidden_size=8,
    intermediate_size=8,
    num_hidden_layers=1,
    num_attention_heads=2,
    initializer_range=0.5,
)
torch.manual_seed(int(os.environ.get("RANK", 0)))  # So that the first broadcast matters.
model = LlamaForCausalLM(config)
before = torch.nn.utils.parameters_to_vector(model.parameters()).detach().clone()

batch = len(dataset) // int(os.environ.get("WORLD_SIZE", 1))
arguments = TrainingArguments(
    "checkpoints",
    per_device_train_batch_size=batch,
    per_device_eval_batch_size=batch,
    max_steps=regression.STEPS,
    learning_rate=regression.RATE,
    optim="sgd",
    report_to="none",
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=dataset, eval_dataset=dataset)
trainer.train()
regression.save(model, arguments.process_index, before=before, loss=trainer.evaluate()["eval_loss"])
