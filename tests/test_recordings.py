"""Recordings as people make them, through the shipped model."""

from pathlib import Path

import librosa
import numpy as np
import pytest
import soundfile
import torch
from helpers import simulated, write
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from echodiffusion import EchoDepthPipeline, InputError
from echodiffusion.audio import RATE, chirp
from echodiffusion.data.onset import find_onset
from echodiffusion.data.recordings import chirp_train, load_echo
from echodiffusion.data.reflections import find_reflections
from echodiffusion.data.sound import _check_size, read_audio
from echodiffusion.sim.rigs import Rig, random_head, random_rig, record
from echodiffusion.sim.rooms import Pose, shoebox
from echodiffusion.spectrograms import normalise, spectrogram
from echodiffusion.training.metrics import image_metrics


@pytest.fixture(scope="module")
def pipe():
    return EchoDepthPipeline.from_pretrained()


@pytest.fixture(scope="module")
def hundred():
    audio, depth = zip(*map(simulated, range(100)))
    return audio, np.array(depth)


def after_noise(audio):
    rng = np.random.default_rng(0)
    quiet = rng.normal(size=(2, 13_230)) * audio[:, :40].std()
    quiet[:, 6000:6012] += 0.9 * np.hanning(12) * rng.choice([-1, 1], 12)
    return np.concatenate([quiet, audio], 1)


def at_rate(audio, rate):
    return signal.resample_poly(
        audio, rate // 300, 147, axis=1, window=signal.firwin(64 * rate // 300 + 1, 300 / rate, window=("kaiser", 8))
    )


FORMS = {
    "16-bit": lambda f, x: write(f / "a.wav", x, subtype="PCM_16"),
    "24-bit": lambda f, x: write(f / "a.wav", x, subtype="PCM_24"),
    "float": lambda f, x: write(f / "a.wav", x, subtype="DOUBLE"),
    "flac": lambda f, x: write(f / "a.flac", x),
    "48 kHz": lambda f, x: write(f / "a.wav", at_rate(x, 48_000), 48_000),
    "96 kHz": lambda f, x: write(f / "a.wav", at_rate(x, 96_000), 96_000),
    "quieter": lambda f, x: write(f / "a.wav", x / 10),
    "offset": lambda f, x: write(f / "a.wav", x + [[0.1], [-0.05]]),
    "noise and a click first": lambda f, x: write(f / "a.wav", after_noise(x)),
}


def change(pipe, folder, form, audio):
    clean = pipe(write(folder / "clean.wav", audio, subtype="FLOAT")).depth
    return np.mean(abs(pipe(FORMS[form](folder, audio)).depth - clean) / clean)


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_a_file_does_not_change_depth(pipe, hundred, tmp_path, form, record_property):
    mean = np.mean([change(pipe, tmp_path, form, audio) for audio in hundred[0]])
    record_property("change", float(mean))
    assert mean < 0.03


@pytest.mark.parametrize("form", FORMS)
def test_nor_on_the_real_recording(pipe, shared, tmp_path, form, record_property):
    moved = change(pipe, tmp_path, form, read_audio(shared / "batvision_v2" / "audio_47.wav")[0])
    record_property("change", float(moved))
    assert moved < 0.03


@pytest.mark.parametrize("suffix", ["mp3", "ogg"])
def test_lossy_files_cost_at_most_a_quarter(pipe, hundred, tmp_path, suffix, record_property):
    audio, depth = hundred
    lossy = pipe([write(tmp_path / f"{i}.{suffix}", x) for i, x in enumerate(audio)]).depth
    ratio = image_metrics(lossy, depth)[:, 0].mean() / image_metrics(pipe(list(audio), RATE).depth, depth)[:, 0].mean()
    record_property("ratio", float(ratio))
    assert ratio < 1.25


def test_the_real_direct_sound_is_not_the_louder_reflection(pipe, shared):
    out = pipe(shared / "batvision_v2" / "audio_47.wav")
    assert abs(out.onset - 285) <= 5 and out.depth.shape == (128, 128) and out.depth.min() > 0


@given(st.integers(0, 10_000), st.integers(0, 20_000), st.floats(-60, 60))
def test_the_onset_follows_any_delay_at_any_level(seed, delay, decibels):
    audio = simulated(seed)[0]
    moved = np.pad(audio, ((0, 0), (delay, 500))) * 10 ** (decibels / 20)
    assert abs(find_onset(moved) - delay - find_onset(audio)) <= 1


def test_no_rig_that_we_train_on_is_refused_or_mistimed():
    rng, late = np.random.default_rng(0), []
    for seed in range(200):
        rig = random_rig(random_head(rng), rng)
        late.append(load_echo(simulated(seed, rig)[0], RATE).onset / RATE - rig.latency)
    assert np.mean(abs(np.array(late) - 0.0007) < 0.001) > 0.97


def test_training_and_prediction_cut_alike(pipe, rooms):
    echoes = rooms["train"][:64].echo
    direct = pipe.predict(echoes)
    assert np.mean(abs(pipe(echoes, RATE).depth - direct) / direct) < 0.01


@pytest.mark.parametrize(
    "convert",
    [
        np.transpose,
        torch.tensor,
        lambda x: torch.tensor(x.T, requires_grad=True),
        np.float64,
        lambda x: x * 1e-9,
        lambda x: (x * 2**15).astype(np.int16),
        lambda x: torch.tensor(x.T * 2**31).int(),
        lambda x: (x * 2**15 + 2**15).astype(np.uint16),
    ],
)
def test_arrays_of_any_kind(pipe, convert):
    audio = simulated(1)[0]
    given_array, before = convert(audio), audio.copy()
    np.testing.assert_allclose(pipe(given_array, sampling_rate=RATE).depth, pipe(audio, RATE).depth, rtol=0.01)
    np.testing.assert_array_equal(audio, before)


NOISE, TIME = np.random.default_rng(0).normal(0, 0.1, (2, RATE)), np.arange(RATE) / RATE
BAD = {
    "mono": (lambda x: x[0], "mono"),
    "copied": (lambda x: x[[0, 0]], "copies"),
    "panned": (lambda x: x[[0, 0]] * [[1], [0.5]], "copies"),
    "dead": (lambda x: x * [[1], [0]], "right channel is silent"),
    "silent": (lambda x: x * 0, "silent"),
    "clipped": (lambda x: (x * 8).clip(-1, 1), "clipped"),
    "clipped, then turned down": (lambda x: (x * 20).clip(-1, 1) / 4, "clipped"),
    "four channels": (lambda x: np.concatenate([x, x]), "4 channels"),
    "short": (lambda x: x[:, :1000], "too short"),
    "ends early": (lambda x: np.pad(x[:, :900], ((0, 0), (9000, 0))), "too short"),
    "nan": (lambda x: np.where(np.arange(x.shape[1]) == 500, np.nan, x), "NaN"),
    "noise": (lambda x: NOISE, "no chirp"),
    "hum": (lambda x: np.sin(2 * np.pi * 440 * TIME) / 2 + NOISE / 100, "no chirp"),
    "click": (lambda x: NOISE / 100 + (TIME == 0.5), "no chirp"),
    "clap": (lambda x: NOISE * (0.01 + (TIME > 0.5) * np.exp(-abs(TIME - 0.5) * 80)), "no chirp"),
    "long": (lambda x: np.zeros((2, 301 * RATE), np.float32), "limit is 300 s"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_recording_names_its_cause(pipe, tmp_path, case):
    spoil, cause = BAD[case]
    with pytest.raises(InputError, match=f"bad.wav: .*{cause}"):
        pipe(write(tmp_path / "bad.wav", spoil(simulated(2)[0]), subtype="FLOAT"))


@pytest.mark.parametrize(("rate", "cause"), [(16_000, "too low"), (22_050, "too low"), (None, "sampling_rate")])
def test_a_bad_rate(pipe, rate, cause):
    with pytest.raises(InputError, match=cause):
        pipe(simulated(2)[0], rate)


def test_choosing_channels(pipe):
    audio = simulated(3)[0]
    four = np.stack([0 * audio[0], audio[1], 0 * audio[0], audio[0]])
    np.testing.assert_array_equal(pipe(four, RATE, channels=(3, 1)).depth, pipe(audio, RATE).depth)


def test_one_bad_file_does_not_lose_the_rest(pipe, tmp_path):
    good = write(tmp_path / "good.wav", simulated(4)[0])
    with pytest.warns(UserWarning, match="no such file"):
        out = pipe([good, tmp_path / "gone.wav", good])
    assert list(out.errors) == [1] and np.isnan(out.depth[1]).all()
    np.testing.assert_allclose(out.depth[2], pipe(good).depth, rtol=1e-4)


def played(poses, noise, drift=1.0):
    "The chirp train as heard at each pose in turn, by a recorder whose clock runs `drift` times as fast."
    rng, train = np.random.default_rng(0), np.zeros((2, (len(poses) + 1) * 22_182))
    for k, pose in enumerate(poses):
        rig = Rig(snr_db=200, latency=0.002 + k * 22_182 * (drift - 1) / RATE)
        heard = record(shoebox(5, 4), pose, rig, np.random.default_rng(1))
        train[:, 22_050 + k * 22_182 :][:, : heard.shape[1]] = heard
    return train + rng.normal(0, noise, train.shape)


def test_a_train_of_chirps_is_averaged():
    assert np.count_nonzero(abs(signal.correlate(chirp_train(), chirp())) > 0.45 * np.square(chirp()).sum()) == 8
    clean, one, many = (
        load_echo(played([Pose(2, 1.5)] * n, noise, 1.00002), RATE) for n, noise in ((1, 0), (1, 0.1), (8, 0.1))
    )
    assert (one.chirps, many.chirps) == (1, 8)
    room, once, averaged = (x.echo[:, 1500:].var() / x.echo[:, :200].var() for x in (clean, one, many))
    assert averaged - room < (once - room) / 4  # an eighth of the noise, in theory
    assert abs(np.fft.rfft(many.echo[0, :200])).sum() / many.echo[0, :200].std() == pytest.approx(
        abs(np.fft.rfft(clean.echo[0, :200])).sum() / clean.echo[0, :200].std(), rel=0.03
    )  # no treble is lost to misalignment


def test_chirps_from_another_place_are_left_out_aloud():
    with pytest.warns(UserWarning, match="left out 2 of 6"):
        assert load_echo(played([Pose(3.5, 2.5, heading=60)] * 2 + [Pose(2, 1.5)] * 4, 0.01), RATE).chirps == 4


@pytest.mark.parametrize(("heading", "side"), [(0, 1), (180, -1)])
def test_the_strongest_reflection_is_the_near_wall_on_its_side(heading, side):
    audio = record(shoebox(9, 8, 5), Pose(4.5, 7.1, 2.5, heading), Rig(), np.random.default_rng(0))
    first = find_reflections(load_echo(audio, RATE).echo)[0]
    assert first.distance == pytest.approx(0.9, abs=0.16) and side * first.left > 5


@pytest.mark.parametrize(("samples", "window", "frames"), [(2646, 64, 166), (960, 32, 121)])
def test_the_spectrogram_equals_librosas(samples, window, frames):
    echo = np.random.default_rng(0).normal(size=(3, 2, samples)).astype(np.float32)
    level = normalise(torch.tensor(echo))
    expected = abs(
        librosa.stft(
            0.1 * echo / np.sqrt(np.mean(echo**2, (1, 2), keepdims=True)),
            n_fft=512,
            win_length=window,
            hop_length=window // 4,
        )
    )
    assert expected.shape == (3, 2, 257, frames)
    np.testing.assert_allclose(spectrogram(level, window), expected, atol=1e-5)
    assert spectrogram(level, window, (128, 128)).shape == (3, 2, 128, 128)


def test_a_long_file_is_refused_before_it_is_decoded(tmp_path, monkeypatch):
    looks = []
    path = write(tmp_path / "long.flac", np.zeros((2, 8000 * 400), np.int16), 8000)
    monkeypatch.setattr("echodiffusion.data.sound._check_size", lambda *a: looks.append(a) or _check_size(*a))
    with pytest.raises(InputError, match="too long: 400 s"):
        load_echo(path)
    assert len(looks) == 1  # at its first packet


def piped(path, size):
    "The file as a program writes it when it cannot go back to fill in the length."
    content = bytearray(path.read_bytes())
    if path.suffix == ".flac":
        content[21:26] = bytes([content[21] & 0xF0, 0, 0, 0, 0])
    else:
        at = content.index(b"data") + 4
        content[4:8], content[at : at + 4] = min(size + 36, 2**32 - 1).to_bytes(4, "little"), size.to_bytes(4, "little")
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(("name", "size"), [("a.flac", 0), ("a.wav", 0), ("a.wav", 2**32 - 1), ("a.wav", 0x7FFFF000)])
def test_a_file_written_to_a_pipe(tmp_path, name, size):
    expected = soundfile.read(write(tmp_path / name, simulated(0)[0]))[0].T
    np.testing.assert_array_equal(read_audio(piped(tmp_path / name, size))[0], expected)
    with pytest.raises(InputError, match="too long"):
        read_audio(piped(write(tmp_path / name, np.zeros((2, 8000 * 400), np.int16), 8000), size))


def test_the_public_piped_files(shared):
    expected = read_audio(Path(__file__).parent.parent / "data/example.wav")[0]
    for name in "piped.flac", "no_length.wav":
        np.testing.assert_array_equal(read_audio(shared.parent / "cases/audio" / name)[0], expected)


@pytest.mark.parametrize("channels", [2, 12])
@pytest.mark.parametrize("form", ["wav PCM_U8", "wav PCM_24", "wav DOUBLE", "aiff PCM_16", "caf FLOAT", "w64 PCM_32"])
def test_samples_are_read_as_libsndfile_reads_them(tmp_path, form, channels):
    suffix, subtype = form.split()
    file = write(tmp_path / f"a.{suffix}", NOISE.reshape(channels, -1), subtype=subtype)
    np.testing.assert_allclose(read_audio(file)[0], soundfile.read(file)[0].T, atol=1e-7)


def test_a_title_in_latin_1_is_no_obstacle(tmp_path):
    with soundfile.SoundFile(tmp_path / "a.wav", "w", RATE, 2) as file:
        file.title = "kuche"
        file.write(NOISE.T)
    (tmp_path / "a.wav").write_bytes((tmp_path / "a.wav").read_bytes().replace(b"kuche", "küche".encode("latin-1")))
    assert read_audio(tmp_path / "a.wav")[0].shape == NOISE.shape


def test_a_playlist_does_not_open_other_files(tmp_path):
    write(tmp_path / "a.wav", simulated(0)[0])
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile a.wav\n")
    with pytest.raises(InputError, match="not audio"):
        read_audio(tmp_path / "list.wav")
