"""Models and datasets that each release saved, with what that release itself read and predicted from them."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from echodiffusion import EchoDepthPipeline, load_dataset
from echodiffusion.models.presets import PRESETS

HERE = Path(__file__).parent
pytestmark = pytest.mark.parametrize("release", sorted((HERE / "released").iterdir()), ids=lambda path: path.name)


def expected(release, name):
    return json.loads((release / "expected.json").read_text())[name]


def some(depth):
    return depth[16::48, 16::48].ravel()


@pytest.mark.parametrize("name", ["tof", "paper"])
def test_a_model_predicts_what_it_did_and_does_so_again_once_saved(release, name, tmp_path):
    EchoDepthPipeline.from_pretrained(release / name).save_pretrained(tmp_path)
    for folder in release / name, tmp_path:
        pipe = EchoDepthPipeline.from_pretrained(folder, "cpu")
        pipe.model.mixed = False  # float32 is the same on every CPU
        out = pipe(HERE.parent / "data/example.wav", num_samples=2 * pipe.model.draws_samples)
        np.testing.assert_allclose(some(out.depth), expected(release, name), atol=0.002)
        if name == "tof":
            np.testing.assert_allclose(some(out.samples[1]), expected(release, "samples"), atol=0.002)


def test_the_presets_that_are_too_large_to_keep_have_the_same_layers(release):
    for preset, digest in expected(release, "layers").items():
        weights = EchoDepthPipeline.from_preset(preset, **PRESETS[preset].earlier).model.state_dict()
        layers = sorted((name, tuple(tensor.shape)) for name, tensor in weights.items())
        assert hashlib.sha256(repr(layers).encode()).hexdigest()[:16] == digest, preset


def test_a_dataset_opens_whole(release):
    data = load_dataset(release / "dataset")
    assert [len(split[:].echo) for split in data.values()] == [2, 1, 1]
    np.testing.assert_allclose(some(data["test"][0].depth), expected(release, "depth"), atol=1e-5)
    np.testing.assert_allclose(data["test"][0].echo[:, 100::800].ravel(), expected(release, "echo"), atol=1e-5)
