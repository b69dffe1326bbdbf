"""Which releases of torch and the frameworks are supported, and what happens outside them."""

import contextlib
import dataclasses
import functools
import importlib
import re
import warnings
from collections.abc import Iterator

from anyreduce._errors import DependencyError


@dataclasses.dataclass(frozen=True)
class Dependency:
    package: str
    requirement: str
    oldest: str
    newest: str  # That was tested. pyproject.toml has no upper bounds, so pip never downgrades.

    def is_at_least(self, release: str) -> bool:
        return is_at_least(self.package, release)

    @contextlib.contextmanager
    def adapting(self, extra: str) -> Iterator[None]:
        """Wrap the import of an adapter, to say what to install if that fails."""
        install = f'Run: pip install "{self.requirement}>={self.oldest}"'
        try:
            if not self.is_at_least(self.oldest):
                raise DependencyError(
                    f"anyreduce needs {self.package} {self.oldest} or newer, and this is "
                    f"{version_of(self.package)}.\n{install}"
                )
            yield
        except DependencyError:
            raise
        except (ImportError, AttributeError) as error:
            name = getattr(error, "name", None) or ""
            if isinstance(error, ModuleNotFoundError) and not name.startswith(f"{self.package}."):
                missing = DependencyError(
                    f"anyreduce_{extra} needs the extra anyreduce[{extra}], and there is no module "
                    f"named {name!r}.\n{install}"
                )
                missing.name = name  # As of any ImportError. Our others have none.
                raise missing from error
            raise DependencyError(
                f"{self.package} {version_of(self.package)} lacks something that anyreduce relies "
                f"on, and training could go wrong without it: {error}\nUpdate anyreduce, or run: "
                f'pip install "{self.requirement}=={self.newest}.*"'
            ) from error


TORCH = Dependency("torch", "torch", "2.4", "2.16")
RAY = Dependency("ray", "ray[rllib]", "2.41", "2.61")
LIGHTNING = Dependency("lightning", "lightning", "2.4", "2.6")
# The packages that each adapter serves. The core has the adapters' names only, as anyreduce_NAME.
ADAPTERS = {"lightning": ("lightning", "pytorch_lightning"), "rllib": ("ray",)}


@functools.cache
def warn_if_untested(dependency: Dependency) -> None:
    """Warn, once in each process, of a release newer than any that was tested."""
    if _release(version := version_of(dependency.package))[:2] > _release(dependency.newest):
        warnings.warn(
            f"anyreduce was tested up to {dependency.package} {dependency.newest}, and this is "
            f"{version}. If something fails, update anyreduce or go back to that.",
            stacklevel=3,
        )


def is_at_least(package: str, release: str) -> bool:
    return _release(version_of(package)) >= _release(release)


def is_preview_of(package: str, release: str) -> bool:
    """Whether it is a nightly on the way to `release`, as a Jetson's or a container's torch is."""
    return bool(re.match(rf"{re.escape(release)}(\.0)?\.?(a|dev)", version_of(package)))


def version_of(package: str) -> str:
    return str(getattr(importlib.import_module(package), "__version__", "unversioned"))


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"[0-9]+", version)[:3])
