"""A real Jupyter kernel."""

import contextlib
import textwrap

import psutil
from jupyter_client.blocking import BlockingKernelClient
from jupyter_client.connect import write_connection_file

from tests.support.processes import TIMEOUT, Job, wait_until


class Kernel:
    def __init__(self, job, python=None):
        self.job = job
        file, _ = write_connection_file(str(job.folder / "kernel.json"), ip="127.0.0.1")
        self.process = job.start("-m", "ipykernel_launcher", "-f", file, python=python)
        self.client = BlockingKernelClient(connection_file=file)
        self.client.load_connection_file()
        self.client.start_channels()
        wait_until(self._answers, TIMEOUT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_channels()

    def _answers(self):
        assert self.process.poll() is None
        with contextlib.suppress(RuntimeError):
            return self.client.wait_for_ready(5) is None

    def run(self, cell):
        """What the cell shows, and its error if it has one."""
        shown = []
        reply = self.client.execute_interactive(
            textwrap.dedent(cell),
            timeout=TIMEOUT,
            output_hook=lambda message: shown.append(message["content"].get("text", "")),
        )["content"]
        print(*shown, *reply.get("traceback", ()))
        return "".join(shown), "".join(reply.get("traceback", ()))

    def succeed(self, cell):
        shown, error = self.run(cell)
        assert not error
        return shown

    def ranks(self):
        children = psutil.Process(self.process.pid).children()
        return [child for child in children if "anyreduce._launch" in child.cmdline()]


@contextlib.contextmanager
def notebook(host, first_cell):
    utf8 = {"PYTHONIOENCODING": "utf-8"}  # It prints its folder.
    with Job(host=host, env=utf8) as job, Kernel(job) as kernel:
        kernel.succeed(first_cell)
        yield kernel
