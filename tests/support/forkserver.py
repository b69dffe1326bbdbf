"""Starts a Python program by forking a server that has imported torch already.

A forked process is as unlike its siblings as a new one would be: it has its own session,
environment and random state, and successive ones come from servers with different hash seeds.
No server imports anyreduce. This module imports only the standard library.
"""

import contextlib
import functools
import gc
import hashlib
import importlib
import inspect
import json
import os
import re
import runpy
import select
import signal
import socket
import subprocess
import sys
import time
import types
from pathlib import Path

if sys.platform == "linux":
    import fcntl

# Names a private folder. The servers listen there, and end when it is removed.
FOLDER_VARIABLE = "TESTS_SESSION_FOLDER"
HASH_SEEDS = 2
PRELOADS = {
    "torch": ("torch", "torch._dynamo", "hypothesis", "psutil", "pytest"),  # Optimizers use dynamo.
    "lightning": ("lightning",),
    "rllib": ("ray.rllib.algorithms", "ray.rllib.algorithms.ppo"),
}
# No import reads these. Any other difference in the environment takes another server.
_READ_LATER = re.compile(
    r"(LOCAL_|NODE_)?(RANK|WORLD_SIZE)|(MASTER|ANYREDUCE|PYTEST|SLURM)_.*"
    r"|GLOO_SOCKET_IFNAME|USE_LIBUV|SIMGPU_(COUNT|DRIVER|NCCL_CURE|NO_HOST_REGISTER)"
    r"|SIMGPU_(CARDS|NVML|TORCH_FINDS_NVML|STATS|SPECIFICATIONS|WHEN_FULL|PINNED_LIMIT|PEER_COPIES)"
    r"|PYTHONIOENCODING"
)
# Of simgpu's modes, only these change what importing torch does.
_MODES_READ_ON_IMPORT = {"NCCL_SIMGPU": "absent", "GLOO_SIMGPU": "no-transport"}
_IDLE_SECONDS = 60
_LONGEST_MESSAGE = 1 << 17

# In a forked process: the `preload` and the `server_environment()` that it came from.
origin = None


def server_environment(preload, env):
    """The part of `env` that a server must have been started with."""
    kept = {name: value for name, value in env.items() if not _READ_LATER.fullmatch(name)}
    if preload != "rllib":  # Ray reads it as it is imported.
        kept.pop("CUDA_VISIBLE_DEVICES", None)
    for name, mode in _MODES_READ_ON_IMPORT.items():
        if kept.get(name, mode) != mode:
            kept[name] = "working"
    return kept


class ForkedProcess:
    """Runs `python *arguments`, with the interface of Popen. It is killed if its starter ends.

    `server` is a key of PRELOADS, a `server_environment()`, and a number that picks the hash seed.
    """

    def __init__(self, server, arguments, env, cwd, streams, *, detached=False):
        self.args, self.returncode = [str(each) for each in arguments], None
        self._socket, self._log = _connect(*server)
        request = {"arguments": self.args, "env": env, "cwd": str(cwd), "detached": detached}
        request["origin"] = server[:2]
        socket.send_fds(self._socket, [json.dumps(request).encode()], streams)

    @functools.cached_property
    def pid(self):
        """Asked for late, so that several servers can start at once."""
        return self._receive()

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if self.pid and self.returncode is None:
            if not select.select([self._socket], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._socket:
                self.returncode = self._receive()
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _receive(self):
        try:
            return int(self._socket.recv(32))
        except (OSError, ValueError) as error:
            raise RuntimeError(f"The fork server has failed:\n{self._log.read_text()}") from error


def start_servers(preload, env):
    for number in range(HASH_SEEDS):
        _connect(preload, env, number)[0].close()


def _connect(preload, env, number):
    identity = json.dumps([preload, env, number % HASH_SEEDS], sort_keys=True)
    address = Path(env[FOLDER_VARIABLE], hashlib.sha256(identity.encode()).hexdigest()[:12])
    connection, log = _new_socket(), address.with_suffix(".log")
    with _locked(address):
        if connection.connect_ex(str(address)):
            address.unlink(missing_ok=True)
            with _new_socket() as listener, log.open("wb") as output:
                listener.bind(str(address))
                listener.listen(64)  # Requests wait here while the server imports.
                _start_server(preload, env, number, listener.fileno(), output.fileno())
                connection.connect(str(address))
    return connection, log


def _start_server(preload, env, number, listener, output):
    """It is no child of this process, which may belong to a job that must leave none."""
    arguments, folder = ["-m", __spec__.name, *PRELOADS[preload]], env[FOLDER_VARIABLE]
    if preload == "torch":
        command = ["setsid", "--fork", sys.executable, *arguments]
        subprocess.run(command, env=env, cwd=folder, stdin=listener, stdout=output, stderr=output)
    else:
        base, streams = (
            ("torch", server_environment("torch", env), number),
            [listener, output, output],
        )
        ForkedProcess(base, arguments, env, folder, streams, detached=True)


def _new_socket():
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


@contextlib.contextmanager
def _locked(address):
    with address.with_suffix(".lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _serve():
    """Returns only in a child, with its request and its standard streams."""
    listener = socket.socket(fileno=os.dup(0))
    address, starters, last_used = Path(listener.getsockname()), {}, time.monotonic()
    while address.exists():
        ready = select.select([listener, *starters.values()], [], [], 0.01 if starters else 1)[0]
        for pid, starter in list(starters.items()):
            last_used = time.monotonic()
            if starter in ready:  # It has hung up.
                os.kill(pid, signal.SIGKILL)
            ended, status = os.waitpid(pid, 0 if starter in ready else os.WNOHANG)
            if ended:
                with starters.pop(pid), contextlib.suppress(OSError):
                    starter.send(b"%d" % os.waitstatus_to_exitcode(status))
        if listener in ready:
            starter = listener.accept()[0]
            message, streams, *_ = socket.recv_fds(starter, _LONGEST_MESSAGE, 3)
            if not message:
                continue
            request = json.loads(message)
            if (pid := os.fork()) == 0:
                for inherited in (listener, starter, *starters.values()):
                    inherited.close()
                return request, streams
            for stream in streams:
                os.close(stream)
            with contextlib.suppress(OSError):
                starter.send(b"%d" % pid)
            if not request["detached"]:
                starters[pid] = starter
        elif time.monotonic() - last_used > _IDLE_SECONDS and _memory_is_short():
            with _locked(address):
                if not select.select([listener], [], [], 0)[0]:
                    address.unlink()
    for pid in starters:
        os.kill(pid, signal.SIGKILL)
    os._exit(0)


def _memory_is_short():
    """A server holds about 200 MB, and takes seconds to start again."""
    return sys.modules["psutil"].virtual_memory().available < 4 << 30


def _become(request, streams):
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["cwd"])
    set_by_imports = dict(os.environ.items() - request["origin"][1].items())
    os.environ.clear()
    os.environ.update(set_by_imports | request["env"])
    for stream in (sys.stdout, sys.stderr):
        errors = "strict" if stream is sys.stdout else stream.errors
        stream.reconfigure(encoding=os.environ.get("PYTHONIOENCODING", "utf-8"), errors=errors)
    sys.modules["torch"].default_generator.seed()
    sys.modules["numpy"].random.seed()
    importlib.import_module(__spec__.name).origin = request["origin"]


def _run(first, *others):
    """As in a new interpreter, and not in runpy's public calls, globals last until the exit."""
    sys.modules["__main__"] = program = types.ModuleType("__main__")
    if first == "-m":
        sys.argv, sys.path[0] = list(others), os.getcwd()
        runpy._run_module_as_main(others[0])
    else:
        program.__file__ = os.path.abspath(first)
        sys.argv, sys.path[0] = [first, *others], os.path.dirname(program.__file__)
        exec(compile(Path(first).read_bytes(), program.__file__, "exec"), vars(program))


def main():
    gc.disable()
    for module in sys.argv[1:]:
        importlib.import_module(module)
    # Ray calls inspect.stack() often, which would search every module for each frame of runpy's.
    inspect.modulesbyfile["<frozen runpy>"] = "runpy"
    gc.freeze()  # Or each child's collector would copy every page.
    gc.enable()
    request, streams = _serve()
    _become(request, streams)
    _run(*request["arguments"])


if __name__ == "__main__":
    main()
