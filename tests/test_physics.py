"""The simulator against closed forms, pyroomacoustics and measurements."""

from dataclasses import replace

import numpy as np
import pyroomacoustics as pra
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from echodiffusion.audio import RATE, WINDOW
from echodiffusion.sim.furnishing import Box, place, random_room
from echodiffusion.sim.heads import direction, load_head, microphone_pair, parametric_head, read_sofa
from echodiffusion.sim.paths import Arrivals, diffuse, specular
from echodiffusion.sim.rigs import AIR, Rig, impulse_response, record
from echodiffusion.sim.rooms import BANDS, Material, Pose, empty_room, panel_room, render_depth, sample_poses, shoebox

PLANS = {"shoebox": [(0, 0), (5.2, 0), (5.2, 3.9), (0, 3.9)], "L": [(0, 0), (6, 0), (6, 3), (3.2, 3), (3.2, 5), (0, 5)]}
seeds = st.integers(0, 10_000)


def both_rooms(plan, scattering, seed, **options):
    ours = empty_room(PLANS[plan], 2.7, Material((0.2,) * 5, scattering))
    source, listener = (
        pose.position + (0, 0, z) for pose, z in zip(sample_poses(ours, 2, np.random.default_rng(seed)), (0.3, 0))
    )
    material = pra.Material(0.2, scattering)
    theirs = pra.Room.from_corners(np.transpose(PLANS[plan]), fs=RATE, max_order=3, materials=material, **options)
    theirs.extrude(2.7, materials=material)
    if scattering:
        theirs.set_ray_tracing(n_rays=20_000, time_thres=0.08, hist_bin_size=0.002, receiver_radius=0.3)
    return ours, theirs.add_source(source).add_microphone(listener), source, listener


def straight(room, source, listener):
    "The direct sound, where nothing blocks it."
    origin = source[None][room.clear(source[None], listener[None])]
    return Arrivals(origin, np.ones((len(origin), 5)), origin)


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("seed", range(10))
def test_each_reflection_matches_pyroomacoustics(plan, seed):
    ours, theirs, source, listener = both_rooms(plan, 0.0, seed)
    theirs.image_source_model()
    seen = theirs.visibility[0][0].astype(bool) & (theirs.sources[0].orders > 0)
    images, damping = theirs.sources[0].images.T[seen], theirs.sources[0].damping[0, seen]
    arrivals = specular(ours, source, listener, reach=100)
    gaps = np.linalg.norm(arrivals.origin[:, None] - images, axis=2)
    match = gaps.argmin(1)
    assert sorted(match) == list(range(len(images)))  # none missing, none extra
    assert gaps.min(1).max() < 343 / RATE
    assert abs(20 * np.log10(arrivals.gain[:, 0] / damping[match])).max() < 1


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("scattering", [0.1, 0.3])
@pytest.mark.parametrize("seed", range(3))
def test_scattered_energy_matches_pyroomacoustics(plan, scattering, seed):
    ours, theirs, source, listener = both_rooms(plan, scattering, seed, ray_tracing=True, air_absorption=True)
    pra.random.seed(seed)
    band = signal.butter(4, (200, 8000), "bandpass", fs=RATE, output="sos")  # their air absorption stops at 8 kHz
    found, expected, rng = [], [], np.random.default_rng(seed)
    for _ in range(8):  # both simulators draw their tails at random, so compare mean energies
        theirs.compute_rir()
        expected.append(theirs.rir[0][0][pra.constants.get("frac_delay_length") // 2 :][:WINDOW])
        parts = straight(ours, source, listener), specular(ours, source, listener), diffuse(ours, source, listener, rng)
        found.append(
            impulse_response(Arrivals(*map(np.concatenate, zip(*parts))), microphone_pair(0), Pose(*listener))[0]
        )
    energy = [
        10 * np.log10(np.square(signal.sosfilt(band, x)).reshape(8, 6, -1).sum((0, 2))) for x in (found, expected)
    ]
    heard = energy[1] > energy[1].max() - 25  # the first bin is silent when the source is far
    assert heard.sum() >= 5 and abs(energy[0] - energy[1])[heard].max() < 3


@given(st.floats(0.5, 15), st.floats(0, 360))
def test_a_pair_hears_the_exact_delay_and_level(distance, azimuth):
    origin = distance * direction(azimuth)
    response = impulse_response(
        Arrivals(origin[None], np.ones((1, 5)), origin[None]), microphone_pair(0.2), Pose(0, 0, 0)
    )
    for ear, side in zip(response, (0.1, -0.1)):
        flight, hertz = np.linalg.norm(origin - (0, side, 0)), BANDS[1:]
        spectrum = np.exp(-2j * np.pi * np.outer(hertz, np.arange(WINDOW) / RATE - flight / 343)) @ ear
        assert abs(np.angle(spectrum) / (2 * np.pi * hertz) * RATE).max() < 0.02  # samples
        assert 20 * np.log10(abs(spectrum) * flight) == pytest.approx(-AIR[1:] * flight, abs=0.3)


def test_first_reflections_match_dechorate(shared):
    measured = scipy.io.loadmat(shared / "dechorate" / "data_rooge.mat")
    room, source, speed = shoebox(5.705, 5.965, 2.355), measured["src"][:, 0], measured["c"].item()
    errors = []
    for index, microphone in enumerate(measured["mics"].T):
        first = specular(room, source, microphone, order=1)
        moved = first.origin - source
        axis = abs(moved).argmax(1)
        origins = [source, *first.origin[np.argsort(2 * axis + (moved[range(6), axis] > 0))]]
        clicks = [Arrivals(origin[None], np.ones((1, 5)), origin[None]) for origin in origins]
        times = [
            impulse_response(c, microphone_pair(0), Pose(*microphone), speed=speed)[0].argmax() / RATE for c in clicks
        ]
        errors.append(abs(np.array(times) - [measured["T_direct"][0, index], *measured["T_reflct"][:, index]]))
    errors = np.mean(errors, 0)
    assert errors.mean() < 0.0005
    assert np.delete(errors, 3).max() < 0.0005  # the annotations of the wall y = 0 are 1.2 ms from plain geometry


def interaural_delay(response, rate=RATE):
    low = signal.sosfiltfilt(signal.butter(4, 1500, fs=rate, output="sos"), np.pad(response, ((0, 0), (200, 200))))
    left, right = signal.resample_poly(low, 8, 1, axis=1)
    return (signal.correlate(right, left).argmax() - len(left) + 1) / (8 * rate)


def hear(head, towards):
    return impulse_response(Arrivals(1.4 * towards[None], np.ones((1, 5)), towards[None]), head, Pose(0, 0, 0), 512)


@pytest.mark.parametrize(
    ("file", "builtin"),
    [("MIT_KEMAR_normal_pinna", True), ("MIT_KEMAR_normal_pinna", False), ("FHK_HRIR_L2354", False)],
)
def test_interaural_delay_round_the_horizon(shared, file, builtin):
    path = shared / "hrtf" / f"{file}.sofa"
    directions, responses, _, rate = read_sofa(path)
    head, level = parametric_head() if builtin else load_head(path), abs(directions[:, 2]) < 0.01
    errors = [
        interaural_delay(hear(head, d)) - interaural_delay(r, rate) for d, r in zip(directions[level], responses[level])
    ]
    assert len(errors) > 50 and np.abs(errors).max() < 100e-6
    assert interaural_delay(hear(head, direction(90))) > 500e-6  # the left ear hears the left first


@pytest.mark.parametrize("pair", [((0, 0), (180, 0)), ((0, 40), (0, -40))], ids=["front-back", "up-down"])
def test_the_builtin_head_tells_apart_what_a_pair_cannot(pair):
    def contrast(head):
        a, b = (20 * np.log10(abs(np.fft.rfft(hear(head, direction(*angles))[0]))[46:186]) for angles in pair)
        return abs(a - b).max()

    assert contrast(parametric_head()) > 5 and contrast(microphone_pair()) < 0.1


@given(st.floats(0, 360), st.floats(30, 130), st.floats(0.3, 2.2))
def test_depth_matches_closed_form(heading, fov, height):
    size, pose = np.array([5.0, 4.0, 2.5]), Pose(1.7, 2.9, height, heading)
    offsets = np.tan(np.radians(fov / 2)) * (1 - (2 * np.arange(128) + 1) / 128)
    rays = np.stack(np.broadcast_arrays(1.0, offsets, offsets[:, None]), -1) @ pose.axes
    expected = (np.where(rays > 0, size - pose.position, pose.position) / np.maximum(abs(rays), 1e-12)).min(-1)
    np.testing.assert_allclose(render_depth(shoebox(*size), pose, fov), expected, rtol=1e-5)


@given(seeds)
def test_sound_and_picture_share_one_closed_geometry(seed):
    rng = np.random.default_rng(seed)
    room = random_room(rng)
    [pose] = sample_poses(room, 1, rng)
    offsets = 1 - (2 * np.arange(128) + 1) / 128
    rays = (np.stack(np.broadcast_arrays(1.0, offsets, offsets[:, None]), -1) @ pose.axes).reshape(-1, 3)
    depth, cast = render_depth(room, pose).ravel(), room.cast(np.tile(pose.position, (len(rays), 1)), rays)[1]
    assert depth.min() > 0.1 and np.mean(abs(depth - cast) < 1e-3) > 0.999


@given(seeds)
def test_mirroring_the_room_swaps_the_ears_and_flips_the_map(seed):
    rng = np.random.default_rng(seed)
    room, flip = random_room(rng), np.array([1, -1, 1])
    [pose] = sample_poses(room, 1, rng)
    mirrored = replace(room, triangles=room.triangles * flip, mirrors=(room.mirrors * flip)[:, [0, 2, 1]])
    views = (room, pose), (mirrored, Pose(pose.x, -pose.y, pose.z, -pose.heading))
    np.testing.assert_allclose(render_depth(*views[0]), render_depth(*views[1])[:, ::-1], rtol=1e-4)
    a, b = (record(*view, Rig(snr_db=200), rng, rays=0) for view in views)
    assert np.linalg.norm((a - b[::-1])[:, 300:]) < 0.03 * np.linalg.norm(a[:, 300:])
    a, b = (np.mean([record(*view, Rig(), rng)[:, 300:2700] ** 2 for _ in range(64)], 0) for view in views)
    assert abs(10 * np.log10(a.reshape(2, 4, -1).sum(2) / b[::-1].reshape(2, 4, -1).sum(2))).max() < 3


def test_furniture_blocks_a_reflection_and_makes_its_own():
    box, listener = shoebox(6, 4), np.array([2.0, 2.0, 1.25])
    panels = np.concatenate([box.mirrors, place([Box((0, 0.5), (0, 2), (0, 2))], Pose(4, 1, 0))])
    furnished = panel_room(panels, [box.materials[0]] * len(panels), box.floor)
    furthest = [
        specular(room, listener + (0.1, 0, 0), listener, order=1).origin[:, 0].max() for room in (box, furnished)
    ]
    assert furthest == pytest.approx([9.9, 5.9], abs=1e-3)


@pytest.mark.parametrize("speaker", [(0, 0, 0), (0, 0, -0.1), (0.1, 0.03, 0)])
def test_a_speaker_at_the_ears_loses_no_corner_reflection(speaker):
    listener = np.array([1.9, 1.3, 1.2])
    assert len(specular(shoebox(5, 4), listener + speaker, listener, reach=100).origin) == 6 + 18 + 38


def test_snr_is_against_the_reflections():
    room, pose = shoebox(5, 4), Pose(2, 2)
    clean, noisy = (record(room, pose, Rig(snr_db=snr, direct_db=-200), np.random.default_rng(0)) for snr in (200, 20))
    assert 20 * np.log10(clean.std() / (noisy - clean).std()) == pytest.approx(20, abs=0.3)
