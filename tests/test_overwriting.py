"""No writer replaces a file unless it is our own output of the same input, or it is told to."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import trees
from helpers import simulated, write

from echodiffusion import EchoDepthPipeline, InputError, load_dataset, simulate_dataset
from echodiffusion.files import READY


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("predict echo.wav --out photo.png", "photo.png"),
        ("predict echo.wav --out out --format npy --num-samples 2", "out/echo.uncertainty.npy"),
        ("export shipped robot.onnx", "robot.onnx"),
        ("evaluate --data DATA --figure figure.png", "figure.png"),
        ("chirp chirp.wav", "chirp.wav"),
    ],
)
def test_a_command_replaces_only_its_own_result(run, tiny, line, name):
    line, file = line.replace("DATA", str(tiny.folder)), Path(name)
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(b"mine")
    status, _, error = run(line)
    assert status == 1 and name in error and "--overwrite" in error and file.read_bytes() == b"mine"
    assert run(f"{line} --overwrite")[0] == 0 and file.read_bytes() != b"mine"
    assert run(line)[0] == 0  # the same command twice
    file.write_bytes(edited := file.read_bytes() + b"a note")
    assert run(line)[0] == 1 and file.read_bytes() == edited


@pytest.mark.parametrize(("recording", "measured"), [("mine/000.WAV", "mine/000.png"), ("audio/0.wav", "depth/0.npy")])
def test_measured_depth_is_not_replaced_by_a_guess(run, recording, measured):
    write(Path(recording), simulated(1)[0])
    Path(measured).parent.mkdir(exist_ok=True)
    Path(measured).write_bytes(b"measured")
    assert run(f"predict {recording} --out {Path(measured).parent}")[0] == 1
    assert Path(measured).read_bytes() == b"measured" and len(list(Path(measured).parent.glob("0*.[np][pn]?"))) == 1


def test_two_recordings_of_one_name_never_share_a_result(run):
    for seed, room in enumerate(["hall", "kitchen"]):
        write(Path(room, "000.wav"), simulated(seed)[0])
    assert run("predict hall/000.wav --format npy --num-samples 2")[0] == 0
    hall = np.load("predictions/000.npy")
    assert "holds the result of ../hall/000.wav" in run("predict kitchen/000.wav --format npy")[2]
    assert np.array_equal(np.load("predictions/000.npy"), hall) and Path("predictions/000.uncertainty.npy").exists()
    assert run("predict kitchen/000.wav --format npy --overwrite")[0] == 0
    assert not np.array_equal(np.load("predictions/000.npy"), hall)
    assert not Path("predictions/000.uncertainty.npy").exists()


def test_saving_an_output_keeps_the_same_rule(tmp_path):
    pipe, file = EchoDepthPipeline.from_pretrained(), tmp_path / "depth.npy"
    first, second = (pipe(simulated(seed)[0], 44_100) for seed in (0, 1))
    for _ in range(2):
        first.save(file)
    with pytest.raises(InputError, match="`overwrite=True`"):
        second.save(file)
    second.save(file, overwrite=True)
    assert np.array_equal(np.load(file), second.depth)


def test_predictions_never_become_the_truth(run):
    trees.plain(Path("mine"))
    Path("mine/a/take 1.npy").unlink()
    with pytest.warns(UserWarning, match="1 recordings have no depth"):
        before = load_dataset("mine").identity
    run("predict mine --out mine --format npy --num-samples 2")
    assert Path("mine/a/take 0.npy").exists() and Path("mine/a/take 1.npy").exists()
    with pytest.warns(UserWarning, match="1 recordings have no depth"):
        assert load_dataset("mine").identity == before
    shutil.copytree("mine", "copy", ignore=shutil.ignore_patterns(".*"))  # without the receipts
    with pytest.raises(InputError, match="different depth maps for one recording"):
        load_dataset("copy")


def test_a_model_replaces_only_itself(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    pipe, other = (EchoDepthPipeline.from_preset("tof", seed, width=32) for seed in (0, 1))
    with pytest.raises(InputError, match="config.json is not this model's"):
        pipe.save_pretrained(tmp_path)
    assert (tmp_path / "config.json").read_text() == "mine" and not (tmp_path / "model.safetensors").exists()
    pipe.save_pretrained(tmp_path, overwrite=True)
    EchoDepthPipeline.from_preset("tof", 0, width=32).save_pretrained(tmp_path)  # the same program, run again
    pipe.model.queries.data += 1
    pipe.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="not this model's"):
        other.save_pretrained(tmp_path)
    assert EchoDepthPipeline.from_pretrained(tmp_path).digest() == pipe.digest()


def test_a_datasets_folder_is_never_itself_replaced(run, tmp_path, monkeypatch):
    "It may be the working directory, or a mount point."
    (folder := tmp_path / "here").mkdir()
    monkeypatch.chdir(folder)
    before = folder.stat().st_ino, sorted(tmp_path.iterdir())
    assert run("simulate . --samples 3")[0] == 0 and run("simulate . --samples 4 --overwrite")[0] == 0
    assert (folder.stat().st_ino, sorted(tmp_path.iterdir())) == before and Path.cwd() == folder
    assert len(load_dataset(".")["train"]) == 2


def test_a_dataset_that_was_cut_off_as_its_files_moved_is_whole(tmp_path, monkeypatch):
    simulate_dataset(tmp_path, 3)
    replace = os.replace

    def fail_on_the_second(source, target):
        if Path(source).parent.name == READY and len(os.listdir(Path(source).parent)) == 3:
            raise OSError(errno.EIO, "cut off")
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="cut off"):
        patch.setattr(os, "replace", fail_on_the_second)
        simulate_dataset(tmp_path, 5, overwrite=True)
    assert len(load_dataset(tmp_path)["train"][:].echo) == 3


def test_an_open_dataset_stays_what_it_was(tmp_path):
    trees.plain(tmp_path / "mine")
    for opened, change in (
        (load_dataset(tmp_path / "mine"), lambda: shutil.copytree(tmp_path / "mine/b", tmp_path / "mine/0")),
        (simulate_dataset(tmp_path / "rooms", 5), lambda: simulate_dataset(tmp_path / "rooms", 9, 1, overwrite=True)),
    ):
        test = opened["test"]
        before = test[:]
        change()
        assert (
            load_dataset(tmp_path / ("rooms" if "sim" in opened.settings.source else "mine")).identity
            != opened.identity
        )
        for split in test, opened["test"]:
            np.testing.assert_array_equal(split[:].echo, before.echo)
            np.testing.assert_array_equal(split[:].depth, before.depth)
