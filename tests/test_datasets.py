"""The field's datasets as downloaded, and users' own folders."""

import functools
import http.server
import io
import os
import pickle
import shutil
import tarfile
import threading

import numpy as np
import pytest
import trees
from helpers import write

from echodiffusion import EchoDepthPipeline, InputError, evaluate, fetch_visualechoes, load_dataset, train
from echodiffusion.data.layouts import SCENES, read_index
from echodiffusion.data.onset import cut, find_onset
from echodiffusion.data.pickles import read_pickle

pytestmark = pytest.mark.filterwarnings("ignore:.*published scenes")
LAYOUTS = {
    "visualechoes": ("Replica", 44_100, 2646, 14.104),
    "matterport": ("Matterport3D", 16_000, 960, 10),
    "authors": ("Replica", 44_100, 2646, 14.104),
    "authors_matterport": ("Matterport3D", 16_000, 960, 10),
    "batvision_v1": ("BatVision V1", 44_100, 3113, 12),
    "batvision_v2": ("BatVision V2", 44_100, 7782, 30),
    "plain": ("own recordings", 44_100, 2646, 10),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_loads_trains_and_evaluates(tmp_path, layout):
    written = getattr(trees, layout)(tmp_path)
    for folder in [tmp_path, *(path for path in tmp_path.rglob("*") if path.is_dir())]:
        for stray in (".DS_Store", "._7.wav", "._train.csv", "Thumbs.db", "notes.txt"):
            (folder / stray).write_bytes(b"\0\5\26\7")
    data = load_dataset(tmp_path)
    s = data.settings
    assert (s.source, s.rate, s.window, s.max_depth) == LAYOUTS[layout]
    for split, samples in written.items():
        assert len(data[split]) == len(samples)
        for i, (audio, depth) in enumerate(samples):
            echo, expected = data[split][i].echo, cut(audio, find_onset(audio, s.rate), s.rate, s.window)
            np.testing.assert_allclose(echo / abs(echo).max(), expected / abs(expected).max(), atol=1e-3)
            np.testing.assert_allclose(data[split][i].depth, depth, atol=6e-4)
    for preset in ("tof", "paper-small", "echonet"):
        pipe = EchoDepthPipeline.from_preset(preset)
        train(pipe, data, epochs=1)
        assert pipe.settings == s and 0 < evaluate(pipe, data["test"])["rmse"] < s.max_depth


def test_the_published_recipe_hears_the_raw_start_of_every_training_scene(tmp_path):
    written = trees.visualechoes(tmp_path)
    data = load_dataset(tmp_path)
    np.testing.assert_allclose(data["test"].uncut()[0].echo, written["test"][0][0][:, :2646], atol=1e-4)
    pipe, heard = EchoDepthPipeline.from_preset("echonet"), []
    run = train(pipe, data, epochs=1, recipe="published")
    pipe.model.register_forward_pre_hook(lambda _, inputs: heard.append(inputs[0][0].cpu().numpy()))
    pipe(np.pad(written["test"][0][0], ((0, 0), (5000, 0))) / 10, 44_100)  # a later, quieter take of the same echo
    np.testing.assert_allclose(heard[0], data["test"].uncut()[0].echo, atol=0.02)
    assert run.samples == len(data["train"]) + len(data["val"]) and run.plan["lr"] == 1e-4


def test_the_real_batvision_pair(shared, tmp_path):
    shutil.copytree(shared / "batvision_v2", tmp_path / "hall", copy_function=shutil.copyfile)
    (tmp_path / "hall").chmod(0o755)
    (tmp_path / "hall" / "test.csv").write_text(
        "depth path,depth file name,audio path,audio file name\nhall,depth_47.npy,hall,audio_47.wav\n"
    )
    original = np.load(shared / "batvision_v2" / "depth_47.npy")
    for folder in (tmp_path, shared / "batvision_v2"):
        with pytest.warns(UserWarning):
            depth = load_dataset(folder)["test"][0].depth
        assert np.mean(depth == 0) == pytest.approx(0.22, abs=0.01)
        assert np.median(depth[depth > 0]) == pytest.approx(np.median(original[original > 0]) / 1000, rel=0.02)
        assert np.isin(np.rint(depth[depth < 10] * 1000), original).all()  # nothing is blended


def test_matterport_splits_are_the_published_ones(shared):
    for split in ("train", "val", "test"):
        ours = {scene for scene, (of, part) in SCENES.items() if (of.source, part) == ("Matterport3D", split)}
        assert ours == set((shared / "splits" / f"mp3d_scenes_{split}.txt").read_text().split())


def test_the_cache_is_reused_until_a_source_changes(tmp_path):
    trees.plain(tmp_path)
    stamp = (load_dataset(tmp_path).folder / "depth.npy").stat().st_mtime_ns
    assert (load_dataset(tmp_path).folder / "depth.npy").stat().st_mtime_ns == stamp
    file = tmp_path / "a" / "take 1.npy"
    before = file.stat()
    np.save(file, np.full((128, 128), 2.5, np.float32))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # as a copy that keeps dates would
    assert (load_dataset(tmp_path)["train"][1].depth == 2.5).all()


def test_validation_never_overlaps_test(tmp_path):
    trees.batvision_v2(tmp_path)
    with open(tmp_path / "hall" / "val.csv", "a") as file:
        file.write((tmp_path / "hall" / "test.csv").read_text().splitlines()[1])
    with pytest.warns(UserWarning, match="listed twice"):
        assert [len(split) for split in load_dataset(tmp_path).values()] == [8, 4, 4]


def truncate(file):
    file.write_bytes(file.read_bytes()[:2000])


def scale(root, factor):
    for file in root.rglob("*.npy"):
        np.save(file, np.load(file) * factor)


@pytest.mark.parametrize(
    ("layout", "spoil", "cause"),
    [
        ("plain", lambda r: (r / "a/take 1.wav").unlink(), "no audio file.*take 1.wav"),
        ("plain", lambda r: (r / "a/take 0.wav").unlink(), "no audio file.*take 0.wav"),
        ("plain", lambda r: np.save(r / "a/take 1.npy", np.full((9, 9), 2500.0)), "take 1.npy.*unit is wrong"),
        ("plain", lambda r: trees.Image.new("L", (9, 9)).save(r / "a/take 0.png"), "16-bit"),
        ("plain", lambda r: write(r / "a/take 1.wav", trees.sample(1)[0][0]), "take 1.wav: it is mono"),
        ("plain", lambda r: truncate(r / "a/take 1.npy"), "cut short"),
        ("authors", lambda r: scale(r, 1000), "unit is wrong"),
        ("authors", lambda r: scale(r, 100), "unit is wrong"),
        ("authors", lambda r: (r / "room_0/90/7.npy").unlink(), "no depth file"),
        ("batvision_v2", lambda r: scale(r, 0.001), "unit is wrong"),
        ("batvision_v1", lambda r: (r / "r3.npy").unlink(), "half unpacked"),
        ("visualechoes", lambda r: shutil.rmtree(r / "echoes_navigable/room_0"), "4 of 16.*half unpacked"),
        ("visualechoes", lambda r: shutil.rmtree(r / "echoes_navigable"), "half unpacked"),
        ("visualechoes", lambda r: (r / "scene_observations_128.pkl").unlink(), "half unpacked"),
        ("visualechoes", lambda r: truncate(r / "scene_observations_128.pkl"), "cut short"),
        ("visualechoes", lambda r: truncate(r / "echoes_navigable/room_0/3ms_sweep/0/7.wav"), "7.wav: it is cut short"),
        ("matterport", lambda r: (r / "mp3d_split_wise/val.pkl").unlink(), "val.pkl is missing"),
    ],
)
def test_a_broken_dataset_names_its_cause(tmp_path, layout, spoil, cause):
    getattr(trees, layout)(tmp_path)
    spoil(tmp_path)
    with pytest.raises(InputError, match=cause):
        load_dataset(tmp_path)


def test_a_stated_unit_and_an_unpaired_recording(tmp_path):
    depth = trees.authors(tmp_path / "cm")["test"][0][1]
    scale(tmp_path, 100)
    np.testing.assert_allclose(load_dataset(tmp_path / "cm", depth_unit="cm")["test"][0].depth, depth, atol=6e-4)
    trees.plain(tmp_path / "own")
    (tmp_path / "own/a/take 1.npy").unlink()
    with pytest.warns(UserWarning, match="1 recordings have no depth"):
        assert len(load_dataset(tmp_path / "own")["train"]) == 7


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: ("sep=;\n" + text.replace(",", ";") + ";;;\n").encode(),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: "\r".join(
            f'{i or ""},"' + line.replace(",", '","') + '",' for i, line in enumerate(text.splitlines())
        ).encode(),
        lambda text: text.replace("/", "\\").replace("depth path", "Depth Path ").encode(),
    ],
)
def test_an_index_survives_a_spreadsheet(tmp_path, save):
    trees.batvision_v2(tmp_path)
    index = tmp_path / "hall" / "train.csv"
    expected = read_index(index)
    index.write_bytes(save(index.read_text()))
    assert read_index(index) == expected


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pickles_admit_only_arrays_and_containers(tmp_path, protocol):
    class Sneaky:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    file = tmp_path / "a.pkl"
    file.write_bytes(pickle.dumps({(np.int64(1), 90): np.eye(2)}, protocol))
    assert read_pickle(file)[1, 90].tolist() == [[1, 0], [0, 1]]
    for content in (Sneaky(), np.array([{}], object)):
        file.write_bytes(pickle.dumps(content, protocol))
        with pytest.raises(InputError, match="admitted"):
            read_pickle(file)
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def mirror(tmp_path):
    served = tmp_path / "served"
    trees.visualechoes(served)
    (served / "rgb_depth").mkdir()
    shutil.move(served / "scene_observations_128.pkl", served / "rgb_depth")
    shutil.make_archive(served / "echoes_navigable", "gztar", served, "echoes_navigable")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield served, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_fetching(tmp_path, mirror, monkeypatch):
    monkeypatch.delattr(tarfile.TarFile, "extractall")  # its safe filter came only with Python 3.11.4
    served, url = mirror
    with pytest.raises(InputError, match="could not download"):
        fetch_visualechoes(tmp_path / "replica", url + "/elsewhere")
    assert len(load_dataset(fetch_visualechoes(tmp_path / "replica", url))["train"]) == 8
    shutil.rmtree(served)
    assert len(load_dataset(fetch_visualechoes(tmp_path / "replica", url))["test"]) == 4  # nothing is fetched twice


def test_an_archive_cannot_write_outside_its_folder(tmp_path, mirror):
    served, url = mirror
    with tarfile.open(served / "echoes_navigable.tar.gz", "w:gz") as tar:
        tar.addfile(tarfile.TarInfo("../../outside/3ms_sweep/0/1.wav"), io.BytesIO())
    with pytest.raises(InputError, match="unsafe"):
        fetch_visualechoes(tmp_path / "replica", url)
    assert not (tmp_path / "outside").exists() and not (tmp_path / "replica" / "echoes_navigable").exists()
