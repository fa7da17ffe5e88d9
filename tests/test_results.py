"""Rows for each sample, intervals, controls, tables, and other windows."""

import csv
import io
import shutil

import numpy as np
import pytest
import trees

from echodiffusion import EchoDepthPipeline, InputError, compare, evaluate, load_dataset, simulate_dataset, train
from echodiffusion.data.recordings import load_echo
from echodiffusion.data.reflections import find_reflections
from echodiffusion.models.presets import PRESETS
from echodiffusion.sim.rigs import Rig, record
from echodiffusion.sim.rooms import Material, Pose, shoebox
from echodiffusion.training import evaluation
from echodiffusion.training.comparison import mean_and_margin


@pytest.fixture(scope="module")
def pipe():
    return EchoDepthPipeline.from_pretrained()


@pytest.mark.parametrize("rooms", [3, 8, 40, 250])
@pytest.mark.parametrize("sizes", [(8, 9), (4, 13)], ids=["equal", "unequal"])
def test_the_interval_holds_the_truth_95_times_in_100(rooms, sizes):
    rng, held = np.random.default_rng(0), []
    for _ in range(2000):
        room = np.repeat(np.arange(rooms), rng.integers(*sizes, rooms))
        scores = 0.5 + rng.normal(0, 0.15, rooms)[room] + rng.normal(0, 0.1, len(room))
        mean, margin = mean_and_margin(scores, room)
        held.append(abs(mean - 0.5) < margin)
    assert 0.93 < np.mean(held) < 0.97


def test_each_sample_keeps_its_row_and_its_rooms_name(tmp_path):
    trees.plain(tmp_path / "test")
    (tmp_path / "test/b").rename(tmp_path / "test/=1+1")
    (tmp_path / "test/c").rename(tmp_path / "test/007")
    np.save(tmp_path / "test/a/take 1.npy", np.zeros((128, 128), np.float32))
    with pytest.warns(UserWarning, match="no depth reading"):
        split = load_dataset(tmp_path)["test"]
    depth = split[:].depth
    offsets = np.arange(1, 17, dtype=np.float32) / 10
    result = evaluate(depth + offsets[:, None, None], split, metrics={"bias": lambda p, d: (p - d).mean()})
    rows, offsets[9] = result.per_sample, np.nan
    assert list(rows["scene"]) == np.repeat(["007", "=1+1", "a", "d"], 4).tolist() and result.samples == 15
    for column in "rmse", "bias", "rmse_near":
        np.testing.assert_allclose(rows[column], offsets, atol=1e-5)
    assert list(rows["rmse_far"].notna()) == list((depth > 4).any((1, 2)))
    assert result["rmse"] == pytest.approx(np.nanmean(offsets))
    assert [row["scene"] for row in csv.DictReader(io.StringIO(result.to_csv()))][3:5] == ["007", "'=1+1"]


def test_errors_by_range(rooms):
    depth = rooms["train"][:].depth
    result = evaluate(depth + 0.1 * (1 + (depth > 2) + (depth > 4)), rooms["train"])
    assert result.by_range == pytest.approx({"near": 0.1, "middle": 0.2, "far": 0.3}, abs=1e-5)


def test_saved_predictions_score_as_their_model(pipe, rooms, tmp_path):
    for _ in range(2):
        result = evaluate(pipe, rooms["train"], save=tmp_path / "p.npy")
    assert evaluate(tmp_path / "p.npy", rooms["train"]).per_sample.equals(result.per_sample)
    with pytest.raises(InputError, match="holds the result of"):
        evaluate(pipe, rooms["test"], save=tmp_path / "p.npy")
    with pytest.raises(InputError, match=r"\(16, 128, 128\), and not float32 \(128, 128, 128\)"):
        evaluate(tmp_path / "p.npy", rooms["test"])


def test_paired_differences_cancel_the_rooms(rooms, capsys):
    depth = rooms["train"][:].depth
    table = compare(
        {"a": depth + np.arange(128)[:, None, None] / 100, "b": depth + np.arange(10, 138)[:, None, None] / 100},
        rooms["train"],
    ).table
    row = table.set_index(["model", "metric"]).loc["b", "rmse"]
    assert row["high"] - row["low"] > 0.2 and "95% interval over 16 rooms" in capsys.readouterr().out
    assert [row["difference_low"], row["difference_high"]] == pytest.approx([0.1, 0.1], abs=1e-5)


def test_the_controls(pipe, rooms, monkeypatch):
    computed, mean_depth_map = [], evaluation.mean_depth_map
    monkeypatch.setattr(evaluation, "mean_depth_map", lambda split: computed.append(1) or mean_depth_map(split))
    split = load_dataset(rooms.folder)["train"]
    results = compare({"tof": pipe}, split, controls=True).results
    plain, shuffled, swapped = (result["rmse"] for result in results.values())
    assert plain < swapped < shuffled and shuffled > results["tof"].baseline["rmse"] and computed == [1]
    others = evaluation._from_other_rooms(split)
    assert sorted(others) == list(range(128)) and (split.scenes[others] != split.scenes).all()


def test_a_models_name_stays_text(rooms):
    name, depth = "=[a]_b & 5% \\input{x} <c>\n$", rooms["test"][:].depth
    comparison = compare({"first": depth, name: depth + 1}, rooms["test"])
    line = comparison.to_latex(metrics=["rmse"]).splitlines()[5]
    assert line == (r"={[}a]\_b \& 5\% \textbackslash input\{x\} \textless{}c\textgreater{} \$ & 1.000 $\pm$ 0.000 \\")
    assert f"'{name}" in {row["model"] for row in csv.DictReader(io.StringIO(comparison.to_csv()))}


def test_one_room_gives_no_interval(pipe, tiny):
    assert "±" not in (text := repr(compare({"tof": pipe}, tiny))) and "one room gives no interval" in text


@pytest.mark.filterwarnings("ignore:.*published scenes")
@pytest.mark.parametrize("layout", ["visualechoes", "authors"])
def test_a_published_split_knows_its_places_and_headings(tmp_path, layout):
    getattr(trees, layout)(tmp_path)
    split = load_dataset(tmp_path)["test"]
    assert set(split.scenes) == {"office_4"} and set(split.places) == {7} and list(split.headings) == [0, 180, 270, 90]


def test_a_simulated_split_knows_where_it_stood(rooms):
    split = rooms["test"]
    assert len(set(split.scenes)) == 2 and len(set(split.places)) == 16 and np.ptp(split.headings) > 90
    assert (split.positions[:, 2] == 1.25).all()


@pytest.mark.parametrize("milliseconds", [25, 120])
@pytest.mark.parametrize(
    "preset", [pytest.param(p, marks=[pytest.mark.slow] * (p in ("paper", "batnet"))) for p in PRESETS]
)
def test_every_preset_takes_another_window(tmp_path, preset, milliseconds):
    data = simulate_dataset(tmp_path / "rooms", 4, window_ms=milliseconds)
    assert data["test"][0].echo.shape == (2, round(44.1 * milliseconds))
    train(EchoDepthPipeline.from_preset(preset), data, tmp_path / "model", epochs=1)
    again = EchoDepthPipeline.from_pretrained(tmp_path / "model")
    heard = record(shoebox(5, 4), Pose(2, 1.5), Rig(), np.random.default_rng(0), window=6000)
    assert again.settings == data.settings and 0 < again(heard, 44_100).depth.mean() < data.settings.max_depth
    shutil.rmtree(tmp_path)


def test_a_longer_window_hears_a_further_wall():
    room = shoebox(100, 100, 100, Material((0.1,) * 5, 0.0))
    audio = record(room, Pose(85, 50, 50), Rig(snr_db=90), np.random.default_rng(0), window=5292)
    echo = load_echo(audio, 44_100, window=5292, symmetric=True).echo
    assert find_reflections(echo)[0].distance == pytest.approx(15, abs=0.2)


def test_loading_with_another_window(tmp_path, tiny):
    trees.visualechoes(tmp_path)
    with pytest.warns(UserWarning, match="published scenes"):
        usual, longer = (load_dataset(tmp_path, window_ms=ms)["test"] for ms in (None, 100))
    assert longer[0].echo.shape == (2, 4410) and longer.uncut()[0].echo.shape == (2, 4410)
    start = longer[:].echo[..., :2646]
    np.testing.assert_allclose(start - start.mean(-1, keepdims=True), usual[:].echo, atol=1e-5)
    shorter = load_dataset(tiny.folder, window_ms=30)
    assert np.array_equal(shorter["test"][0].echo, tiny["test"][0].echo[:, :1323]) and shorter.identity != tiny.identity
    with pytest.raises(InputError, match="holds only 60 ms"):
        load_dataset(tiny.folder, window_ms=100)


def test_sampling_makes_its_estimate_once(pipe, rooms):
    calls, echo = [], rooms["test"][0].echo
    with pipe.model.tokenizer.register_forward_hook(lambda *_: calls.append(1)):
        out = pipe(echo, 44_100, num_samples=2)
    assert calls == [1] and np.array_equal(out.depth, pipe(echo, 44_100).depth)


def test_one_models_rows_do_not_replace_anothers_of_the_same_preset(pipe, tiny, tmp_path):
    for _ in range(2):
        text = evaluate(pipe, tiny).to_csv(tmp_path / "rows.csv")
    with pytest.raises(InputError, match="holds the result of"):
        evaluate(EchoDepthPipeline.from_preset("tof"), tiny).to_csv(tmp_path / "rows.csv")
    assert (tmp_path / "rows.csv").read_text() == text
