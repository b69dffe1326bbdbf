"""Small programs that need nothing from us. Each runs in a forked process, in its own folder."""

import contextlib
import json
import logging
import multiprocessing
import os
import pickle
import socket
import sys
import time
import warnings
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed import distributed_c10d as c10d

PROGRAMS = {}
FORK = multiprocessing.get_context("fork")
SOON = timedelta(seconds=20)


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def show_error(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        print(type(error).__name__)
    else:
        print("no error")


@contextlib.contextmanager
def peer(function, *args, **kwargs):
    (process := FORK.Process(target=function, args=args, kwargs=kwargs)).start()
    yield
    process.join()
    print("peer", process.exitcode)


def add_up(rank, url=None, world_size=2, **options):
    dist.init_process_group("gloo", url, SOON, world_size, rank, **options)
    dist.all_reduce(total := torch.tensor(rank + 1))
    dist.all_reduce(total, group=dist.new_group())
    Path(f"sum-{world_size}-{rank}").write_text(str(total.item()))
    dist.barrier()
    dist.destroy_process_group()


def alone(backend="gloo"):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


@program
def falls_back_with_no_launcher():
    try:
        dist.init_process_group("gloo")
    except ValueError as error:
        print(error)


@program
def fails_with_no_launcher():
    dist.init_process_group("gloo")


@program
def gives_bad_arguments():
    one = {"rank": 0, "world_size": 1}
    for options in [
        {"init_method": "tcp://127.0.0.1", **one},
        {"init_method": "tcp://127.0.0.1:70000", **one},
        {"init_method": "tcp://127.0.0.1:1"},
        {"init_method": "pigeon://", **one},
        {"init_method": "file://", **one},
        {"init_method": "env://", **one},
        {"init_method": "env://", "store": dist.HashStore(), **one},
        {"store": dist.HashStore()},
        {"store": dist.HashStore(), "timeout": 5, **one},
        {"store": dist.HashStore(), "device_id": torch.device("cpu"), **one},
        {"store": dist.HashStore(), "colour": "red", **one},
    ]:
        show_error(dist.init_process_group, "gloo", **options)
        print(dist.is_initialized() and dist.destroy_process_group())
    show_error(alone, "cpu:gloo,cpu:gloo")
    show_error(alone, "pigeon")
    show_error(dist.TCPStore, 1, 2)
    alone()
    show_error(alone)
    show_error(dist.new_group, [3])


@program
def finds_its_port_taken():
    with socket.create_server(("127.0.0.1", 0)) as other:
        show_error(add_up, 0, f"tcp://127.0.0.1:{other.getsockname()[1]}")


@program
def waits_in_vain():
    for url in (f"tcp://127.0.0.1:{free_port()}", f"file://{Path('f').absolute()}"):
        show_error(dist.init_process_group, "gloo", url, timedelta(seconds=1), 2, 0)
    Path("f").unlink(missing_ok=True)


@program
def names_rank_0_in_two_ways():
    port = free_port()
    with peer(add_up, 1, f"tcp://127.0.0.2:{port}"):
        add_up(0, f"tcp://localhost:{port}")


@program
def opens_groups_with_fresh_peers():
    for world_size in (2, 3):
        url = f"tcp://127.0.0.1:{free_port()}"
        with contextlib.ExitStack() as peers:
            for rank in range(1, world_size):
                peers.enter_context(peer(add_up, rank, url, world_size))
            add_up(0, url, world_size)


@program
def meets_in_a_file():
    with peer(add_up, 1, url := f"file://{Path('meeting').absolute()}"):
        add_up(0, url)
    Path("meeting").unlink(missing_ok=True)  # Stock's ranks may each leave it to the other.


@program
def looks_at_its_group():
    port = free_port()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK="0", WORLD_SIZE="1")
    with warnings.catch_warnings(record=True) as caught:
        dist.init_process_group()
    group, process = dist.group.WORLD, psutil.Process()
    print(caught, dist.get_backend(), dist.get_backend_config(), type(group), group.group_name)
    print(c10d._default_pg_init_method, dist.get_pg_count(), process.children())
    print(sorted(each.laddr.ip for each in process.net_connections() if not each.raddr))
    dist.TCPStore("127.0.0.1", port).set("key", "value")
    print(pickle.loads(pickle.dumps(dist.init_process_group)) is dist.init_process_group)
    print(logging.getLogger().handlers, torch.rand(1, generator=torch.manual_seed(0)))


@program
def joins_another_job_as_serving_libraries_do():
    def join(rank, has_default):
        if has_default:
            alone()
        store = dist.FileStore("between", 2)
        group, _ = c10d._new_process_group_helper(2, rank, [], "gloo", store, "own", timeout=SOON)
        group.allreduce([total := torch.ones(1)]).wait()
        Path(f"sum-{rank}").write_text(str(total))

    with peer(join, 1, has_default=False):
        join(0, has_default=True)
    Path("between").unlink(missing_ok=True)


@program
def trains_with_a_late_peer():
    def train(rank, url):
        time.sleep(rank)
        dist.init_process_group("gloo", url, SOON, 2, rank)
        torch.manual_seed(rank)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        model(torch.randn(2)).backward()
        Path(f"gradient-{rank}").write_text(str([model.module.weight.grad, torch.rand(1)]))
        dist.barrier()

    with peer(train, 1, url := f"tcp://127.0.0.1:{free_port()}"):
        train(0, url)


@program
def compiles_its_queries():
    alone()
    for query in (
        lambda: dist.get_backend() == "gloo",
        dist.is_nccl_available,
        lambda: dist.is_backend_available("nccl"),
        lambda: dist.is_available() and dist.is_initialized(),
    ):
        add = torch.compile(lambda x, ask=query: x + ask(), backend="eager", fullgraph=True)
        show_error(lambda add=add: print(add(torch.ones(1))))


@program
def opens_unusual_groups():
    class OwnStore(dist.Store):
        def set(self, key, value):
            Path(draft := f"draft-{os.getpid()}").write_bytes(value)
            os.replace(draft, key.replace("/", "-"))

        def wait(self, keys, timeout=None):
            while not all(os.path.exists(key.replace("/", "-")) for key in keys):
                time.sleep(0.01)

        def get(self, key):
            self.wait([key])
            return Path(key.replace("/", "-")).read_bytes()

        def add(self, key, value):
            return value

    def open_each(rank, urls):
        with FakeTensorMode():
            dist.init_process_group("gloo", urls[0], SOON, 2, rank)
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo", None, SOON, 2, rank, kept := OwnStore())
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("cuda:gloo", urls[1], SOON, 2, rank)
        Path(f"opened-{rank}").write_text(type(kept).__name__)
        while len(list(Path().glob("opened-*"))) < 2:
            time.sleep(0.01)

    with peer(open_each, 1, urls := [f"tcp://127.0.0.1:{free_port()}" for _ in range(2)]):
        open_each(0, urls)
    for path in Path().iterdir():
        path.unlink()


@program
def has_a_module_named_lightning():
    Path("lightning.py").write_text("BOLTS = 1")
    sys.path.insert(0, os.getcwd())
    sys.dont_write_bytecode = True
    print(__import__("lightning").BOLTS)


def run_in_own_folder(name):
    os.chdir(name)
    for number, stream in enumerate(("stdout", "stderr"), 1):
        os.dup2(os.open(f"../{name}.{stream}", os.O_CREAT | os.O_WRONLY | os.O_APPEND), number)
    sys.stdout.reconfigure(line_buffering=True)
    PROGRAMS[name]()


if __name__ == "__main__":
    outcomes = {}
    for name in PROGRAMS:
        Path(name).mkdir()
        (process := FORK.Process(target=run_in_own_folder, args=[name])).start()
        process.join()
        outcomes[name] = {
            "exit code": process.exitcode,
            "files": {path.name: path.read_text() for path in Path(name).iterdir()},
            **{stream: Path(f"{name}.{stream}").read_text() for stream in ("stdout", "stderr")},
        }
    Path("outcomes.json").write_text(json.dumps(outcomes))
