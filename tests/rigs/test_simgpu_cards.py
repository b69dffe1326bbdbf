"""simgpu's cards: their memory, speed, links and contexts, and the faults of consumer cards."""

import subprocess
import sys
import threading

import pytest
import torch

from tests.support.machines import Host
from tests.support.processes import caught, run

pytestmark = pytest.mark.exhaustive

MIB = 1 << 20
# CUDA counts them the other way round: cuda:0 is the larger.
UNLIKE = Host(2, cards="unlike", memory="4MiB,8MiB")


def take(mebibytes, device):
    return torch.empty(mebibytes * MIB, dtype=torch.uint8, device=device)


def free_mebibytes(index):
    import pynvml
    import simgpu

    free, total = torch.cuda.mem_get_info(index)
    listed = pynvml.nvmlDeviceGetMemoryInfo(simgpu.physical_id(index))
    assert (listed.free, listed.used, listed.total) == (free, total - free, total)
    return free / MIB


def fill_unlike_cards():
    assert (free_mebibytes(0), free_mebibytes(1)) == (8, 4)
    held = take(6, 0)
    assert isinstance(caught(take, 6, 1), torch.OutOfMemoryError)
    assert isinstance(caught(held.clone), torch.OutOfMemoryError)
    assert isinstance(caught(held.add, 1), torch.OutOfMemoryError)
    del held
    assert free_mebibytes(0) == 2
    take(8, 0)
    torch.cuda.empty_cache()
    assert free_mebibytes(0) == 8


def test_each_card_has_its_own_memory():
    run(fill_unlike_cards, host=UNLIKE, cards_each=2)


def share_a_card():
    code = "import torch; x = torch.empty(5 << 18, device=0); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as other:
        other.stdout.readline()
        assert free_mebibytes(0) == 3
        assert isinstance(caught(take, 4, 0), torch.OutOfMemoryError)
        other.kill()
    assert free_mebibytes(0) == 8


def test_processes_share_a_cards_memory_while_they_live():
    run(share_a_card, host=UNLIKE)


def milliseconds(work, device=0):
    """By events, which show the simulated time. It is far longer than this machine's own."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    stream = torch.cuda.current_stream(device)
    stream.synchronize()
    stream.record_event(start)
    work()
    stream.record_event(end)
    end.synchronize()
    return start.elapsed_time(end)


def spill():
    import simgpu

    small = torch.ones(1000, device=0)
    held = take(6, 0)
    assert (free_mebibytes(0), simgpu.counters()[0]["bytes_spilled"]) == (0, 2 * MIB + 4000)
    assert milliseconds(small.neg) >= 100
    del held
    torch.cuda.empty_cache()
    assert simgpu.counters()[0]["bytes_spilled"] == 0


def test_a_full_card_can_spill_and_slow_down():
    run(spill, host=Host(1, memory="4MiB", when_full="spills", speed="100K"))


def multiply():
    first, second = (torch.empty(10, 10, device=index) for index in range(2))

    def on_two_streams():
        with torch.cuda.stream(side := torch.cuda.Stream(0)):
            first @ first
        first @ first
        torch.cuda.current_stream(0).wait_stream(side)

    def on_both_cards():
        first @ first, second @ second
        torch.cuda.current_stream(0).wait_stream(torch.cuda.current_stream(1))

    cases = [lambda: first @ first, on_two_streams, on_both_cards]
    return [round(milliseconds(case) / 200) for case in cases]


def test_each_card_has_its_own_speed_and_two_cards_work_at_once():
    # A product is 2,000 operations: one unit of time on the first card, and three on the second.
    assert run(multiply, host=Host(2, speed="10K,3.333K"), cards_each=2) == [1, 2, 3]


def multiply_beside_a_wait():
    first, second = torch.ones(10, 10, device=0), torch.ones(10, 10, device=1)

    def work():
        second @ second
        with torch.cuda.stream(waiting := torch.cuda.Stream(0)):
            waiting.wait_stream(torch.cuda.default_stream(1))
            first @ first
        for _ in range(4):
            first @ first

    torch.cuda.synchronize(0)
    return round(milliseconds(work) / 200)


def test_a_card_works_for_one_stream_while_another_waits_and_never_for_two():
    # Three products fit before the one that waits. All five take five units, and not eight.
    assert run(multiply_beside_a_wait, host=Host(2, speed="10K,3.2K"), cards_each=2) == 5


def copy():
    import simgpu

    host, first = torch.ones(250), torch.empty(250, device=0)
    cases = [lambda: first.copy_(host), first.clone, lambda: first.to(1), first.cpu]
    times = [round(milliseconds(case) / 200) for case in cases]
    return times, [(card["bytes_sent"], card["bytes_received"]) for card in simgpu.counters()]


def test_a_copy_takes_the_time_of_its_slowest_link_and_is_counted_there():
    times, counts = run(copy, host=Host(2, link_rate="5KB,2.5KB"), cards_each=2)
    assert (times, counts) == ([1, 0, 2, 1], [(2000, 1000), (0, 1000)])


def pin():
    held, host = torch.empty(3 * MIB, dtype=torch.uint8, pin_memory=True), take(2, "cpu")
    assert "out of memory" in str(caught(host.pin_memory))
    assert torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0) == 2
    del held
    assert torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0) == 0


def test_pinned_memory_can_be_limited():
    run(pin, host=Host(1, pinned_limit="4MiB"))


def copy_between_cards():
    first = torch.ones(4, device=0)
    return first.to(1).tolist(), first.cpu().to(1).tolist(), first.clone().tolist()


def test_direct_copies_between_cards_can_corrupt():
    results = run(copy_between_cards, host=Host(2, peer_copies="corrupt"), cards_each=2)
    assert results == ([1, 1, 0, 0], [1] * 4, [1] * 4)


def ask_about_gpu_0():
    import simgpu

    torch.cuda.get_device_properties(0), torch.cuda.default_stream(0), simgpu.physical_id(0)
    torch.cuda.memory_allocated(0), torch.manual_seed(0)


def use_gpu_1_on_a_new_thread():
    (thread := threading.Thread(target=lambda: torch.ones(1, device=1).neg())).start()
    thread.join()


def complete_a_future_on_a_new_thread():
    (future := torch.futures.Future(devices=[1])).then(id)

    def complete():
        future.set_result(torch.ones(1, device=1))

    (thread := threading.Thread(target=complete)).start()
    thread.join()


def backward():
    torch.ones(1, device=1, requires_grad=True).sum().backward()


def enter_gpu_0():
    with torch.cuda.device(0):
        pass


OPENS_GPU_0 = {
    ask_about_gpu_0: False,
    use_gpu_1_on_a_new_thread: False,
    backward: False,
    enter_gpu_0: True,
    complete_a_future_on_a_new_thread: True,
}


def contexts_after(action):
    torch.cuda.set_device(1)
    action()
    return [torch._C._cuda_hasPrimaryContext(index) for index in range(2)]


@pytest.mark.gpu
@pytest.mark.parametrize("host", [Host(2)], ids=str)
@pytest.mark.parametrize("action", OPENS_GPU_0)
def test_what_opens_a_context(host, action):
    assert run(contexts_after, action, host=host, cards_each=2) == [OPENS_GPU_0[action], True]


def test_a_job_fails_if_a_process_opens_two_cards():
    with pytest.raises(AssertionError, match=r"contexts on GPUs \[0, 1\]"):
        run(contexts_after, enter_gpu_0, host=UNLIKE)
