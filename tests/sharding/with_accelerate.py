"""FSDP as Accelerate's launcher sets it up: train, save, load into another model, train on."""

import os

import plain
import torch
from accelerate import Accelerator

accelerator = Accelerator()
shares = plain.batches().float()[:, accelerator.process_index :: accelerator.num_processes]
for seed, batches in enumerate(shares.to(accelerator.device).chunk(2)):
    accelerator.free_memory()
    model = plain.make_model(seed, torch.float32)
    model, optimizer = accelerator.prepare(model, plain.make_optimizer(model))
    if seed:
        if not accelerator.is_fsdp2 and os.environ["FSDP_STATE_DICT_TYPE"].startswith("SHARDED"):
            # From those, Accelerate loads only the optimizer state that is there already.
            plain.train(model, optimizer, batches[:1])
        accelerator.load_state("saved")
    for batch in batches:
        accelerator.backward(plain.loss_on(model, batch))
        optimizer.step()
        optimizer.zero_grad()
    if not seed:
        accelerator.save_state("saved")
        accelerator.wait_for_everyone()

held = sum(getattr(each, "_local_tensor", each).numel() for each in model.parameters())
result = {"weights": plain.whole_weights(model), "held": held}
torch.save(result, f"rank-{accelerator.process_index}.pt")
accelerator.end_training()
