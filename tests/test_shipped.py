"""The shipped weights on hardware and rooms that they were not trained on. With -s, it prints the figures."""

import numpy as np
import pytest

from echodiffusion import EchoDepthPipeline, evaluate, simulate_dataset, train
from echodiffusion.data.depth import read_depth
from echodiffusion.data.layouts import Item
from echodiffusion.data.sound import read_audio
from echodiffusion.training.metrics import METRICS, image_metrics, mean_depth_map
from echodiffusion.training.uncertainty import evaluate_uncertainty

pytestmark = pytest.mark.card


@pytest.fixture(scope="module")
def unseen(shared, tmp_path_factory):
    "Rooms heard by the KU100 head, with the VisualEchoes sweep."
    sweep, head = read_audio(shared / "chirps" / "3ms_sweep.wav")[0][0], shared / "hrtf" / "FHK_HRIR_L2354.sofa"

    def make(samples=1250, **rig):
        return simulate_dataset(
            tmp_path_factory.mktemp("ku100"), samples, 5, hrtf=head, vary=False, rig={"sweep": sweep} | rig
        )

    return make


def test_an_unseen_head_and_worse_hardware(unseen):
    pipe = EchoDepthPipeline.from_pretrained()
    clean = evaluate(pipe, unseen()["train"])  # 1,000 samples, none of which this model has trained on
    print(f"\n{clean}")
    for rig in ({"snr_db": 20}, {"bandwidth": 16_000}, {"gains_db": (6, 0)}):
        ratio = evaluate(pipe, unseen(**rig)["train"])["rmse"] / clean["rmse"]
        print(rig, f"{ratio:.3f} times the RMSE")
        assert ratio < 1.25
    assert clean["rmse"] < 0.5 * clean.baseline["rmse"]


def test_the_error_bars_are_honest(tmp_path):
    scores = evaluate_uncertainty(
        EchoDepthPipeline.from_pretrained(), simulate_dataset(tmp_path / "rooms", 2500, 6)["train"]
    )
    print(f"\n{scores}")
    assert 0.75 < scores["coverage"] < 0.85 and scores["crps"] < scores["band_crps"]
    assert scores["rmse_surest"] < min(0.7 * scores["rmse"], scores["rmse_nearest"])


def test_fine_tuning_on_500_beats_starting_afresh_on_2000(unseen):
    few, many = unseen(624), unseen(2500)
    assert (len(few["train"]), len(many["train"])) == (500, 2000)
    tuned, fresh = EchoDepthPipeline.from_pretrained(), EchoDepthPipeline.from_preset("tof")
    train(tuned, few, epochs=5)
    train(fresh, many, epochs=20)
    scores = [evaluate(pipe, many["test"])["rmse"] for pipe in (tuned, fresh, EchoDepthPipeline.from_pretrained())]
    print("\nfine-tuned, from nothing, and as shipped:", np.round(scores, 3))
    assert scores[0] < scores[1]


def test_the_real_pair_beats_the_simulated_mean_map(shared, rooms):
    truth = read_depth(Item((), shared / "batvision_v2/depth_47.npy", "", "test"), "mm").clip(0, 30)[None]
    out = EchoDepthPipeline.from_pretrained()(shared / "batvision_v2/audio_47.wav")
    [scores] = image_metrics(out.depth, truth)
    print(f"\n{out}\n{dict(zip(METRICS, scores.round(3).tolist()))}")
    assert scores[0] < image_metrics(mean_depth_map(rooms["train"]), truth)[0, 0]
