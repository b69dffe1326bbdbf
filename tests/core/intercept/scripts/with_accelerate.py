import regression
import torch
from accelerate import Accelerator

accelerator = Accelerator()
model = regression.make_model(accelerator.process_index)
optimizer = torch.optim.SGD(model.parameters(), regression.RATE)
samples = regression.samples()
loader = torch.utils.data.DataLoader(samples, len(samples) // accelerator.num_processes)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for _ in range(regression.STEPS):
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(regression.loss_on(model, batch))
        optimizer.step()
accelerator.wait_for_everyone()
regression.save(model, accelerator.process_index, seen=accelerator.gather(batch).cpu())
accelerator.end_training()
