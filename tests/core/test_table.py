"""The core's table fits the installed torch, and a release that lacks a row's name is refused."""

import importlib
import importlib.util
import sys
import types

import pytest
import torch
import torch.distributed as dist

import anyreduce
from anyreduce._errors import DependencyError
from anyreduce._table import Name, Patch, install, install_on_import
from anyreduce._torch import table
from tests.support.processes import caught, run, run_ranks


@pytest.mark.quick
def test_every_row_resolves():
    for_gpus = (table.FOR_GPUS, table.OUR_GROUP_ON_GPUS)
    sections = (rows for rows in table.TABLE.values() if rows not in for_gpus)
    rows = [row for rows in (*sections, *for_gpus * torch.backends.cuda.is_built()) for row in rows]
    rows = [row for row in rows if importlib.util.find_spec(row.package) and row.applies]
    assert len(rows) > 40
    install(rows)  # No row has a handler, so this only checks.


def open_a_group_without(owner, name):
    delattr(importlib.import_module(owner), name)
    return caught(anyreduce.init, "shm", "cpu")


@pytest.mark.exhaustive
@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_a_torch_that_lacks_a_name_is_refused_when_a_group_needs_it():
    lacking = "torch.distributed.distributed_c10d", "_resolve_process_group"
    for error in run_ranks(open_a_group_without, 2, *lacking):
        assert isinstance(error, DependencyError)
        assert f"torch {torch.__version__} lacks something that anyreduce relies on" in str(error)
        assert "has no '_resolve_process_group'" in str(error)


def import_theirs(folder):
    sys.path.insert(0, str(folder))
    install_on_import([Patch("theirs._inner", "old_name", "A reason")], {"old_name": print})
    return "theirs" in sys.modules, caught(importlib.import_module, "theirs")


@pytest.mark.exhaustive
def test_a_private_module_that_is_gone_is_noticed_when_its_package_is_imported(tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "__init__.py").write_text("__version__ = '3.1'")
    was_imported, error = run(import_theirs, tmp_path)
    assert not was_imported
    assert isinstance(error, DependencyError)
    assert "theirs 3.1 lacks" in str(error)


@pytest.fixture
def theirs(monkeypatch):
    monkeypatch.setitem(sys.modules, "theirs", module := types.ModuleType("theirs"))
    source = "class Stock:\n def method(self, first, second):\n  self.kept = first\n  return 1"
    exec(source, vars(module))
    return module


def test_a_row_finds_attributes_of_instances_and_parameters_in_their_order(theirs):
    install(
        [Name("theirs:Stock", "kept method", ""), Name(theirs.Stock, "method", "", takes="second")]
    )
    with pytest.raises(AttributeError, match=r"has no 'renamed'\. \(To save it\)"):
        install([Name("theirs:Stock", "kept renamed", "To save it")])
    for takes in ("third", "second first"):
        with pytest.raises(AttributeError, match="no longer takes"):
            install([Name("theirs:Stock", "method", "", takes=takes)])


@pytest.mark.parametrize(
    ("version", "result"), [("2.5.1", 1), ("2.6.0a0+nv24.12", 2), ("2.6.0+cpu", 2), ("2.10.0", 1)]
)
def test_a_patch_is_made_only_on_its_releases(theirs, version, result):
    theirs.__version__ = version
    install([Patch(theirs.Stock, "method", "", lambda *_: 2, since="2.6", before="2.10")])
    assert theirs.Stock().method(0, 0) == result


def test_only_a_nightly_may_lack_a_name_of_its_release(theirs):
    """A Jetson's torch, and that of NVIDIA's containers, is cut before the release."""
    row = Name("theirs:Stock", "newer", "", since="2.6")
    for theirs.__version__ in ("2.6.0a0+df5bbc0.nv24.12", "2.6.0.dev20241201"):
        install([row])
    for theirs.__version__ in ("2.6.0", "2.7.0a0"):
        with pytest.raises(AttributeError, match="newer"):
            install([row])


def test_a_method_that_is_still_called_is_missed_but_a_wrapped_constructor_is_trusted(theirs):
    exec("class Other:\n def __init__(self):\n  self.kept = self.gone()", vars(theirs))
    with pytest.raises(AttributeError, match="gone"):
        install([Name("theirs:Other", "gone", "")])
    stock = theirs.Other.__init__
    theirs.Other.__init__ = lambda self: stock(self)
    install([Name("theirs:Other", "kept", "")])


@pytest.mark.exhaustive
def test_a_generated_constructor_is_checked_like_any_other(theirs):
    exec("def __init__(self):\n self.made = 1", generated := {})
    theirs.Stock.__init__ = generated["__init__"]
    assert theirs.Stock.__init__.__module__ is None
    install([Name("theirs:Stock", "made kept", "")])
    with pytest.raises(AttributeError, match="has no 'renamed'"):
        install([Name("theirs:Stock", "renamed", "")])


@pytest.mark.exhaustive
def test_a_handler_that_fits_no_row_is_refused(theirs):
    rows = [Patch("theirs:Stock", "method", "")]
    with pytest.raises(KeyError, match=r"Stock\.metod"):
        install_on_import(rows, {"Stock.metod": lambda *_: 2})
    install_on_import(rows, {"Stock.method": lambda *_: 2})
    assert theirs.Stock().method(0, 0) == 2
