"""Stored episodes: reading our layout, and importing the others."""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from layouts import LAYOUTS, joined, save, trajectory
from runs import settings

import dreamer
import genrl
from common import UserError
from common.replay import Replay, SequenceReplay
from solorl_tasks.data_settings import settings_of_data
from solorl_tasks.episodes import Dataset, write_episode
from solorl_tools import import_episodes


def read(folder):
    data = Dataset(Path(folder))
    return joined(data.read(16, data.action_space()[0]))


def imported(flags=""):
    import_episodes.main(["data", "new", *flags.split()])
    return read("new")


def arrays(rows=6, **changes):
    found = dict(observation=np.ones((rows, 3)), action=np.full((rows, 2), 0.5), reward=np.ones(rows))
    found |= dict(is_first=np.arange(rows) == 0, is_terminal=np.zeros(rows)) | changes
    return {key: value for key, value in found.items() if value is not None}


@pytest.mark.parametrize(("layout", "pixels"), [(name, each) for name, (_, kinds) in LAYOUTS.items() for each in kinds])
def test_every_layout_gives_the_same_rows(layout, pixels):
    episodes = [trajectory(9, pixels, terminal=True), trajectory(12, pixels), trajectory(7, pixels)]
    LAYOUTS[layout][0](Path("data/nested"), episodes)
    if layout in ("ours", "GenRL"):
        torch.testing.assert_close(read("data"), joined(episodes), rtol=0, atol=0)
    else:
        with pytest.raises(UserError, match="solorl-import data"):
            read("data")
    torch.testing.assert_close(imported(), joined(episodes), rtol=0, atol=0)
    assert ("clip_video" in Dataset(Path("new")).first.headers) == (layout == "GenRL")


def test_a_lost_dreamer_v3_chunk_starts_a_new_episode():
    LAYOUTS["DreamerV3"][0](Path("data"), [trajectory(15)])
    min(Path("data").glob("*-id1-id2-*")).unlink()
    assert imported().is_first.tolist() == [True, False, False, False, False] * 2


def test_sensors_keep_their_order_and_may_stand_beside_frames():
    LAYOUTS["DreamerV2"][0](Path("data"), [episode := trajectory(9, pixels=False)])
    assert imported("--sensors velocity,height").obs["vector"].equal(episode.obs["vector"].roll(-1, 1))
    assert Dataset(Path("new")).about["sensors"] == "velocity,height"
    LAYOUTS["DreamerV2"][0](Path("frames"), [episode := trajectory(9)])
    import_episodes.main(["frames", "both", "--sensors", "height"])
    torch.testing.assert_close(read("both").obs, episode.obs | dict(vector=torch.arange(9)[:, None] / 10))


def test_relabelled_rewards_are_those_that_the_task_pays():
    task = dict(env_id="dm_control/cartpole-swingup-v0", env_kwargs="{}", max_episode_steps=0)
    with import_episodes.registered_env(import_episodes.SimpleNamespace(**task)) as env:
        env.reset(seed=0)
        steps = [(env.step(np.ones(1))[1], env.unwrapped.physics.get_state()) for _ in range(30)]
    rewards, states = map(np.array, zip(*steps, strict=True))
    save(Path("data/a.npz"), **arrays(30, is_first=None, physics=states))
    rows = imported("--domain-name cartpole --relabel-rewards --action-repeat 2")
    # The state does not hold the control, whose cost is a fifth of the reward.
    assert rows.reward[1:].tolist() == pytest.approx(2 * rewards[1:] / 0.8, rel=1e-3)
    for domain, cause in dict(reacher="draws goals", walker="another body").items():
        with pytest.raises(SystemExit, match=cause):
            import_episodes.main(["data", "refused", "--domain-name", domain, "--relabel-rewards"])
    assert not [*Path().glob("*refused*")]


@pytest.mark.parametrize("name", ["20260102T09000{}-cheetah-run-59.npz", "rows-{}.npz"])
def test_a_files_content_says_what_it_is_and_not_its_name(name):
    for number in range(3):
        save(Path("data", name.format(number)), **arrays(action=np.arange(6)[:, None] / 10))
    replay = Replay(9, dict(vector=torch.zeros(3)), 2)
    replay.start_episode(dict(vector=torch.zeros(3)))
    replay.save(Path("data/kept"))
    assert imported().action.flatten().tolist() == pytest.approx([0, 0.1, 0.2, 0.3, 0.4, 0.5] * 3)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (arrays(next_obs=np.ones((6, 3))), "seems to list transitions"),
        (arrays(is_terminal=None, done=np.ones(6)), "seems to list transitions"),
        (arrays(observation=np.zeros((6, 84, 84, 4), np.uint8)), "must be uint8 RGB"),
        (arrays(observation=np.zeros((6, 9, 9, 1), np.uint8)), "must be uint8 RGB"),
    ],
)
def test_what_cannot_be_read_rightly_is_neither_read_nor_imported(content, cause):
    save(Path("data/a.npz"), **content)
    with pytest.raises(UserError, match="another tool's layout"):
        read("data")
    with pytest.raises(SystemExit, match=f"a.npz.*{cause}"):
        imported()


@pytest.mark.parametrize("flags", ["--clip-actions", "--env-id MountainCarContinuous-v0"])
def test_an_import_clips_the_actions_that_the_environment_clipped(flags):
    save(Path("data/a.npz"), **arrays(4, is_first=None, action=np.array([0, 0.5, 1.7, -3])))
    for refused in ("", "--env-id Pendulum-v1"):  # whose torque runs to 2, so clipping may be wrong
        with pytest.raises(SystemExit, match=r"outside -1 to 1.*--clip-actions.*other bounds"):
            imported(refused)
    assert imported(flags).action.flatten().tolist() == [0, 0.5, 1, -1]


def test_dreamer_clips_the_actions_that_its_environment_clips():
    save(Path("data/a.npz"), **arrays(4, observation=np.ones((4, 2)), action=np.array([0, 0.5, 1.7, -3])))
    args = settings(dreamer, "--preset debug --data-dir data --env-id MountainCarContinuous-v0")
    data = dreamer.offline.Data(args, 1, dreamer.make_env(args), torch.device("cpu"))
    data.fill(replay := SequenceReplay(4, dict(vector=torch.zeros(2)), 1, length=2))
    assert replay.columns["action"].flatten().tolist() == [0, 0.5, 1, -1]


@pytest.mark.parametrize(("rows", "repeat"), [(251, 4), (501, 2), (1001, 1), (12, 2)])
def test_the_length_of_dm_controls_episodes_tells_their_action_repeat(rows, repeat):
    write_episode(Path("data/a.npz"), trajectory(rows), {})
    env_id = "dm_control/reacher-easy-v0"
    for script, flags in [
        (dreamer, "--domain-name reacher"),
        (dreamer, f"--env-id {env_id}"),
        (genrl, f"--env-id {env_id}"),
    ]:
        assert settings(script, f"--data-dir data {flags}").action_repeat == repeat
    assert dreamer.offline.with_environment(settings(dreamer, "--data-dir data"), env_id).action_repeat == repeat


def test_a_noted_action_repeat_is_kept_for_an_environment_that_is_named_later():
    write_episode(Path("data/a.npz"), trajectory(9), dict(env_id="mine:Env-v0", action_repeat=2, obs_keys=""))
    assert dreamer.offline.with_environment(settings(dreamer, "--data-dir data"), "mine:Env-v0").action_repeat == 2


def test_an_evaluation_may_not_see_sharper_frames_than_the_data_has():
    def load(flags):
        args = settings(dreamer, f"--data-dir data --domain-name reacher {flags}")
        with dreamer.make_env(args) as env:
            dreamer.offline.Data(args, 1, env, torch.device("cpu"))

    write_episode(Path("data/a.npz"), trajectory(9), {})
    load("")  # which draws at the data's size
    with pytest.raises(UserError, match="use --image-size 16"):
        load("--render-size 64")


def test_a_flag_for_the_end_is_no_sensor():
    save(Path("data/a.npz"), **arrays(observation=None, obs=np.ones((6, 3)), done=np.ones(6)))
    assert imported().obs["vector"].shape == (6, 3)


def test_an_import_overwrites_nothing_and_stays_out_of_its_source():
    save(Path("data/a.npz"), **arrays())
    Path("taken").mkdir()
    for destination in ("taken", "data/new"):
        with pytest.raises(SystemExit, match="give a new folder"):
            import_episodes.main(["data", destination])


def test_extra_keys_stray_files_and_second_links_are_ignored_and_no_pickle_is_loaded():
    save(Path("data/run/a.npz"), **arrays(about=np.array([{}]), note=np.array([{"a": 1}]), odd=np.full(2, np.nan)))
    for stray in ("._a.npz", "b.partial", "notes.txt", "replay/rows-0-1.npz", ".ipynb_checkpoints/a.npz"):
        Path("data", stray).parent.mkdir(exist_ok=True)
        Path("data", stray).write_text("not an episode")
    Path("data/latest").symlink_to("run")
    Path("data/run/loop").symlink_to("..")
    assert read("data").reward.tolist() == [0, 1, 1, 1, 1, 1]
    assert Dataset(Path("data")).about == {}


@pytest.mark.parametrize(
    ("actions", "space"),
    [([0, 2, 1], (3, True)), ([[0, 0], [0, 1], [1, 0]], (2, True)), ([[0, 0], [1, 1], [1, 0.0]], (2, False))],
)
def test_numbered_and_one_hot_actions_are_discrete(actions, space):
    save(Path("data/a.npz"), **arrays(3, action=np.array(actions)))
    assert imported().action.equal(read("data").action)
    assert Dataset(Path("data")).action_space() == Dataset(Path("new")).action_space() == space


def test_a_limit_keeps_the_last_files_in_natural_order():
    for number in (2, 9, 10):
        save(Path(f"data/episode_{number}.npz"), **arrays(observation=np.full((6, 1), number)))
    with pytest.raises(SystemExit, match=r"episode_10\.npz alone has 6 rows"):
        imported("--data-limit 5")
    assert imported("--data-limit 17").obs["vector"][::6, 0].tolist() == [9, 10]


@pytest.mark.parametrize("order", "CF")
def test_a_long_file_is_read_and_resized_in_slices(order):
    shades = np.arange(300) % 251
    frames = np.array(np.broadcast_to(shades[:, None, None, None], (300, 3, 20, 20)), np.uint8, order=order)
    save(Path("data/a.npz"), **arrays(300, observation=frames, reward=shades))
    rows = read("data")
    assert rows.obs["image"].equal(rows.reward.byte()[:, None, None, None].expand(300, 3, 16, 16))


def test_our_files_must_agree_on_their_settings():
    write_episode(Path("data/a.npz"), trajectory(9), dict(action_repeat=2, env_id=3))
    assert Dataset(Path("data")).about == dict(action_repeat=2)
    write_episode(Path("data/b.npz"), trajectory(9), dict(action_repeat=8))
    with pytest.raises(UserError, match=r"b\.npz has the setting action_repeat 8"):
        Dataset(Path("data"))


@pytest.mark.parametrize(
    ("about", "flags", "expected"),
    [
        (dict(env_id="a_module:Env-v0", obs_keys=""), {}, dict(env_id="none")),
        (dict(env_id="CartPole-v1", sensors="ignored"), {}, dict(env_id="CartPole-v1", obs_keys="render", sensors="")),
        (dict(env_id="CartPole-v1", env_kwargs='{"a": 1}'), dict(env_id="Acrobot-v1"), dict(env_kwargs="{}")),
        ({}, {}, dict(env_id="none", render_size=16, cheap_render=False)),
    ],
)
def test_the_settings_that_data_implies(about, flags, expected):
    write_episode(Path("data/a.npz"), trajectory(9), about)
    assert settings_of_data(Dataset(Path("data")), flags).items() >= expected.items()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (arrays(0), "empty"),
        (arrays(action=None), "no action"),
        (arrays(reward=np.ones(5)), "5 rows of reward, but 6 of action"),
        (arrays(reward=np.ones((6, 2))), "2 values of reward"),
        (arrays(reward=np.full(6, np.nan)), "not finite"),
        (arrays(reward=np.array([{}] * 6)), "array of numbers"),
        (arrays(observation=np.ones((6, 4))), "observations of"),
        (arrays(action=np.full((6, 2), 2.0)), "outside -1 to 1"),
        (arrays(action=np.full((6, 3), 0.5)), "actions of size 3"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(content, cause):
    save(Path("data/a.npz"), **arrays())
    save(Path("data/b.npz"), **content)
    with pytest.raises(UserError, match=rf"b\.npz.*{cause}"):
        read("data")


@pytest.mark.parametrize("damage", [lambda _: b"", lambda b: b[:-30], lambda b: b[:900] + bytes(9) + b[909:]])
def test_a_damaged_file_is_named(damage):
    write_episode(path := Path("data/a.npz"), trajectory(9), {})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=r"a\.npz is damaged"):
        read("data")


def test_missing_and_empty_folders_and_other_archives_are_named():
    with pytest.raises(UserError, match="data is not a folder"):
        read("data")
    Path("data").mkdir()
    with pytest.raises(UserError, match=r"data holds no \.npz"):
        read("data")
    zipfile.ZipFile("data/a.npz", "w").close()
    with pytest.raises(UserError, match=r"a\.npz has no action"):
        read("data")


def test_the_checksum_follows_the_content_and_not_the_place():
    write_episode(Path("a/0.npz"), trajectory(9), {})
    write_episode(Path("b/0.npz"), trajectory(9), {})
    shutil.copytree("a", "moved")
    a, b, moved = (Dataset(Path(folder)).checksum for folder in ("a", "b", "moved"))
    assert a == moved != b
