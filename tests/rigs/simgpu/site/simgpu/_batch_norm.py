"""The CUDA-only operators that SyncBatchNorm is made of."""


def _sum_by_channel(x):
    return x.transpose(0, 1).flatten(1).sum(1)


def _like(x, by_channel):
    return by_channel.view(-1, *[1] * (x.dim() - 2))


def batch_norm_stats(x, eps):
    rows = x.transpose(0, 1).flatten(1)
    return rows.mean(1), (rows.var(1, correction=0) + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    x, means, invstds, running_mean, running_var, momentum, eps, counts
):
    total = counts.sum()
    shares = (counts / total).unsqueeze(1)
    mean = (means * shares).sum(0)
    variance = ((invstds**-2 - eps + (means - mean) ** 2) * shares).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    normal = (x - _like(x, mean)) * _like(x, invstd)
    return normal if weight is None else normal * _like(x, weight) + _like(x, bias)


def batch_norm_backward_reduce(gradient, x, mean, invstd, weight, *wanted):
    plain, centred = _sum_by_channel(gradient), _sum_by_channel(gradient * (x - _like(x, mean)))
    return plain, centred, centred * invstd, plain.clone()


def batch_norm_backward_elemt(gradient, x, mean, invstd, weight, plain, centred, counts):
    total, scale = counts.sum(), invstd if weight is None else invstd * weight
    slope = _like(x, centred / total * invstd**2)
    return (gradient - _like(x, plain / total) - (x - _like(x, mean)) * slope) * _like(x, scale)


KERNELS = [
    batch_norm_stats,
    batch_norm_gather_stats_with_counts,
    batch_norm_elemt,
    batch_norm_backward_reduce,
    batch_norm_backward_elemt,
]
