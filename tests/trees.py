"""Small trees in each published layout. Each writer gives the (echo, depth in metres) that it wrote to each split."""

import collections
import functools
import pickle

import numpy as np
import soxr
from helpers import simulated, write
from PIL import Image

REPLICA = {"train": ["apartment_0", "room_0"], "val": ["office_3"], "test": ["office_4"]}
MATTERPORT = {"train": ["17DRP5sb8fy"], "val": ["5LpN3gDmAk7"], "test": ["D7N2EKCX4Sj"]}
sample = functools.cache(simulated)


def padded(audio, samples, before=0):
    return np.pad(audio, ((0, 0), (before, samples - before - audio.shape[1])))


def views(scenes, rate=44_100):
    seed = 0
    for split, names in scenes.items():
        for scene in names:
            for angle in (0, 180, 270, 90):
                audio, depth = sample(seed := seed + 1)
                audio = audio if rate == 44_100 else soxr.resample(audio.T, 44_100, rate).T
                yield split, scene, angle, padded(audio, rate // 4), depth


def pickled(root, scenes, rate, sweep, name):
    written, pickles = collections.defaultdict(list), collections.defaultdict(lambda: collections.defaultdict(dict))
    for split, scene, angle, audio, depth in views(scenes, rate):
        write(root / "echoes_navigable" / scene / sweep / str(angle) / "7.wav", audio, rate)
        pickles[name.format(split)][scene][7, angle] = {"rgb": np.zeros((128, 128, 4), np.uint8), "depth": depth}
        written[split].append((audio, depth))
    for file, content in pickles.items():
        (root / file).parent.mkdir(exist_ok=True)
        (root / file).write_bytes(pickle.dumps(content, 3).replace(b"numpy._core", b"numpy.core"))  # as in 2020
    return written


def visualechoes(root):
    return pickled(root, REPLICA, 44_100, "3ms_sweep", "scene_observations_128.pkl")


def matterport(root):
    return pickled(root, MATTERPORT, 16_000, "3ms_sweep_16khz", "mp3d_split_wise/{}.pkl")


def authors(root, scenes=REPLICA, rate=44_100):
    written = collections.defaultdict(list)
    for split, scene, angle, audio, depth in views(scenes, rate):
        file = write(root / scene / str(angle) / "7.wav", audio, rate)
        np.save(file.with_suffix(".npy"), depth)
        Image.new("RGB", (8, 8)).save(file.with_suffix(".png"))
        written[split].append((audio, depth))
    return written


def authors_matterport(root):
    return authors(root, MATTERPORT, 16_000)


def batvision(root, version):
    written, rows = collections.defaultdict(list), collections.defaultdict(list)
    folder = root if version == 1 else root / "hall"
    (folder / "depth").mkdir(parents=True)
    for i, (split, _, _, audio, depth) in enumerate(views(REPLICA)):
        depth = depth.copy()
        depth[:3] = 0
        millimetres = np.rint(depth * 1000).repeat(2, 0).repeat(3, 1)
        if version == 1:
            audio = padded(audio[:, :3400], 4410, 980)
            millimetres[:6] = np.array([np.nan, np.inf, -5]).repeat(2)[:, None]
            for side, ear in zip("lr", audio):
                np.save(root / f"{side}{i}.npy", ear)
            rows[split].append(f"depth/{i}.npy,l{i}.npy,r{i}.npy")
        else:
            write(folder / "audio" / f"audio_{i}.wav", audio, subtype="PCM_32")
            millimetres = millimetres.astype(np.uint16)
            rows[split].append(f"hall/depth,{i}.npy,hall/audio,audio_{i}.wav")
        np.save(folder / "depth" / f"{i}.npy", millimetres)
        written[split].append((audio, depth))
    header = ["depth path,audio path left,audio path right", "depth path,depth file name,audio path,audio file name"]
    for split, lines in rows.items():
        (folder / f"{split}.csv").write_text("\n".join([header[version - 1], *lines, ""]))
    return written


def batvision_v1(root):
    return batvision(root, 1)


def batvision_v2(root):
    return batvision(root, 2)


def plain(root):
    written = collections.defaultdict(list)
    for i, (split, scene, _, audio, depth) in enumerate(views({"train": ["a", "b"], "val": ["c"], "test": ["d"]})):
        file = write(root / scene / f"take {i}.wav", audio)
        if i % 2:
            np.save(file.with_suffix(".npy"), depth)
        else:
            Image.fromarray(np.rint(depth * 1000).astype(np.uint16)).save(file.with_suffix(".png"))
        written[split].append((audio, depth))
    return written
