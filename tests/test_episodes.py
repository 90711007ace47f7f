import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from layouts import LAYOUTS, save, trajectory
from runs import ROOT

from common.episodes import Dataset, Rows, write_episode
from common.replay import Replay

GENRL_SAMPLE = ROOT.parent / "shared" / "reference" / "genrl_stickman_episode"


def read(folder, pixels=True, size=16, limit=0):
    data = Dataset(Path(folder), limit)
    keys = data.obs_keys(pixels)
    data.obs_shape(keys, pixels)
    parts = data.read(keys, size if pixels else None, data.action_space()[0])
    return Rows(*map(torch.cat, zip(*parts, strict=True)))


@pytest.mark.parametrize(
    ("layout", "pixels"),
    [(name, pixels) for name, (_, kinds) in LAYOUTS.items() for pixels in kinds],
)
def test_every_layout_gives_the_same_rows(layout, pixels):
    episodes = [trajectory(9, pixels, terminal=True), trajectory(12, pixels), trajectory(7, pixels)]
    LAYOUTS[layout][0](Path("data/nested"), episodes)
    torch.testing.assert_close(read("data", pixels), Rows(*map(torch.cat, zip(*episodes, strict=True))), rtol=0, atol=0)


def test_a_lost_dreamer_v3_chunk_starts_a_new_episode():
    LAYOUTS["DreamerV3"][0](Path("data"), [episode := trajectory(15)])
    min(Path("data").glob("*-id1-id2-*")).unlink()
    rows = read("data")
    assert rows.is_first.nonzero().flatten().tolist() == [0, 5]
    assert all(any(frame.equal(kept) for kept in rows.obs) for frame in episode.obs[10:])


@pytest.mark.skipif(not GENRL_SAMPLE.exists(), reason="needs GenRL's sample episode")
def test_genrls_own_episode():
    rows = read(GENRL_SAMPLE, size=64)
    assert (rows.obs.shape, rows.action.shape) == ((501, 3, 64, 64), (501, 10))
    assert rows.reward.sum().item() == pytest.approx(845.8, abs=0.05)
    assert (rows.is_first.sum(), rows.is_terminal.sum()) == (1, 0)


def arrays(rows=6, **changes):
    found = dict(observation=np.ones((rows, 3)), action=np.full((rows, 2), 0.5), reward=np.ones(rows)) | changes
    return {key: value for key, value in found.items() if value is not None}


@pytest.mark.parametrize("name", ["20260102T09000{}-cheetah-run-59.npz", "rows-{}.npz"])
def test_a_files_content_says_what_it_is_and_not_its_name(name):
    for number in range(3):
        save(Path("data", name.format(number)), **arrays(action=np.arange(6)[:, None] / 10))
    replay = Replay(9, (3,), torch.float32, 2)
    replay.start_episode(torch.zeros(3))
    replay.save(Path("data/kept"))
    assert read("data", pixels=False).action.flatten().tolist() == pytest.approx([0, 0.1, 0.2, 0.3, 0.4, 0.5] * 3)


@pytest.mark.parametrize("key", ["next_obs", "next_observations", "state_next", "done", "terminals"])
def test_a_table_of_transitions_is_refused(key):
    save(Path("data/a.npz"), **arrays(observation=None, obs=np.ones((6, 3)), **{key: np.ones(6)}))
    with pytest.raises(ValueError, match=f"a.npz has {key}, so it seems to list transitions"):
        read("data", pixels=False)


def test_a_flag_for_the_end_is_no_sensor():
    save(Path("data/a.npz"), **arrays(observation=None, obs=np.ones((6, 3)), done=np.ones(6), is_terminal=np.zeros(6)))
    assert read("data", pixels=False).obs.shape == (6, 3)


def test_extra_keys_and_stray_files_are_ignored_and_no_pickle_is_loaded():
    save(Path("data/a.npz"), **arrays(about=np.array([1]), note=np.array([{"a": 1}]), odd=np.full(2, np.nan)))
    for stray in ("._a.npz", "b.partial", "notes.txt", "replay/rows-0-1.npz", ".ipynb_checkpoints/a.npz"):
        Path("data", stray).parent.mkdir(exist_ok=True)
        Path("data", stray).write_text("not an episode")
    assert read("data", pixels=False).reward.tolist() == [0, 1, 1, 1, 1, 1]
    assert Dataset(Path("data")).about == {}


@pytest.mark.parametrize(
    ("actions", "space"),
    [([0, 2, 1], (3, True)), ([[0, 0], [0, 1], [1, 0]], (2, True)), ([[0, 0], [1, 1], [1, 0.0]], (2, False))],
)
def test_numbered_and_one_hot_actions_are_discrete(actions, space):
    save(Path("data/a.npz"), **arrays(3, action=np.array(actions)))
    assert Dataset(Path("data")).action_space() == space
    assert read("data", pixels=False).action.shape == (3, space[0])


def test_a_limit_keeps_the_last_files_in_natural_order():
    for number in (2, 9, 10):
        save(Path(f"data/episode_{number}.npz"), **arrays(observation=np.full((6, 1), number)))
    assert read("data", pixels=False, limit=17).obs[::6, 0].tolist() == [9, 10]
    with pytest.raises(ValueError, match=r"episode_10\.npz alone has 6 rows"):
        Dataset(Path("data"), 5)


@pytest.mark.parametrize("order", "CF")
def test_a_long_file_is_read_and_resized_in_slices(order):
    shades = np.arange(300) % 251
    frames = np.array(np.broadcast_to(shades[:, None, None, None], (300, 20, 20, 3)), np.uint8, order=order)
    save(Path("data/a.npz"), **arrays(300, observation=frames, reward=shades))
    rows = read("data")
    assert rows.obs.equal(rows.reward.byte()[:, None, None, None].expand(300, 3, 16, 16))


@pytest.mark.parametrize("channels", [1, 4])
def test_frames_that_are_not_rgb_are_refused(channels):
    save(Path("data/a.npz"), **arrays(observation=np.zeros((6, 84, 84, channels), np.uint8)))
    with pytest.raises(ValueError, match="must be uint8 RGB"):
        read("data")


def test_a_linked_folder_is_read_once():
    save(Path("data/run/a.npz"), **arrays())
    Path("data/latest").symlink_to("run")
    Path("data/run/loop").symlink_to("..")
    assert Dataset(Path("data")).rows == 6


def test_our_files_must_agree_on_their_settings():
    write_episode(Path("data/a.npz"), trajectory(9), dict(action_repeat=2, env_id=3))
    assert Dataset(Path("data")).about == dict(action_repeat=2)
    write_episode(Path("data/b.npz"), trajectory(9), dict(action_repeat=8))
    with pytest.raises(ValueError, match=r"b\.npz has the settings"):
        _ = Dataset(Path("data")).about


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (arrays(1), "too short"),
        (arrays(action=None), "no action"),
        (arrays(reward=None), "no reward"),
        (arrays(reward=np.ones(5)), "5 rows of reward, but 6 of action"),
        (arrays(reward=np.ones((6, 2))), "2 values of reward"),
        (arrays(reward=np.full(6, np.nan)), "not finite"),
        (arrays(reward=np.array([{}] * 6)), "array of numbers"),
        (arrays(observation=np.ones((6, 4))), "states of"),
        (arrays(action=np.ones((6, 0))), "array of numbers"),
        (arrays(action=np.full((6, 2), 2.0)), "outside -1 to 1"),
        (arrays(action=np.full((6, 3), 0.5)), "actions of size 3"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(content, cause):
    save(Path("data/a.npz"), **arrays())
    save(Path("data/b.npz"), **content)
    with pytest.raises(ValueError, match=rf"b\.npz.*{cause}"):
        read("data", pixels=False)


@pytest.mark.parametrize("damage", [lambda _: b"", lambda b: b[:-30], lambda b: b[:900] + bytes(9) + b[909:]])
def test_a_damaged_file_is_named(damage):
    write_episode(path := Path("data/a.npz"), trajectory(9), {})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"a\.npz is damaged"):
        read("data")


def test_missing_and_empty_folders_and_other_archives_are_named():
    with pytest.raises(ValueError, match="data is not a folder"):
        read("data")
    Path("data").mkdir()
    with pytest.raises(ValueError, match=r"data holds no \.npz"):
        read("data")
    zipfile.ZipFile("data/a.npz", "w").close()
    with pytest.raises(ValueError, match=r"a\.npz has no action"):
        read("data")


def test_the_checksum_follows_the_content_and_not_the_place():
    write_episode(Path("a/0.npz"), trajectory(9), {})
    write_episode(Path("b/0.npz"), trajectory(9), {})
    shutil.copytree("a", "moved")
    a, b, moved = (Dataset(Path(folder)).checksum for folder in ("a", "b", "moved"))
    assert a == moved != b
