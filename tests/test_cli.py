"""The command line, as a user meets it."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import trees
import trimesh
from helpers import simulated, write
from PIL import Image

import echodiffusion
from echodiffusion import EchoDepthPipeline, InputError
from echodiffusion.data.sound import read_audio

BAD = {
    "no such file": lambda path: None,
    "empty": lambda path: path.touch(),
    "no samples": lambda path: write(path, np.zeros((2, 0))),
    "mono": lambda path: write(path, simulated(0)[0][0]),
    "silent": lambda path: write(path, np.zeros((2, 9000))),
    "not audio": lambda path: path.write_text("hello"),
}


@pytest.mark.parametrize("cause", BAD)
@pytest.mark.parametrize("command", ["predict", "inspect"])
def test_a_bad_file_gets_one_line(run, tmp_path, cause, command):
    BAD[cause](tmp_path / "bad.wav")
    status, _, error = run(f"{command} bad.wav")
    assert status == 1 and error.count("\n") == 1 and error.startswith("error: bad.wav: ") and cause in error


def test_the_real_process_fails_without_a_traceback():
    result = subprocess.run(
        [sys.executable, "-m", "echodiffusion.cli", "predict", "gone.wav"], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (1, "error: gone.wav: no such file\n")


def test_the_real_recording_gives_a_map_and_a_picture(run, shared, tmp_path):
    status, out, _ = run(f"predict {shared}/batvision_v2/audio_47.wav")
    assert status == 0 and "direct sound at sample 28" in out and "trained on simulated rooms" in out
    assert (
        np.load("predictions/audio_47.npy").shape == (128, 128) and Image.open("predictions/audio_47.png").width > 300
    )


def test_each_output_format(run):
    assert run("predict echo.wav --out out --format npy png ply --num-samples 4")[0] == 0
    depth = np.load("out/echo.npy")
    np.testing.assert_array_equal(depth, EchoDepthPipeline.from_pretrained()("echo.wav").depth)
    np.testing.assert_allclose(-trimesh.load("out/echo.ply").vertices[:, 2], depth.ravel())
    assert np.load("out/echo.uncertainty.npy").mean() > 0


def test_a_folder_with_a_bad_file_and_clashing_names(run, tmp_path):
    for seed, name in enumerate(["a/x.wav", "b/x.wav", "b/x.flac", "b/x.1.WAV"]):
        write(tmp_path / "in" / name, simulated(seed)[0])
    (tmp_path / "in/a/bad.wav").write_text("hello")
    (tmp_path / "in/a/._x.wav").write_text("stray")
    status, _, error = run("predict in --out out --format npy")
    assert status == 1 and error.count("\n") == 1 and "bad.wav" in error
    assert len({np.load(file).tobytes() for file in (tmp_path / "out").rglob("*.npy")}) == 4


@pytest.mark.parametrize("out", ["v1.2/", "v1.2", "best.model/"])
def test_a_folder_with_a_dot_in_its_name(run, out):
    assert run(f"predict echo.wav --out {out} --format npy")[0] == 0 and np.load(f"{out}/echo.npy").shape == (128, 128)


def test_a_latin_1_name_in_a_real_process(run, tmp_path):
    name = os.fsdecode("küche".encode("latin-1"))
    (tmp_path / "echo.wav").rename(f"{name}.wav")
    words = [sys.executable, "-m", "echodiffusion.cli", "predict", "."]
    subprocess.run(words, check=True, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "utf-8:strict"})
    assert (tmp_path / "predictions" / f"{name}.png").exists()


def test_advice_is_in_the_readers_own_language(run, tiny):
    write(Path("four.wav"), np.concatenate([simulated(0)[0]] * 2))
    assert "as in --channels 0 1\n" in run("predict four.wav")[2]
    with pytest.raises(InputError, match=r"as in `channels=\(0, 1\)`"):
        EchoDepthPipeline.from_pretrained()("four.wav")
    shutil.copytree(tiny.folder, "demo/rooms")
    assert "--overwrite" in run("demo --out demo --samples 4 --minutes 0.001")[2]
    assert run("demo --out demo --samples 4 --minutes 0.001 --overwrite")[0] == 0


def test_only_the_command_line_speaks_of_its_options():
    package = Path(echodiffusion.__file__).parent
    files = [
        file for file in package.rglob("*.py") if not {"cli.py", "commands", "bench.py", "errors.py"} & set(file.parts)
    ]
    assert len(files) > 50 and [file.name for file in files if re.search(r"[ (]--[a-z]", file.read_text())] == []


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("predict echo.wav --out a.jpg", "must be a folder, or end in"),
        ("predict echo.wav --model runs/gone", "no such folder"),
        ("predict echo.wav --device abacus", "cannot use the device"),
        ("predict echo.wav --num-samples 1", "at least two"),
        ("train nowhere", "not a folder"),
        ("train .", "no dataset was found"),
        ("train DATA --preset big", "unknown preset"),
        ("train DATA --epochs 0", "epochs cannot be 0"),
        ("train DATA --set depth=3", "no setting 'depth'"),
        ("train DATA --set width=wide", "width"),
        ("train DATA --recipe published", "no recipe"),
        ("simulate out --samples 1", "at least 3"),
        ("simulate out --fov 200", "field of view"),
        ("simulate out --hrtf head.sofa", "no such file"),
        ("simulate out --samples 100000000000", "GB are free"),
        ("chirp echo.wav", "exists"),
    ],
)
def test_a_bad_request_names_its_cause(run, tiny, line, cause):
    status, _, error = run(line.replace("DATA", str(tiny.folder)))
    assert status == 1 and cause in error and error.count("\n") == 1


def test_from_a_folder_of_recordings_to_a_fine_tuned_model(run, tmp_path):
    trees.plain(tmp_path / "mine")
    assert "8 train, 4 val, 4 test" in run("inspect mine")[1]
    assert run("train mine --init shipped --out tuned --epochs 1")[0] == 0
    assert "then own recordings" in run("inspect tuned")[1]
    report = json.loads(run("evaluate shipped tuned --data mine --json --figure both.png")[1])
    assert list(report["scores"]) == ["shipped", "tuned", "mean depth map"] and report["samples"] == 4
    assert "--fov" in run("predict echo.wav --model tuned --out a.ply")[2]
    assert run("predict echo.wav --model tuned --out a.ply --fov 70")[0] == 0 and (tmp_path / "both.png").exists()


def test_the_chirps_that_we_write_are_the_ones_that_we_find(run, tmp_path):
    assert run("chirp chirp.wav --count 5 --rate 48000")[0] == 0
    played, rate = read_audio("chirp.wav")
    heard = [played[0] + 0.3 * np.roll(played[0], delay) for delay in (560, 570)]  # a wall at 2 m
    write(tmp_path / "take.flac", heard + np.random.default_rng(0).normal(0, 1e-3, (2, played.shape[1])), rate)
    out = run("inspect take.flac")[1].splitlines()
    assert "5 chirp(s)" in out[1] and float(out[2].split()[0]) == pytest.approx(2.02, abs=0.03)


@pytest.mark.parametrize("model", ["shipped", "preset"])
def test_export_agrees_with_pytorch_in_onnxruntime(run, rooms, model):
    pipe = EchoDepthPipeline.from_pretrained() if model == "shipped" else EchoDepthPipeline.from_preset("tof")
    pipe.save_pretrained("preset")
    assert run(f"export {model} tof.onnx")[0] == 0
    session, echoes = onnxruntime.InferenceSession("tof.onnx"), rooms["test"][:4].echo
    depth = [session.run(None, {"echo": echo[None]})[0][0] for echo in echoes]
    np.testing.assert_allclose(depth, pipe.predict(echoes), atol=0.01)


@pytest.mark.slow
def test_bench_times_us_beside_the_peers(run):
    status, out, _ = run("bench --presets tof --samples 100 --seconds 0.01")
    assert status == 0 and all(name in out for name in ("pyroomacoustics", "librosa", "plain path", "tof: training"))
