"""Installs as a user would, outside the checkout. It needs a package index: `nox -s installed`."""

import json
import os
import shutil
import subprocess
import sys
import venv

import pytest

from tests.support.processes import ODD_NAME, ROOT

LOOPBACK_ONLY = json.loads(os.environ.get("LOOPBACK_ONLY", "[]"))
ACCOUNT = {name: os.environ[name] for name in ("HOME", "USERPROFILE") if name in os.environ}

pytestmark = pytest.mark.timeout(1200)


class User:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "env", with_pip=True)
        self._python = folder / "env" / ("Scripts" if sys.platform == "win32" else "bin") / "python"
        shutil.copytree(ROOT / "examples", folder, dirs_exist_ok=True)
        (folder / "plugins").mkdir()
        (folder / "plugins" / "__init__.py").write_text("OWNER = 'the user'")

    def pip(self, *arguments):
        # The real home folder has pip's settings.
        subprocess.run(
            [self._python, "-m", "pip", "-q", *arguments], env=os.environ | ACCOUNT, check=True
        )

    def python(self, *arguments):
        return self.command("python", *arguments)

    def command(self, name, *arguments):
        command = [*LOOPBACK_ONLY, self._python.with_name(name), *arguments]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, encoding="cp437")
        return done.stdout + done.stderr

    def torch_installed_at(self):
        (record,) = self.folder.glob("env/**/torch-*.dist-info/RECORD")
        return record, record.stat().st_mtime_ns


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    user = User(tmp_path_factory.mktemp("user") / ODD_NAME.strip().replace("#", ""))
    user.pip("install", *json.loads(os.environ["TORCH_REQUIREMENT"]))
    yield user
    shutil.rmtree(user.folder, ignore_errors=True)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    built = tmp_path_factory.mktemp("dist")
    build = [sys.executable, "-m", "build", "--outdir", built, ROOT]
    subprocess.run(build, env=os.environ | ACCOUNT, check=True)
    wheel, sdist = (next(built.glob(pattern)).as_uri() for pattern in ("*.whl", "*.tar.gz"))
    git = ROOT.as_uri().replace("file://", "git+file://localhost")  # Older pip wants a host.
    return {"wheel": wheel, "sdist": sdist, "git": git}


@pytest.mark.parametrize(
    ("source", "extra", "absent", "framework"),
    [
        ("wheel", "lightning", "rllib", "ray"),
        ("sdist", "lightning", "rllib", "ray"),
        ("git", "rllib", "lightning", "lightning"),
    ],
)
def test_the_example_runs(user, sources, source, extra, absent, framework):
    torch_before = user.torch_installed_at()
    user.pip("uninstall", "--yes", "anyreduce", framework, "pytorch-lightning")
    user.pip("install", f"anyreduce[{extra},examples] @ {sources[source]}")
    assert user.torch_installed_at() == torch_before
    assert len(list(user.folder.glob("env/**/anyreduce*/py.typed"))) == 3

    assert "Learned" in user.python(f"ppo_{extra}.py", "--device=cpu", "--ranks=2", "--target=200")
    assert user.python("-c", "import anyreduce, plugins; print(plugins.OWNER)").startswith(
        "the user"
    )
    assert user.command("anyreduce", "--version").startswith("anyreduce, version")
    checked = user.command("anyreduce", "test", extra, absent)
    assert f"PASS  {extra}: 2 ranks" in checked
    assert f"SKIP  {absent}" in checked
    assert "No module named 'pytest'" in user.python("-c", "import pytest")
    refusal = user.python("-c", f"import anyreduce_{absent}")
    assert f"needs the extra anyreduce[{absent}]" in refusal
    assert f'pip install "{framework}' in refusal


def test_enable_serves_from_a_wheel_and_is_harmless_after_pip_uninstall(user, sources):
    user.pip("install", f"anyreduce @ {sources['wheel']}")
    opens = "torch.distributed.init_process_group('nccl', 'tcp://127.0.0.1:0', None, 1, 0)"
    assert "Enabled for" in user.command("anyreduce", "enable")
    assert "is served by shm" in user.python("-W", "ignore", "-c", f"import torch; {opens}")
    user.pip("uninstall", "--yes", "anyreduce")
    assert user.python("-W", "ignore", "-c", "import torch; print('fine')").strip() == "fine"
