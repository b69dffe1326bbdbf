"""Releases outside the supported range. Each case edits the real framework in a fresh process."""

import importlib
import sys
import warnings

import pytest

import anyreduce
from anyreduce import _versions
from tests.support.processes import ROOT, caught, run
from tools.rotation import OLDER_RAYS

ADAPTERS = [("ray", "anyreduce_rllib"), ("lightning", "anyreduce_lightning")]


def use(adapter):
    module = importlib.import_module(adapter)
    if adapter == "anyreduce_rllib":
        module.configure(importlib.import_module("ray.rllib.algorithms.ppo").PPOConfig())
    else:
        module.AnyReduceStrategy()
    anyreduce.init(device="cpu")


def import_afresh(adapter):
    for name in [name for name in sys.modules if name.startswith(adapter)]:
        del sys.modules[name]
    return caught(use, adapter)


def meet_other_releases(package, adapter):
    use(adapter)
    _versions.warn_if_untested.cache_clear()
    framework, torch = sys.modules[package], sys.modules["torch"]
    framework.__version__ = torch.__version__ = "9.1.0"
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        use(adapter)
        use(adapter)

    if package == "ray":
        learner = framework.rllib.core.learner.torch.torch_learner.TorchLearner
        del learner._make_modules_ddp_if_necessary
    else:
        del framework.pytorch.strategies.DDPStrategy.setup_distributed
    changed = import_afresh(adapter)
    framework.__version__ = "2.3.0"
    return (
        [str(w.message) for w in warned if "anyreduce" in str(w.message)],
        changed,
        import_afresh(adapter),
    )


@pytest.mark.parametrize(("package", "adapter"), ADAPTERS)
def test_newer_warns_once_and_changed_or_older_is_refused(package, adapter):
    warned, changed, older = run(meet_other_releases, package, adapter)
    assert [message.split()[5] for message in warned] == [package, "torch"]
    assert isinstance(changed, anyreduce.AnyReduceError)
    assert f"{package} 9.1.0 lacks something that anyreduce relies on" in str(changed)
    assert "or newer, and this is 2.3.0" in str(older)


@pytest.mark.parametrize("dependency", [_versions.TORCH, _versions.RAY, _versions.LIGHTNING])
def test_the_range_is_the_one_that_is_declared_and_tested(dependency):
    assert (
        f'"{dependency.requirement}>={dependency.oldest}' in (ROOT / "pyproject.toml").read_text()
    )
    lanes = (ROOT / "noxfile.py").read_text()
    for end in (dependency.oldest, dependency.newest):
        assert f'"{dependency.requirement}=={end}.' in lanes


def test_every_older_ray_is_in_the_rotation():
    oldest, newest = (int(end[2:]) for end in (_versions.RAY.oldest, _versions.RAY.newest))
    assert [f"2.{minor}" for minor in range(oldest, newest)] == OLDER_RAYS
