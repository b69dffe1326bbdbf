"""Other people's trainers from PyPI, unedited, on simulated GPUs: `nox -s projects`."""

import csv
import json
import math
import os
import random
from pathlib import Path

import pytest

from tests.core.intercept.test_no_distributed import JETSON
from tests.core.intercept.test_serving import (
    SCRIPTS,
    TORCHRUN,
    WINDOWS_PC,
    assert_as_one_process,
    train,
    train_by,
)
from tests.rllib.driver.test_unedited import OPTED_IN, UTF8
from tests.support.docs import documented

pytestmark = pytest.mark.projects


def draw_boxes(folder):
    """A dataset for detection, with one square in each picture."""
    from PIL import Image, ImageDraw

    generator = random.Random(0)
    for kind in ("images", "labels"):
        (folder / kind).mkdir()
    for number in range(8):
        x, y = generator.randrange(16, 48), generator.randrange(16, 48)
        image = Image.new("RGB", (64, 64))
        ImageDraw.Draw(image).rectangle([x - 12, y - 12, x + 12, y + 12], "white")
        image.save(folder / "images" / f"{number}.png")
        (folder / "labels" / f"{number}.txt").write_text(f"0 {x / 64} {y / 64} 0.375 0.375")
    settings = {"path": str(folder), "train": "images", "val": "images", "names": ["square"]}
    (folder / "data.yaml").write_text(json.dumps(settings))


@pytest.mark.parametrize(("host", "device"), [(WINDOWS_PC, "0,1"), (JETSON, "0")], ids=str)
def test_ultralytics(host, device, tmp_path):
    draw_boxes(tmp_path)
    (tmp_path / "Ultralytics").mkdir()
    (tmp_path / "Ultralytics" / "Arial.ttf").touch()  # Or it would be downloaded.
    command = documented("anyreduce run yolo train model=yolo11n.yaml data=data.yaml device=0,1")
    more = f"device={device} epochs=2 imgsz=64 batch=4 workers=0 plots=False".split()
    files = {"data.yaml": tmp_path / "data.yaml"}
    offline = {"YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": tmp_path}
    _, output = train_by(
        command, *more, f"project={tmp_path}", host=host, env=UTF8 | offline, files=files
    )
    assert output.count("is served by shm") == (host.gpus > 1)
    assert "CUDA:0 (simgpu" in output
    epochs = list(csv.DictReader((tmp_path / "train" / "results.csv").read_text().splitlines()))
    assert [0 < float(epoch["train/cls_loss"]) < math.inf for epoch in epochs] == [True] * 2
    assert (tmp_path / "train" / "weights" / "last.pt").exists()


def test_ignite_which_checks_for_nccl_first():
    ranks, output = train(*TORCHRUN.split(), SCRIPTS / "with_ignite.py")
    assert_as_one_process(ranks)
    assert "NCCL is reported as available" in output


@pytest.mark.parametrize(
    ("example", "host", "backend"),
    [
        ("learners.separate_vf_lr_and_optimizer", JETSON, "none"),
        ("multi_agent.multi_agent_cartpole --num-agents 2", WINDOWS_PC, "shm"),
    ],
    ids=["one_gpu", "two_gpus"],
)
def test_rllibs_own_examples(example, host, backend):
    line = f"-m ray.rllib.examples.{example} --num-learners {host.gpus} --num-gpus-per-learner 1"
    line += " --stop-iters 1 --num-cpus 4 --num-env-runners 0"
    gpus = json.dumps({"GPU": host.gpus})  # Ray does not detect simgpu's.
    _, output = train(*line.split(), host=host, env=UTF8 | {"RAY_OVERRIDE_RESOURCES": gpus})
    assert OPTED_IN in output
    path = max(Path.home().glob("ray_results/**/result.json"), key=os.path.getmtime)
    result = json.loads(path.read_text())
    assert result["anyreduce"].items() >= {"device": "cuda:0", "backend": backend}.items()
    assert result["anyreduce"]["learners"] == {"cuda": {backend: host.gpus}}
