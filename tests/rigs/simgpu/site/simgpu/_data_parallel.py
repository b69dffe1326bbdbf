"""The bindings beneath nn.DataParallel. Where torch has NCCL, two of them go through it."""

import os


def _as_nccl_copies(tensor, device):
    """Past torch's copy_(), and so past any kernel that a program has put in its way."""
    copy = tensor.detach().cpu().contiguous()
    if os.environ["CUDA_SIMGPU_PEER_COPIES"] != "working" and tensor.device.index != device:
        copy.view(-1)[copy.numel() // 2 :] = 0
    return copy.cuda(device)


def add_bindings(C):
    has_nccl = os.environ["NCCL_SIMGPU"] != "absent" and os.environ["SIMGPU_DISTRIBUTED"] == "1"

    def broadcast(tensors, devices, buffer_size):
        copy = _as_nccl_copies if has_nccl else lambda tensor, device: tensor.detach().cuda(device)
        return [
            list(tensors),
            *([copy(each, device) for each in tensors] for device in devices[1:]),
        ]

    def scatter(tensor, devices, sizes, dim, streams):
        chunks = tensor.split(sizes, dim) if sizes else tensor.chunk(len(devices), dim)
        return [chunk.cuda(device) for chunk, device in zip(chunks, devices, strict=False)]

    def gather(tensors, dim, destination):
        import torch

        return torch.cat(
            [each.to("cpu" if destination < 0 else destination) for each in tensors], dim
        )

    def reduce(inputs, output, *_):
        output.copy_(sum(_as_nccl_copies(each, output.device.index) for each in inputs))

    vars(C).update(_broadcast_coalesced=broadcast, _scatter=scatter, _gather=gather)
    if has_nccl:
        vars(C).update(_nccl_reduce=reduce, _nccl_all_reduce=None)  # torch only looks for that.
