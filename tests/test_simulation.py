"""Datasets from the simulator, their format on disk, and users' meshes and heads."""

import json
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import sofar
import trimesh
from hypothesis import given
from hypothesis import strategies as st

from echodiffusion import InputError, load_dataset, simulate_dataset
from echodiffusion.files import PARTIAL
from echodiffusion.sim.heads import LEAD, direction, load_head
from echodiffusion.sim.meshes import SCAN_MATERIAL, load_room
from echodiffusion.sim.paths import specular
from echodiffusion.sim.rooms import Pose, render_depth, sample_poses, shoebox


def contents(data):
    return {file.name: file.read_bytes() for file in data.folder.glob("[!.]*")}


@pytest.mark.parametrize("seed", [0, 9])
def test_one_worker_or_two_write_the_same_bytes(tmp_path, seed):
    one, two = (contents(simulate_dataset(tmp_path / str(n), 200, seed, workers=n)) for n in (1, 2))
    assert one == two
    assert contents(simulate_dataset(tmp_path / "other", 200, seed + 1))["echo.npy"] != one["echo.npy"]


@given(st.integers(3, 60), st.integers(0, 1000))
def test_splits_share_no_room(tmp_path_factory, samples, seed):
    data = simulate_dataset(tmp_path_factory.mktemp("rooms"), samples, seed)
    scenes = [set(split.read("scene")) for split in data.values()]
    assert sum(map(len, data.values())) == samples and all(scenes) and len(set.union(*scenes)) == sum(map(len, scenes))
    assert all(np.isfinite(split[:].echo).all() and split[:].depth.min() > 0 for split in data.values())


def test_the_camera_and_the_speaker_are_settings(tmp_path):
    plain, low, moved = (
        simulate_dataset(tmp_path / str(i), 40, vary=False, **options)
        for i, options in enumerate([{}, {"camera_height": 0.5, "fov": 60}, {"rig": {"speaker": (0.0, 0.2, 0.0)}}])
    )
    assert (low.settings.camera.height, low.settings.camera.fov) == (0.5, 60)
    assert low["train"][:].depth[:, -1].max() == pytest.approx(0.5 / np.tan(np.radians(30)), rel=0.02)  # the floor
    np.testing.assert_array_equal(plain["train"][:].depth, moved["train"][:].depth)
    left, right = moved["train"][:].echo[..., :150].std((0, 2))
    assert left > 2 * right


def test_nothing_is_overwritten_unasked(tmp_path):
    before = contents(simulate_dataset(tmp_path / "rooms", 10))
    assert contents(simulate_dataset(tmp_path / "rooms", 10)) == before
    with pytest.raises(InputError, match="overwrite"):
        simulate_dataset(tmp_path / "rooms", 12)
    with pytest.raises(InputError, match="not one of our datasets"):
        simulate_dataset(tmp_path, 12, overwrite=True)
    with pytest.raises(InputError, match="no free space"):
        simulate_dataset(tmp_path / "rooms", 12, camera_height=50, overwrite=True)
    assert contents(load_dataset(tmp_path / "rooms")) == before
    assert len(simulate_dataset(tmp_path / "rooms", 12, overwrite=True)["train"]) == 10
    (tmp_path / "rooms" / "mine.txt").touch()
    with pytest.raises(InputError, match="mine.txt"):
        simulate_dataset(tmp_path / "rooms", 10, overwrite=True)


def test_a_killed_run_is_no_dataset(tmp_path):
    child = subprocess.Popen(
        [sys.executable, "-m", "echodiffusion.cli", "simulate", tmp_path / "rooms", "--workers", "1"]
    )
    while not (tmp_path / "rooms" / PARTIAL / "echo.npy").exists():
        assert child.poll() is None
        time.sleep(0.05)
    child.kill()
    child.wait()
    for folder in (tmp_path / "rooms", tmp_path / "rooms" / PARTIAL, tmp_path):
        with pytest.raises(InputError):
            load_dataset(folder)
    assert len(simulate_dataset(tmp_path / "rooms", 10)["train"]) == 8 and not (tmp_path / "rooms" / PARTIAL).exists()


def test_a_damaged_or_newer_dataset_is_refused(rooms, tmp_path):
    copy = shutil.copytree(rooms.folder, tmp_path / "copy")
    (copy / "depth.npy").write_bytes((copy / "depth.npy").read_bytes()[:-10])
    with pytest.raises(InputError, match="depth.npy is missing or cut short"):
        load_dataset(copy)
    (copy / "dataset.json").write_text(json.dumps(rooms.info | {"splits": {"train": "many"}}))
    with pytest.raises(InputError, match="dataset.json is damaged: splits"):
        load_dataset(copy)
    (copy / "dataset.json").write_text(json.dumps(rooms.info | {"format_version": 2}))
    with pytest.raises(InputError, match="upgrade"):
        load_dataset(copy)


def box(subdivisions=0, roughness=0.0):
    mesh = trimesh.creation.box(bounds=[(0, 0, 0), (5, 4, 2.6)])
    for _ in range(subdivisions):
        mesh = mesh.subdivide()
    mesh.vertices += np.random.default_rng(0).normal(0, roughness, mesh.vertices.shape)
    return mesh


POSE = Pose(1.7, 2.3, 1.25, 20)


@pytest.mark.parametrize(
    ("name", "up", "units"), [("a.ply", "z", "m"), ("a.obj", "y", "cm"), ("a.stl", "y", "mm"), ("a.glb", None, "m")]
)
def test_a_mesh_looks_and_sounds_like_the_same_room(tmp_path, name, up, units):
    mesh = box(2)
    mesh.vertices = mesh.vertices[:, [0, 1, 2] if up == "z" else [1, 2, 0]] * {"m": 1, "cm": 100, "mm": 1000}[units]
    mesh.export(tmp_path / name)
    room, exact = load_room(tmp_path / name, up, units), shoebox(5, 4, 2.6, SCAN_MATERIAL)
    np.testing.assert_allclose(render_depth(room, POSE), render_depth(exact, POSE), rtol=1e-4)
    found, expected = (specular(r, POSE.position + (0.13, 0.07, -0.11), POSE.position).origin for r in (room, exact))
    assert len(found) == len(expected) and np.linalg.norm(found[:, None] - expected, axis=2).min(0).max() < 0.01


def test_a_rough_scan_keeps_its_mirrors_and_its_holes(tmp_path):
    mesh = box(6, 0.003)
    x, y, z = mesh.triangles_center.T
    mesh.update_faces(~((x > 4.9) & (abs(y - 3.4) < 0.3) & (abs(z - 1.2) < 0.3)))
    table = trimesh.creation.box(bounds=[(3, 0.5, 0), (4, 1.5, 1.6)])
    (mesh + table).export(tmp_path / "scan.ply")
    room = load_room(tmp_path / "scan.ply", "z")
    assert 0.005 < np.mean(render_depth(room, POSE) == 0) < 0.05
    first = specular(room, POSE.position + (0.1, 0, -0.1), POSE.position, order=1).origin
    assert len(first) == 6
    for pose in sample_poses(room, 200, np.random.default_rng(0)):
        assert 0.3 < pose.x < 4.7 and 0.3 < pose.y < 3.7 and not (2.7 < pose.x < 4.3 and 0.5 < pose.y < 1.5)
    data = simulate_dataset(tmp_path / "rooms", 40, mesh=tmp_path / "scan.ply", up="z")
    assert np.isfinite(data["train"][:].echo).all() and "not unseen rooms" in repr(data)


def test_a_million_triangles(tmp_path):
    (mesh := box(8, 0.001) + trimesh.creation.icosphere(7, 0.5).apply_translation((4, 3, 0.5))).export(
        tmp_path / "big.ply"
    )
    data = simulate_dataset(tmp_path / "rooms", 20, mesh=tmp_path / "big.ply", up="z")
    assert len(mesh.faces) > 1e6 and np.mean(data["train"][:].depth > 0.2) > 0.999


def test_a_bad_mesh_names_its_cause(tmp_path):
    box().apply_scale(1000).export(tmp_path / "mm.stl")
    trimesh.PointCloud(box().vertices).export(tmp_path / "points.ply")
    (tmp_path / "text.glb").write_text("hello")
    with open(tmp_path / "huge.obj", "wb") as file:
        file.truncate(2**30 + 1)
    causes = {
        "mm.stl": "set its unit",
        "points.ply": "no triangles",
        "text.glb": "not a mesh",
        "huge.obj": "limit",
        "gone.obj": "no such",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            simulate_dataset(tmp_path / "rooms", 10, mesh=tmp_path / name, up="z")
    with pytest.raises(InputError, match="which axis is up"):
        load_room(tmp_path / "mm.stl")


def test_a_sofa_file_with_cartesian_places_separate_delays_and_another_rate(tmp_path):
    towards, sofa = direction(np.arange(0, 360, 6.0)), sofar.Sofa("SimpleFreeFieldHRIR")
    sofa.SourcePosition, sofa.SourcePosition_Type, sofa.SourcePosition_Units = 2 * towards, "cartesian", "metre"
    sofa.Data_IR = (1 + towards[:, 1, None] * [0.5, -0.5])[..., None] * np.eye(64)[5]
    sofa.Data_Delay, sofa.Data_SamplingRate = 100 - towards[:, 1, None] * [1, -1] * 0.0875 / 343 * 96_000, 96_000
    sofar.write_sofa(str(tmp_path / "head.sofa"), sofa)
    horizon = load_head(tmp_path / "head.sofa").filters[:, 9]
    assert (horizon.argmax(-1) == LEAD).all()  # its delays are the bare flight, so none is left over
    assert horizon[15, 0].max() / horizon[15, 1].max() == pytest.approx(3, rel=0.01)
    assert len(simulate_dataset(tmp_path / "rooms", 10, hrtf=[tmp_path / "head.sofa", "pair"])["train"]) == 8
    (tmp_path / "text.sofa").write_text("hello")
    with pytest.raises(InputError, match="not a SOFA file"):
        load_head(tmp_path / "text.sofa")
