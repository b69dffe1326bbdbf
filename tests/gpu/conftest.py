"""What only a real GPU can show, or what simgpu's tests cover on two. One card is enough."""

import pytest
import torch


@pytest.fixture(autouse=True)
def _real_gpu():
    if not torch.cuda.device_count():
        pytest.skip("needs a real GPU")
