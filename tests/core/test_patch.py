import sys
import types

import cloudpickle
import pytest

from anyreduce._patch import patch, replace


@pytest.fixture
def stock():
    class Stock:
        def method(self, value, *, scale=1):
            """The manual."""
            return value * scale

        @classmethod
        def made_by(cls):
            return cls.__name__

        @property
        def size(self):
            return 3

    return Stock


def test_methods_class_methods_and_properties_stay_what_they_were(stock):
    for name in ("method", "made_by", "size"):
        patch(stock, name)(lambda original, *args, **kwargs: 2 * original(*args, **kwargs))
    child = type("Child", (stock,), {})()
    assert (child.method(5, scale=10), child.made_by(), child.size) == (100, "ChildChild", 6)
    assert stock.method.__doc__ == "The manual."


def test_a_target_that_is_gone_or_needs_other_arguments_is_refused_and_left_alone(stock):
    with pytest.raises(AttributeError, match="renamed"):
        patch(stock, "renamed")(lambda original, self: 0)
    with pytest.raises(AttributeError, match="renamed"):
        replace(stock, "renamed", 0)
    with pytest.raises(AttributeError, match="too many positional arguments"):
        patch(stock, "method")(lambda original, self: 0)
    assert stock().method(5) == 5


def test_a_replacement_for_a_block_is_undone_also_after_an_error():
    owner = types.SimpleNamespace(old=1)

    def fail_inside():
        with replace(owner, "old", 2), replace(owner, "new", 3, must_exist=False):
            raise KeyError(dict(vars(owner)))

    with pytest.raises(KeyError) as raised:
        fail_inside()
    assert (raised.value.args, vars(owner)) == (({"old": 2, "new": 3},), {"old": 1})


def test_a_patch_of_an_imported_or_inherited_function_is_pickled_by_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "theirs", theirs := types.ModuleType("theirs"))
    exec("from textwrap import TextWrapper, dedent\nclass Child(TextWrapper): pass", vars(theirs))
    for owner, name in ((theirs, "dedent"), (theirs.Child, "fill")):
        patch(owner, name)(lambda original, *args: original(*args))
        stored = cloudpickle.dumps(getattr(owner, name))
        assert b"anyreduce" not in stored
        assert cloudpickle.loads(stored) is getattr(owner, name)
