"""Trains under each stage of ZeRO. The argument is the backend, which is Gloo on Windows."""

import os
import sys

import deepspeed
import torch

from tests.core.intercept.scripts import regression

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
if "opened_by_the_script" in sys.argv:
    torch.distributed.init_process_group(sys.argv[1])
deepspeed.init_distributed(sys.argv[1])
samples = regression.samples().float().cuda()
outputs = {}
for stage in (1, 2, 3):
    model = regression.make_model(rank).float()
    config = {
        "train_micro_batch_size_per_gpu": len(samples) // 2,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 5000},
    }
    optimizer = torch.optim.SGD(model.parameters(), regression.RATE)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for _ in range(regression.STEPS):
        engine.backward(regression.loss_on(engine, samples[rank::2]))
        engine.step()
    with torch.no_grad():
        outputs[stage] = engine(samples[:, :3]).cpu()
torch.save(outputs, f"rank-{rank}.pt")
