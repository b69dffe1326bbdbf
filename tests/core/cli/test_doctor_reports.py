"""Saved reports, replayed. To make a user's report a test, put it in reports/."""

import io
import json
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from anyreduce import OptionError
from anyreduce._cli.arguments import anyreduce as command_line
from anyreduce._cli.doctor import document
from anyreduce._cli.doctor.diagnosis import diagnose
from anyreduce._cli.doctor.findings import Card, Device, DirectCopies, Driver, DriverGpu
from anyreduce._cli.doctor.text import render
from tests.support.fuzz import json_values, strung_from

REPORTS = Path(__file__).with_name("reports")
THREE_GPUS = document.load((REPORTS / "simgpu_curable_nccl.json").read_bytes())


def diagnosis_of(diagnosis):
    """All but the wording, which a later release may improve."""
    return (
        [(gpu["physical_gpu"], gpu["device"], gpu["state"]) for gpu in diagnosis["gpus"]],
        {status["backend"]: status["state"] for status in diagnosis["backends"]},
        len(diagnosis["problems"]),
        diagnosis["auto"],
    )


@pytest.mark.parametrize("encoding", ["ascii", "utf-16", "utf-8-sig"])  # PowerShell writes these.
@pytest.mark.parametrize("path", sorted(REPORTS.glob("*.json")), ids=lambda path: path.stem)
def test_a_saved_report_opens_whole_and_is_diagnosed_as_it_was(path, encoding):
    saved, data = json.loads(path.read_bytes()), path.read_text().encode(encoding)
    result = CliRunner().invoke(command_line, ["doctor", "--json", "--replay", "-"], input=data)
    replayed = json.loads(result.output)
    assert replayed["findings"] == saved["findings"]
    assert diagnosis_of(replayed["diagnosis"]) == diagnosis_of(saved["diagnosis"])
    assert result.exit_code == bool(saved["diagnosis"]["problems"])


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"", "not a report"),
        (b"\xff\xfe\x00", "not a report"),
        (b"[1]", "names no format"),
        (b'{"format": 1, "findings": {"anyreduce": 1}}', r"\$\.anyreduce"),
        (b'{"format": 2}', "Update anyreduce"),
    ],
)
def test_what_is_no_report_is_refused(data, complaint):
    with pytest.raises(OptionError, match=complaint):
        document.load(data)


@pytest.mark.parametrize("name", ["cuda:cuda", "cuda:", "cuda:²", "cpu", ""])
def test_a_report_that_misnames_a_gpu_is_refused(name):
    report = json.loads((REPORTS / "simgpu_curable_nccl.json").read_bytes())
    report["findings"]["torch"]["devices"][0]["device"] = name
    with pytest.raises(OptionError, match=r"devices\[0\]\.device"):
        document.load(json.dumps(report).encode())


def places(value):
    """Each container in a JSON document, with each of its keys."""
    keys = (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    )
    return [place for key in keys for place in [(value, key), *places(value[key])]]


WORDS = ("cuda", "cuda:", "cuda:1", "xpu:0", "mps:0", "cpu", "nccl", "gloo", "shm", "AMD", "0,0")
TEXT = strung_from(*WORDS, "9" * 5000, "x", "٣", "²", "\n", "\ud800", " ", ".", most=2)
SAME_KIND = {str: TEXT, type(None): TEXT | st.integers(), int: st.integers(), list: st.just([])}


@settings(max_examples=500)
@given(st.sampled_from(sorted(REPORTS.glob("*.json"))), st.data())
def test_a_damaged_report_is_refused_or_diagnosed(path, data):
    report = json.loads(path.read_bytes())
    for _ in range(data.draw(st.integers(1, 3))):
        spots = places(report["findings"])
        container, key = spots[data.draw(st.integers(0, len(spots) - 1))]
        container[key] = data.draw(SAME_KIND.get(type(container[key]), json_values) | st.none())
    try:
        findings = document.load(json.dumps(report).encode())
    except OptionError:
        reject()  # Hypothesis fails a test that rejects nearly every example.
    diagnosis = diagnose(findings)
    assert "Platform" in render(findings, diagnosis)
    assert document.load(document.dump(findings, diagnosis).encode()) == findings


@given(st.binary() | json_values.map(lambda value: json.dumps({"format": 1, "findings": value})))
def test_noise_is_no_report(noise):
    with pytest.raises(OptionError):
        document.load(noise if isinstance(noise, bytes) else noise.encode())


@pytest.mark.parametrize("item", [b"[],", b"{},", b'{"":0},', b"[[[]]],", b"1.5,"])
def test_the_longest_file_that_is_read_takes_little_memory(item):
    data = b"[" + item * ((document.LONGEST - 3) // len(item)) + b"0]"
    tracemalloc.start()
    try:
        with pytest.raises(OptionError, match="names no format"):
            document.load(data)
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def test_an_endless_report_is_refused_unread():
    class Endless(io.BytesIO):
        def read(self, size=-1):
            assert size >= 0
            return b" " * size

    result = CliRunner().invoke(command_line, ["doctor", "--replay", "-"], input=Endless())
    assert "longer than any" in str(result.exception)


def examine(mask=None, seen=(0, 1, 2), torch=None, **changes):
    """The problems and the text for the machine with three GPUs, of which torch has `seen`."""
    devices = tuple(Device(f"cuda:{i}", str(gpu), "simgpu") for i, gpu in enumerate(seen))
    findings = replace(
        THREE_GPUS,
        torch=replace(THREE_GPUS.torch, **{"devices": devices, **(torch or {})}),
        **{"variables": {} if mask is None else {"CUDA_VISIBLE_DEVICES": mask}, **changes},
    )
    diagnosis = diagnose(findings)
    text = render(findings, diagnosis)
    assert text.isascii()
    return diagnosis.problems, " ".join(text.split())


@pytest.mark.parametrize(
    ("mask", "seen", "words"),
    [
        ("'1'", (), "the quotes are part of its value"),
        ("0,0", (), "it repeats GPU 0"),
        ("3", (), "this machine has no GPU 3"),
        ("0,7,1", (0,), "this machine has no GPU 7"),
        ("0 1", (0,), "Separate GPUs with commas"),
    ],
)
def test_a_mask_that_hides_gpus_by_accident_is_the_one_problem(mask, seen, words):
    problems, text = examine(mask, seen)
    assert len(problems) == 1
    assert words in text


@pytest.mark.parametrize(("mask", "seen"), [("", ()), ("-1", ()), ("1", (1,)), ("2,1", (2, 1))])
def test_a_deliberate_mask_is_no_problem(mask, seen):
    problems, text = examine(mask, seen)
    assert problems == []
    assert text.count("hidden by CUDA_VISIBLE_DEVICES") == 3 - len(seen)


def test_one_gpu_gets_lines_to_paste_that_need_no_backend():
    _, text = examine("1", (1,))
    assert "One rank runs on cuda:0, and needs no backend" in text
    assert "num_learners=0, num_gpus_per_learner=1" in text
    assert 'Trainer(accelerator="cuda", devices=1, strategy="anyreduce")' in text


def test_a_gpu_that_fails_is_left_out_of_the_advice():
    too_new = Device("cuda:1", "1", error="CUDA error: no kernel image is available")
    devices = (Device("cuda:0", "0"), too_new, Device("cuda:2", "2"))
    (problem,), text = examine(torch={"devices": devices})
    assert "not built for this model of GPU" in problem.fix
    assert "devices=[0, 2]" in text


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"driver": Driver("AMD", gpus=(DriverGpu("0", "Radeon"),))}, "Install a ROCm build"),
        ({"system": replace(THREE_GPUS.system, jetson="Jetson Orin")}, "NVIDIA's own build"),
        ({}, "Install a CUDA build"),
    ],
)
def test_the_fix_for_a_cpu_only_wheel_fits_the_machine(changes, words):
    (problem,), _ = examine(seen=(), torch={"cuda": None}, **changes)
    assert words in problem.fix


def test_a_named_backend_that_fails_is_a_problem():
    (problem,), text = examine(variables={"ANYREDUCE_BACKEND": "nccl"})
    assert 'backend="nccl" was asked for' in problem.cause
    assert "auto picks nothing" in text


ALIKE = Card("cuda:0", 12 << 30, 1.0, 12_000_000_000, 1, 4, 8, "WDDM")
SPLIT = "model = anyreduce.split(model, chunks=4)"


@pytest.mark.parametrize(
    ("second", "reason", "line"),
    [
        (
            {"memory_bytes": 11 << 30, "speed": 0.75},
            "a process on each",
            "anyreduce run -n 2 train.py",
        ),
        ({"memory_bytes": 8 << 30}, "cuda:1 has less memory", SPLIT),
        ({"speed": 0.5}, "cuda:1 is slower", SPLIT),
        ({"copy_bytes_per_second": 5_000_000_000}, "cuda:1 is in a slow slot", SPLIT),
        ({"pcie_lanes": 4}, "cuda:1 is in a slow slot", SPLIT),
    ],
)
def test_the_verdict_ends_with_the_line_that_suits_the_cards(second, reason, line):
    _, text = examine("0,1", (0, 1), cards=(ALIKE, replace(ALIKE, device="cuda:1", **second)))
    assert "cuda:0 12 GiB 1.00 4.0 x8 12 GB/s 1 WDDM" in text
    assert reason in text
    assert text.endswith(line)


def test_one_gpu_needs_no_n_and_a_torch_without_distributed_cannot_use_it():
    assert examine("1", (1,))[1].endswith("anyreduce run train.py")
    assert examine(torch={"built_with": ()})[1].endswith(SPLIT)


@pytest.mark.parametrize("path", sorted(REPORTS.glob("*.json")), ids=lambda path: path.stem)
def test_a_fix_is_offered_only_where_something_needs_doing(path):
    findings = document.load(path.read_bytes())
    text = render(findings, diagnosis := diagnose(findings))
    needs_nothing = not (diagnosis.problems or diagnosis.risks)
    assert ("Nothing needs doing." in text) == ("Fix" not in text) == needs_nothing


@pytest.mark.parametrize("container", ["Docker", "Kubernetes", None])
def test_a_small_dev_shm_is_a_warning(container):
    system = replace(THREE_GPUS.system, dev_shm_bytes=64 << 20, container=container)
    problems, text = examine(system=system)
    assert "WARNING /dev/shm has only 64 MiB. DataLoader workers" in text
    assert ("--shm-size=8g" in text, "Nothing needs" in text, problems) == (True, False, [])


def test_direct_copies_that_could_not_be_tried_are_not_called_broken():
    untried = DirectCopies("direct copies could not be tried: the probe ended with exit code 1")
    _, text = examine(cards_error="the process hung for 120 s", direct_copies=untried)
    assert "could not be measured: the process hung" in text
    assert "WARNING Some checks of the GPUs could not run" in text
    assert ("could not be tried" in text, "broken" in text) == (True, False)
