"""Users' own folders: their splits, rooms, names and depth units."""

import os
import shutil
import warnings

import numpy as np
import pytest
import soundfile
import trees
from helpers import write
from PIL import Image

from echodiffusion import InputError, load_dataset

pytestmark = pytest.mark.filterwarnings("ignore:.*(clipped|published scenes)")


def put(root, names, depth_name="{}.npy", encode=lambda depth: depth):
    "A sample under each of `names`. Gives their depth maps."
    for seed, name in enumerate(names):
        audio, depth = trees.sample(seed)
        write(root / f"{name}.wav", audio)
        (file := root / depth_name.format(name)).parent.mkdir(parents=True, exist_ok=True)
        np.save(file, encode(depth)) if file.suffix == ".npy" else Image.fromarray(encode(depth)).save(file)
    return np.array([trees.sample(seed)[1] for seed in range(len(names))])


def sizes(root, **options):
    return [len(split) for split in load_dataset(root, **options).values()]


def everything(root, **options):
    return np.concatenate([split[:].depth for split in load_dataset(root, **options).values()])


@pytest.mark.parametrize(
    "names", [("training", "validation", "testing"), ("Train_set", "dev", "Test data"), ("train", "valid", "eval")]
)
def test_splits_by_any_usual_name(tmp_path, names):
    depth = put(tmp_path, [f"{name}/{i}" for name, count in zip(names, (4, 2, 3)) for i in range(count)])
    assert sizes(tmp_path) == [4, 2, 3]
    np.testing.assert_allclose(load_dataset(tmp_path)["test"][:].depth, depth[6:], atol=6e-4)


def test_a_folder_beside_the_splits_is_not_trained_on(tmp_path):
    put(tmp_path, ["train/0", "train/1", "held back/0"])
    with pytest.raises(InputError, match="held back/0.npy is in no split"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    "pattern", ["{room}/take{n}/rec", "{room}/{n}/rec", "flat/{room}/{n}", "day {n}/{room}/0", "{room}/2026-05-0{n}/0"]
)
def test_a_room_is_in_one_split_however_its_takes_are_filed(tmp_path, pattern):
    put(tmp_path, [pattern.format(room=room, n=n) for room in ("attic", "hall", "test_room") for n in range(3)])
    assert sizes(tmp_path) == [3, 3, 3]
    assert [len(set(split.read("scene"))) for split in load_dataset(tmp_path).values()] == [1, 1, 1]


def test_one_rooms_takes_do_not_pass_for_unseen_rooms(tmp_path):
    put(tmp_path, [f"hall/take{n}/rec" for n in range(5)])
    with pytest.warns(UserWarning, match="Split in file order"):
        load_dataset(tmp_path)


def millimetres(depth):
    return np.rint(depth * 1000).astype(np.uint16)


ROOMS = ["a/000", "b/000", "c/000"]


@pytest.mark.parametrize("depth_name", ["{}_depth.png", "{}-Depth.png", "{}.depth.png", "depth/{}.png"])
def test_depth_under_a_name_of_its_own_among_other_files(tmp_path, depth_name):
    depth = put(tmp_path, ROOMS, depth_name, millimetres)
    Image.new("RGB", (8, 8)).save(tmp_path / "a/000.png")  # the colour camera's picture
    np.save(tmp_path / "intrinsics.npy", np.eye(3))
    np.save(tmp_path / "a/poses.npy", np.ones((400, 7)))
    np.testing.assert_allclose(everything(tmp_path), depth, atol=6e-4)


def test_any_sound_format_and_any_file_name(tmp_path):
    depth = put(tmp_path, ROOMS)
    before = load_dataset(tmp_path).identity
    for room, suffix in ("a", ".aiff"), ("b", ".caf"):
        soundfile.write(tmp_path / room / f"000{suffix}", *soundfile.read(tmp_path / room / "000.wav", dtype="int16"))
        (tmp_path / room / "000.wav").unlink()
    for suffix in ".wav", ".npy":
        (tmp_path / f"c/000{suffix}").rename(tmp_path / "c" / os.fsdecode(f"küche{suffix}".encode("latin-1")))
    assert load_dataset(tmp_path).identity == before
    np.testing.assert_allclose(everything(tmp_path), depth, atol=6e-4)


@pytest.mark.parametrize("convert", [lambda x: x, lambda x: x / np.float32(1000)], ids=["integers", "metres"])
def test_a_cameras_code_for_no_reading_is_a_hole(tmp_path, convert):
    hole = np.eye(128, dtype=bool)
    depth = put(tmp_path, ROOMS, encode=lambda depth: convert(np.where(hole, np.uint16(65_535), millimetres(depth))))
    np.testing.assert_allclose(everything(tmp_path), depth * ~hole, atol=6e-4)


@pytest.mark.parametrize(
    ("unit", "kind"),
    [("cm", np.uint16), (0.00025, np.uint16), ("0.0002", np.uint16), ("in", np.uint16), (0.04, np.uint8)],
)
def test_another_unit_is_refused_until_it_is_given(tmp_path, unit, kind):
    metres = {"cm": 0.01, "in": 0.0254}.get(unit) or float(unit)
    depth = put(
        tmp_path, [f"{room}{n}" for room in ROOMS for n in range(3)], encode=lambda d: np.rint(d / metres).astype(kind)
    )
    with pytest.raises(InputError, match="`depth_unit="):
        load_dataset(tmp_path)
    np.testing.assert_allclose(everything(tmp_path, depth_unit=unit), depth, atol=metres / 2 + 6e-4)


def test_depth_from_0_to_1_is_refused(tmp_path):
    put(tmp_path, ROOMS, encode=lambda depth: depth / depth.max())
    with pytest.raises(InputError, match="runs from 0 to 1"):
        load_dataset(tmp_path)


def test_one_room_in_another_unit_is_named(tmp_path):
    put(tmp_path, [f"{room}/{n}" for room in ("attic", "hall", "study") for n in range(8)], encode=millimetres)
    assert sizes(tmp_path) == [8, 8, 8]
    for file in (tmp_path / "hall").glob("*.npy"):
        np.save(file, np.load(file) // 10)
    with pytest.raises(InputError, match="depth of hall reads as"):
        load_dataset(tmp_path)


def test_the_public_cases(shared):
    cases = shared.parent / "cases" / "depth"
    right = everything(cases / "holes_0")
    np.testing.assert_array_equal(everything(cases / "holes_65535"), right)
    for name, unit in ("quarter_mm", 0.00025), ("centimetres", "cm"):
        with pytest.raises(InputError, match="unit may be wrong"):
            load_dataset(cases / name)
        np.testing.assert_allclose(everything(cases / name, depth_unit=unit)[right > 0], right[right > 0], atol=0.011)


@pytest.mark.parametrize("layout", ["plain", "batvision_v1", "batvision_v2", "visualechoes"])
def test_channels_hold_for_every_layout(tmp_path, layout):
    getattr(trees, layout)(tmp_path)
    echo = load_dataset(tmp_path)["test"][:].echo
    np.testing.assert_allclose(load_dataset(tmp_path, channels=(1, 0))["test"][:].echo, echo[:, ::-1], atol=1e-6)


def test_options_that_cannot_apply_are_not_ignored(tiny):
    for options in {"channels": (1, 0)}, {"depth_unit": "cm"}:
        with pytest.raises(InputError, match="are fixed"):
            load_dataset(tiny.folder, **options)


def test_what_was_left_out_is_said_at_every_load(tmp_path):
    put(tmp_path, ROOMS)
    shutil.copy(tmp_path / "a/000.wav", tmp_path / "a/alone.wav")
    chirps = [np.pad(trees.sample(0)[0], ((0, 0), (0, 9000))) for _ in range(4)]
    chirps[3][:, 400:2000] += 3 * chirps[3][:, 400:2000].std() * np.random.default_rng(0).normal(size=(2, 1600))
    write(tmp_path / "a/000.wav", np.concatenate(chirps, 1))
    with warnings.catch_warnings(record=True, action="default") as caught:
        for _ in range(3):
            load_dataset(tmp_path)
    for words in "have no depth", "left out 1 of 4 chirps":
        assert sum(words in str(warning.message) for warning in caught) == 3


@pytest.mark.parametrize("damage", [b"", b"\x93NUMPY\x01\x00\x10\x00{'descr': ((((  ", b"PK\x03\x04 a zip", b"text"])
def test_a_damaged_array_is_named(tmp_path, damage):
    put(tmp_path, ROOMS)
    (tmp_path / "b/000.npy").write_bytes(damage)
    with pytest.raises(InputError, match="000.npy is cut short or damaged"):
        load_dataset(tmp_path)
