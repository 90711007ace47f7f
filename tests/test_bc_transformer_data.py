"""The built-in experts, a user's .npz files, and Minari's and D4RL's data, from recording to scores."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import mujoco
import numpy as np
import pytest
import torch
from minari.dataset._storages.hdf5_storage import HDF5Storage
from runs import ROOT, assert_same_run, checkpoint, fail_at_call, settings

import bc_transformer as bc
import rad_sac
from common import UserError
from solorl_tasks.bodies_arm import Arm
from solorl_tasks.bodies_identity import split_of
from solorl_tasks.bodies_npz import ROWS, parse_pair, read_arrays
from solorl_tasks.bodies_pairs import Episode, GymPair, Pair
from solorl_tasks.bodies_suites import Recorder, recording
from solorl_tasks.gym_data import BODIES, FIRST_TEST_SEED, Demonstrations, find_datasets
from solorl_tools import migrate, record

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def debug(flags=""):
    return settings(bc, f"--preset debug --device cpu --data-dir data --total-timesteps 4 {flags}")


def train(flags=""):
    return bc.train(debug(flags))


# ---- Built-in bodies ----


def recorded(name, transitions=0, tests=4):
    return parse_pair(name, read_arrays(recording(name, tests, transitions, 0.4, None)))


def test_scores_by_hand():
    def episode(*distances):
        return Episode(None, None, None, np.array(distances))

    pair = Pair("a/b", None, radii=np.array([0.1, 0.1]), substeps=1, horizon=2)
    solved, late = episode([2, 1], [0.1, 0], [3, 3]), episode([1, 0.4], [1, 1], [0.6, 0], [0, 0])
    assert {name: values.tolist() for name, values in pair.outcomes([solved, late]).items()} == dict(
        normalized_distance=[0, pytest.approx(0.5 / 2)],
        success_rate=[1, 0],
        episodic_return=pytest.approx([-0.05, -1.3]),
        episodic_length=[1, 2],
    )


def test_the_suites_hold_out_what_they_say():
    for seen, unseen in bc.SUITES.values():
        assert all(map(bc.family_of, seen + unseen))
        assert not set(seen) & set(unseen)
    seen, unseen = bc.SUITES["arms"]
    assert Counter(split_of(pair, seen) for pair in unseen) == dict(new_body=15, new_task=3, new_both=3)


@pytest.mark.parametrize("suite", ["arms+ants", "pushers", "worms"])
def test_built_in_bodies_and_tasks_are_what_their_names_say(suite):
    seen, unseen = bc.SUITES[suite]
    identities = {name: Recorder(name).pair.identity for name in seen + unseen}
    for trained in (seen, unseen, seen[:1]):
        for name, identity in identities.items():
            assert split_of(identity, [identities[each] for each in trained]) == split_of(name, trained), name


def built(body):
    return mujoco.MjModel.from_xml_string(bc.family_of(f"{body}/reach").xml())


@pytest.mark.parametrize(("family", "size"), [("arm", 3), ("arm", 8), ("ant", 3), ("worm", 5)])
def test_each_variant_changes_what_it_names(family, size):
    plain, missing, mass, sized = (built(f"{family}{size}{end}") for end in ("", "-missing", "-mass", "-size"))
    assert plain.nu == dict(arm=size, ant=2 * size, worm=size - 1)[family] == missing.nu + 1 == mass.nu == sized.nu
    for variant, changed in ((mass, [True, False]), (sized, [False, True])):
        assert [(variant.body_mass != plain.body_mass).any(), (variant.geom_size != plain.geom_size).any()] == changed


@pytest.mark.parametrize(
    "name", ["arm5-missing/twister", "arm4/twister-wrist", "ant2/reach", "ant5/push", "worm4/reach"]
)
def test_experts_succeed_where_random_actions_do_not(name):
    pair, pair.tests = recorded(name)
    scores = {policy: outcomes["normalized_distance"].mean() for policy, outcomes in pair.references.items()}
    assert scores["expert"] < 0.03
    assert scores["random"] > 0.4


def test_a_worm_that_only_trembles_stays_where_it_is():
    pair, pair.tests = recorded("worm8/reach", tests=16)
    assert pair.references["random"]["normalized_distance"].mean() > 0.9  # a drifting simulation gives 0.5 to 0.8


def test_a_recording_replays_exactly_and_its_noise_is_not_in_the_labels():
    (pair, (test, lesson, *_)), family = recorded("ant3/touch", 1, tests=1), bc.family_of("ant3/touch")
    assert np.allclose(pair.robot.step(test.states[:-1], test.actions[:-1], pair.substeps), test.states[1:], atol=1e-5)
    assert not np.allclose(pair.robot.step(lesson.states[:-1], lesson.actions[:-1], pair.substeps), lesson.states[1:])
    assert np.allclose(lesson.actions, family.expert(pair.robot, pair.robot.observe(lesson.states, lesson.goals)))


def test_the_tests_do_not_depend_on_the_amount_of_data():
    few, many = (recorded("arm3/reach", transitions)[1] for transitions in (0, 500))
    assert [test.fingerprint() for test in few] == [test.fingerprint() for test in many[:4]]
    assert len({episode.goals[0].tobytes() for episode in many}) == len(many)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("arm9/reach", "2 to 8"), ("ant2-missing/reach", "3 to 12"), ("ant4/elbow", "touch"), ("arm4-tall/reach", "mass")],
)
def test_an_unknown_pair_is_refused_with_the_choices(name, cause):
    with pytest.raises(UserError, match=f"{re.escape(name)}.*{cause}"):
        bc.family_of(name)


def test_an_edited_expert_gets_recordings_of_its_own_and_one_that_fails_is_refused(monkeypatch):
    class Contrary(Arm):
        def expert(self, robot, scene):
            return -super().expert(robot, scene)

    args = bc.make_args(preset="debug", env_id="arm2/reach")
    bc.load_pairs(args)
    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", None)  # the cache serves
        bc.load_pairs(args)
    monkeypatch.setitem(bc.FAMILIES, "arm", Contrary)
    with pytest.raises(UserError, match="the expert of arm2/reach succeeds in"):
        bc.load_pairs(args)


# ---- A user's .npz files ----


@pytest.fixture
def arrays():
    """The file that the manual's example writes."""
    page = (ROOT / "docs/bc_transformer.md").read_text()
    exec(page.split("## Your own data")[1].split("```python")[1].split("```")[0], {})
    return dict(np.load("data/slider/reach.npz"))


def save(arrays, name="slider/reach"):
    np.savez(f"data/{name}.npz", **{key: value for key, value in arrays.items() if value is not None})


def test_the_documented_file_is_learned(arrays):
    score = train("--num-eval-episodes 32 --eval-every 0 --total-timesteps 600")
    assert score["eval/success_rate"] == score["expert/success_rate"] == 1
    assert list(Path("runs").glob("data__*"))


@pytest.mark.parametrize(
    "change",
    [
        lambda arrays: dict(xml=b"\xef\xbb\xbf" + arrays["xml"].item().replace("\n", "\r\n").encode()),
        lambda arrays: dict(xml=arrays["xml"].item().splitlines()),
        lambda arrays: {key: arrays[key].astype(np.float32) for key in ("time", "qpos", "qvel", "ctrl", "goals")},
        lambda arrays: dict(
            time=arrays["time"][:, None], goals=arrays["goals"][:, 0], goal_sites="tip", goal_radii=0.05
        ),
        lambda arrays: {key: np.stack(np.split(arrays[key], 50)) for key in arrays.keys() & ROWS},
        lambda arrays: dict(qpos=np.asfortranarray(arrays["qpos"]), reward=np.zeros(3), info=np.array([{}])),
        lambda arrays: {"xml": "<mujoco><include file='a.xml'/></mujoco>", "assets/a.xml": arrays["xml"].item()},
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(arrays, change):
    (clean,) = bc.load_pairs(debug())
    save(arrays | change(arrays))
    (found,) = bc.load_pairs(debug())
    for columns in zip(Episode.joined(found.lessons), Episode.joined(clean.lessons), strict=True):
        np.testing.assert_allclose(*columns, atol=1e-5)


MOCAP = '<body mocap="true"><site name="tip"/></body>'


def spoiled(array, value):
    return np.concatenate([array[:7], np.full_like(array[:1], value), array[8:]])


@pytest.mark.parametrize(
    ("key", "change", "cause"),
    [
        ("ctrl", lambda ctrl: spoiled(ctrl, np.nan), "ctrl is not finite in row 7"),
        ("ctrl", lambda ctrl: ctrl[:-1], r"ctrl is float64 \(.*must be numbers of shape"),
        ("qpos", np.transpose, "qpos is float64"),
        ("qvel", lambda _: None, "has no qvel"),
        ("qvel", lambda qvel: qvel.astype(object), "qvel holds Python objects"),
        ("xml", lambda _: None, "has no xml"),
        ("xml", lambda _: "robot.xml", "does not compile"),
        ("xml", lambda xml: re.sub("ctrlrange=.-2 2.", "", xml.item()), "no ctrlrange"),
        ("time", np.zeros_like, "never rises"),
        ("time", lambda time: np.rint(10 * time), "not as a count of steps"),
        ("time", lambda time: time * 1.25, "rise evenly"),
        ("goals", lambda goals: spoiled(goals, 0.1), "goals change"),
        ("goal_sites", lambda _: None, "an entry for each goal"),
        ("goal_sites", lambda _: [0], "must be text"),
        ("goal_radii", lambda _: [0], "must be positive"),
        ("goal_axes", lambda _: [0, 1, 2], "0 or 1"),
        ("goal_axes", lambda _: [0, 0, 0], "no axis"),
        ("xml", lambda xml: xml.item().replace("tip", "old").replace("<body>", f"{MOCAP}<body>"), "on a mocap body"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(arrays, key, change, cause):
    save(arrays | {key: change(arrays.get(key))})
    with pytest.raises(UserError, match=f"reach.npz.*{cause}") as error:
        train()
    assert "\n" not in str(error.value)
    assert not Path("runs").exists()


def test_a_cut_file_is_named(arrays):
    (path := Path("data/slider/reach.npz")).write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"reach\.npz.*damaged"):
        train()


def test_no_test_episode_is_trained_on(arrays, capsys):
    for wanted, tests in ((1000, 10), (2, 2)):
        (pair,) = bc.load_pairs(debug(f"--num-eval-episodes {wanted}"))
        assert (len(pair.tests), len(pair.lessons)) == (tests, 40)
        assert not {test.fingerprint() for test in pair.tests} & {lesson.fingerprint() for lesson in pair.lessons}
    assert "training on 1,200 of 1,200 rows" in capsys.readouterr().out
    save(arrays | {key: np.concatenate([arrays[key]] * 2) for key in arrays.keys() & ROWS}, "twice")
    pairs = bc.load_pairs(debug("--num-eval-episodes 1000"))
    tests = {test.fingerprint() for pair in pairs for test in pair.tests}
    lessons = {lesson.fingerprint() for pair in pairs for lesson in pair.lessons}
    assert len(tests) + len(lessons) == len(tests | lessons) == 50
    with pytest.raises(UserError, match="twice is held out, but shares episodes with slider/reach"):
        train("--test-pairs twice")


def test_a_file_of_copies_is_refused(arrays):
    save(arrays | {key: np.concatenate([arrays[key][:30]] * 5) for key in arrays.keys() & ROWS})
    with pytest.raises(UserError, match="every episode of slider/reach is a copy"):
        train()


def labels(capsys):
    return dict(re.findall(r"^(\S+) \((\w+)\)", capsys.readouterr().out, re.MULTILINE))


def test_a_label_follows_the_model_and_the_goals_and_not_the_path(arrays, capsys):
    train("--run-dir run --total-timesteps 1")
    heavy = dict(xml=arrays["xml"].item().replace('mass="1"', 'mass="2"'))
    sideways = dict(goal_axes=[1, 0, 0])
    save(arrays | heavy)
    for name, change in dict(renamed={}, heavy=heavy, sideways=sideways, both=heavy | sideways).items():
        save(arrays | change, name)
    capsys.readouterr()
    bc.main(["--run-dir", "run", "--eval-only"])
    expected = dict(renamed="seen", heavy="new_body", sideways="new_task", both="new_both")
    assert labels(capsys) == expected | {"slider/reach": "new_body"}


def test_a_migrated_run_keeps_its_tests_and_its_rows(arrays):
    shutil.unpack_archive(ROOT / "tests/old_runs/bc_transformer-2-init_from.zip")
    stored = Path("run/args.json")
    stored.write_text(json.dumps(json.loads(stored.read_text()) | dict(data_dir="data", test_pairs=None)))
    migrate.main(["run"])
    (pair,) = bc.load_pairs(args := settings(bc, "--run-dir run"))
    np.testing.assert_array_equal(Episode.joined(pair.tests).goals, arrays["goals"][:60])
    ((_, actions),) = pair.rows(args.transitions)
    np.testing.assert_allclose(actions, arrays["ctrl"][300:500] / 2)
    assert not settings(bc, "--init-from run --data-dir data").old_split


def test_data_without_goals_is_scored_by_its_actions_and_may_move_but_not_change(arrays):
    save(arrays := {key: array for key, array in arrays.items() if not key.startswith("goal")})
    assert {tag.split("/")[-1] for tag in train("--run-dir run")} == {"action_error"}
    assert checkpoint("run", "best.pt")["step"] == 4
    train(f"--data-dir {Path('data').rename('moved')} --run-dir run --total-timesteps 6")
    assert checkpoint("run")["step"] == 6
    Path("moved").rename("data")
    save(arrays | dict(ctrl=-arrays["ctrl"]))
    with pytest.raises(UserError, match="slider/reach in data has changed"):
        train("--run-dir run --total-timesteps 8")


# ---- Minari and D4RL ----


class Scripted:
    def __init__(self, rule):
        self.rule = rule

    def reset(self, seed):
        pass

    def __call__(self, obs):
        return self.rule(obs)


def played(env, rule=None, count=5):
    env.action_space.seed(0)
    return [record.play(Scripted(rule or (lambda _: env.action_space.sample())), env, seed) for seed in range(count)]


@pytest.fixture
def write_minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "data"))

    def write(env, episodes=None, name="body/expert-v0"):
        buffers = [minari.data_collector.EpisodeBuffer(**episode) for episode in episodes or played(env)]
        minari.create_dataset_from_buffers(name, buffers, env, data_format="hdf5")
        return Path("data", name, "data")

    return write


def write_d4rl(name, episodes, **changes):
    keys = dict(actions="actions", rewards="rewards", terminals="terminations", timeouts="truncations")
    arrays = {key: np.concatenate([episode[source] for episode in episodes]) for key, source in keys.items()}
    arrays["observations"] = np.concatenate([episode["observations"][:-1] for episode in episodes])
    (path := Path("data", name)).parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for key, array in arrays.items():
            if (array := changes.get(key, np.asarray)(array)) is not None:
                file[key] = array
    return path


@pytest.mark.parametrize(
    ("env_id", "options"),
    [(f"{body}-v5", {}) for body in ("HalfCheetah", "Hopper", "Walker2d", "Ant", "Swimmer", "Humanoid")]
    + [("HumanoidStandup-v5", {}), ("InvertedPendulum-v5", {}), ("Ant-v4", {})]
    + [("Hopper-v5", dict(exclude_current_positions_from_observation=False))],
)
def test_tokens_from_an_observation_are_those_of_the_true_state(write_minari, env_id, options):
    env = gym.make(env_id, max_episode_steps=3, **options)
    pair = GymPair("body", data := Demonstrations(write_minari(env), 1))
    obs, _ = env.reset(seed=0)
    true, seen = bc.state_of(env.unwrapped.data)[None], data.states(obs[None])
    tokenizer = bc.Tokenizer(pair.robot, settings(bc, "--data-dir data"))  # which has places for every body
    np.testing.assert_allclose(
        *(tokenizer(pair.robot.observe(x, np.empty((1, 0, 3)))) for x in (true, seen)), atol=1e-5
    )
    np.testing.assert_allclose(pair.robot.to_ctrl(pair.episode(data.episodes[0]).actions), data.episodes[0].ctrl, 1e-6)


def test_a_clone_balances_as_its_demonstrator_does(write_minari):
    env = gym.make("InvertedPendulum-v5", max_episode_steps=60, reset_noise_scale=0.1)
    rng = np.random.default_rng(0)  # its noise makes the data show how to recover
    write_minari(env, played(env, lambda obs: np.float32([rng.normal(obs @ [0.3, 6, 0.6, 1], 0.3)]), count=40))
    score = train("--total-timesteps 400 --eval-every 0 --transitions 2000 --batch-size 64 --num-eval-episodes 8")
    assert score["expert/episodic_return"] == 60
    assert score["eval/return_share"] > 0.9 > 0.3 > score["random/return_share"]


def test_a_clone_can_tell_a_walkers_two_legs_apart(write_minari):
    one_sided = np.float32([0.5] * 3 + [-0.5] * 3)
    env = gym.make("Walker2d-v5", max_episode_steps=1)  # both legs are at rest, so their tokens are alike
    write_minari(env, played(env, lambda _: one_sided, count=40))
    flags = "--total-timesteps 150 --eval-every 0 --run-dir"
    assert train(f"{flags} default")["eval/action_error"] < 0.01
    assert train(f"{flags} blind --no-position-table")["eval/action_error"] > 0.2


def test_the_score_is_the_environments_own_return(write_minari):
    episodes = played(env := gym.make("Hopper-v5", healthy_reward=3.0))
    data = Demonstrations(write_minari(env, episodes), 2)
    outcomes = data.outcomes(data.play(lambda states: np.full((len(states), 3), 0.5)))
    expected = [record.play(Scripted(lambda _: np.full(3, 0.5)), env, FIRST_TEST_SEED + n)["rewards"] for n in (0, 1)]
    np.testing.assert_allclose(outcomes["episodic_return"], [rewards.sum() for rewards in expected])
    usual = np.mean([episode["rewards"].sum() for episode in episodes])
    np.testing.assert_allclose(outcomes["return_share"], outcomes["episodic_return"] / usual)


@pytest.mark.parametrize("changes", [{}, dict(timeouts=lambda _: None), dict(rewards=lambda array: array[:, None])])
def test_d4rls_layout_gives_what_minaris_does(write_minari, changes):
    episodes = played(env := gym.make("Hopper-v5"))
    paths = write_minari(env, episodes), write_d4rl("Hopper-v5.hdf5", episodes, **changes)
    for ours, theirs in zip(*(Demonstrations(path, 1).episodes for path in paths), strict=True):
        for first, second in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(first, second, rtol=1e-6)


def test_d4rl_episodes_end_at_the_time_limit_and_an_unfinished_one_is_not_scored():
    episodes = played(gym.make("HalfCheetah-v4", max_episode_steps=700), count=3)
    data = Demonstrations(write_d4rl("halfcheetah_random-v0.hdf5", episodes, timeouts=lambda _: None), 1)
    assert data.spec.id == "HalfCheetah-v4"
    assert [len(episode.ctrl) for episode in data.episodes] == [1000, 1000, 100]
    assert len(data.outcomes(data.whole)["episodic_return"]) == 2
    assert "return_share" not in data.outcomes(data.whole)  # of a negative return


def test_d4rl_data_is_scored_within_its_own_time_limit():
    episodes = played(gym.make("HalfCheetah-v4", max_episode_steps=20), count=2)
    data = Demonstrations(write_d4rl("halfcheetah.hdf5", episodes), 1)
    assert [len(episode.ctrl) for episode in data.play(lambda _: np.zeros((1, 6)))] == [20]


def pendulum(steady, seed, limit=1000):
    """An episode that is balanced for that many steps, and then pushed over in three more."""
    ages = iter(range(10_000))
    policy = Scripted(lambda obs: np.float32([obs @ [0.3, 6, 0.5, 1] if next(ages) < steady else 3]).clip(-3, 3))
    return record.play(policy, gym.make("InvertedPendulum-v4", limit), seed)


def reference(path):
    data = Demonstrations(path, 1)
    return data.horizon, data.outcomes(data.whole)["episodic_return"].tolist()


def test_all_rows_are_trained_on_and_a_limit_draws_from_the_whole_file():
    write_d4rl("invertedpendulum.hdf5", [pendulum(50 if seed < 50 else 999, seed, 100) for seed in range(100)])
    args = settings(bc, "--data-dir data")
    (pair,) = bc.load_pairs(args)
    rows = len(bc.tokenize_lessons([pair], args, torch.device("cpu")).sizes)
    assert rows == sum(len(lesson.states) for lesson in pair.lessons) > 6000
    for episodes in (pair.tests, pair.lessons[:10]):
        assert np.mean([len(episode.states) == 100 for episode in episodes]) == pytest.approx(0.5, abs=0.11)


def test_a_fragment_is_no_part_of_the_reference(write_minari):
    episodes = [pendulum(70, 0), pendulum(70, 1, limit=28), pendulum(70, 2), pendulum(70, 3, limit=5)]
    paths = write_d4rl("invertedpendulum.hdf5", episodes), write_minari(gym.make("InvertedPendulum-v4"), episodes)
    assert [reference(path) for path in paths] == [(1000, [73, 73])] * 2


@pytest.mark.parametrize("key", ["timeouts", "truncations", "terminals", "minari"])
def test_a_shorter_time_limit_is_found_however_it_is_marked(write_minari, key):
    episodes = [pendulum(steady, seed, limit=20) for seed, steady in enumerate([99, 10, 99])]
    with h5py.File(path := write_d4rl("invertedpendulum.hdf5", episodes), "r+") as file:
        timeouts = file.pop("timeouts")[()]
        if key == "terminals":
            file[key][...] = file[key][()] | timeouts
        else:
            file[key] = timeouts
    if key == "minari":
        path = write_minari(gym.make("InvertedPendulum-v4"), episodes)
    assert reference(path) == (20, [20, 13, 20])


def test_data_without_a_limit_is_not_cut_at_1000_steps(write_minari):
    env = gym.make("InvertedPendulum-v4", -1)
    assert reference(write_minari(env, [pendulum(1100, 0, -1), pendulum(10, 1)])) == (1103, [1103, 13])


@pytest.mark.parametrize(
    ("name", "played_in", "expected"),
    [
        ("Walker2d-v5/expert.hdf5", 4, 5),
        ("Walker2d-v5/seed1/walker2d_expert-v0.hdf5", 4, 5),
        ("Walker2d-v5/walker2d-v4.hdf5", 5, 4),
        ("walker2d/expert.hdf5", 5, 5),
        ("walker2d/expert.hdf5", 4, 4),
    ],
)
def test_the_version_is_read_from_the_path_or_else_from_the_steps(name, played_in, expected, monkeypatch):
    path = write_d4rl(name, played(gym.make(f"Walker2d-v{played_in}")))
    monkeypatch.chdir(path.parent)
    assert Demonstrations(Path(path.name), 1).spec.id == f"Walker2d-v{expected}"


class Watcher(gym.Wrapper):
    """A wrapper of a user's own, which changes nothing."""


class Penalty(gym.Wrapper):
    def step(self, action):
        obs, reward, terminated, *rest = super().step(action)
        return obs, reward - 10 * terminated, terminated, *rest


@pytest.mark.parametrize("body", BODIES)
def test_a_wrapper_that_changes_nothing_is_accepted(write_minari, body):
    assert len(Demonstrations(write_minari(Watcher(gym.make(f"{body}-v5", 40))), 1).whole) == 5


def test_gymnasiums_bodies_are_labelled_by_what_they_are(capsys):
    def write(name, env_id, count=2):
        write_d4rl(name, played(gym.make(env_id, 5), count=count))

    write("hopper/expert.hdf5", "Hopper-v4")
    train("--data-dir data/hopper --run-dir run --total-timesteps 1")
    write("hopper_medium.hdf5", "Hopper-v4")
    write("walker2d/expert.hdf5", "Walker2d-v4")
    write("invertedpendulum/expert.hdf5", "InvertedPendulum-v4")
    capsys.readouterr()
    bc.main(["--run-dir", "run", "--eval-only", "--data-dir", "data"])
    assert labels(capsys) == {
        "hopper/expert": "seen",
        "hopper_medium": "seen",
        "walker2d/expert": "new_body",
        "invertedpendulum/expert": "new_both",
    }
    bc.main(["--run-dir", "run", "--eval-only", "--data-dir", "data/walker2d"])
    assert labels(capsys) == dict(expert="new_body")


def test_a_loaded_policy_sees_what_an_evaluation_shows_it():
    for body in ("Hopper", "Walker2d", "HalfCheetah"):  # the last clips no velocity
        write_d4rl(f"{body}-v5.hdf5", played(gym.make(f"{body}-v5", 5), count=2))
    train("--run-dir run --clock-hz 2 --test-pairs Walker2d-v5,HalfCheetah-v5")
    agent = bc.load_agent("run")
    for pair in bc.load_pairs(debug()):
        env = pair.data.envs[0].unwrapped
        env.set_state(env.init_qpos, np.linspace(-15, 15, env.model.nv))
        env.data.time = 0.1
        scene = pair.robot.observe(pair.data.states(env._get_obs()[None]), np.empty((1, 0, 3)))
        evaluated = pair.robot.to_ctrl(agent.act(bc.Tokenizer(pair.robot, agent.args), scene)[0])
        np.testing.assert_allclose(bc.load_policy("run", env.model)(env.data), evaluated, atol=1e-5)


def test_a_dataset_is_refused_before_minari_would_build_what_it_names(write_minari, monkeypatch):
    path = write_minari(gym.make("Hopper-v5")) / "metadata.json"
    path.write_text(path.read_text().replace('"action_space"', '"actions"'))
    monkeypatch.delattr(gym, "make")
    with pytest.raises(UserError, match="does not describe its spaces"):
        train()


def test_datasets_are_found_from_any_folder_above_them(write_minari, monkeypatch):
    write_minari(gym.make("Hopper-v5"))
    write_d4rl("d4rl/hopper.H5", played(gym.make("Hopper-v4")))
    assert [*find_datasets(Path("data"))] == ["body/expert-v0", "d4rl/hopper"]
    for folder in ("data/body/expert-v0", "data/body/expert-v0/data"):
        assert [*find_datasets(Path(folder))] == ["expert-v0"]
    monkeypatch.chdir("data/body/expert-v0/data")
    assert find_datasets(Path()) == {"expert-v0": Path()}


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("antmaze-umaze.hdf5", {}, "its name tells no body"),
        ("walker2d_after_hopper.hdf5", {}, "or several"),
        ("walker2d.hdf5", {}, "Walker2d-v4 has 17 numbers"),
        ("hopper.hdf5", dict(actions=lambda _: None), "no array actions"),
        ("hopper.hdf5", dict(rewards=lambda array: array[1:]), "differ in length"),
        ("hopper.hdf5", dict(actions=lambda array: array * np.nan), "actions are not finite in episode 0"),
        ("hopper.hdf5", dict(terminals=np.zeros_like), "no finished episode"),
    ],
)
def test_a_bad_d4rl_file_is_named_with_its_fault(name, changes, cause):
    write_d4rl(name, played(gym.make("Hopper-v4")), **changes)
    with pytest.raises(UserError, match=f"{name}: .*{cause}"):
        train()


@pytest.mark.parametrize(
    ("make_env", "cause"),
    [
        (lambda: gym.make("Reacher-v5"), "Reacher-v5 is not supported"),
        (lambda: gym.wrappers.NormalizeObservation(gym.make("Hopper-v5")), "recorded through NormalizeObservation"),
        (lambda: gym.wrappers.NormalizeReward(gym.make("Hopper-v5")), "recorded through NormalizeReward"),
        (lambda: gym.wrappers.TimeAwareObservation(gym.make("Hopper-v5")), "recorded through TimeAware"),
        (lambda: gym.wrappers.RescaleAction(gym.make("InvertedPendulum-v5"), -1, 1), "recorded through RescaleAction"),
        (lambda: Penalty(gym.make("Hopper-v5")), "recorded through Penalty"),
    ],
)
def test_a_dataset_without_the_bodys_state_is_refused(write_minari, make_env, cause):
    write_minari(make_env())
    with pytest.raises(UserError, match=f"expert-v0/data: .*{cause}"):
        train()


def test_a_recording_can_decide_at_every_step_and_stores_its_noise(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "elsewhere")  # so that it is restored
    trained = "--preset debug --env-id Pendulum-v1 --encoder-type state --action-repeat 4"  # its torque is -2 to 2
    rad_sac.train(settings(rad_sac, f"{trained} --total-timesteps 420 --run-dir run"))
    policy = rad_sac.load_policy("run")

    def stored(name, flags=""):
        record.main(f"run --out data --episodes 1 --seed 0 --name {name} {flags}".split())
        episode = minari.load_dataset(f"pendulum/{name}-v0")[0]
        return episode, np.array([policy.reset() or policy(obs) for obs in episode.observations[:-1]])

    episode, decisions = stored("held")
    np.testing.assert_array_equal(episode.actions, decisions[::4].repeat(4, axis=0))
    episode, decisions = stored("fresh", "--every-step")
    np.testing.assert_array_equal(episode.actions, decisions)
    episode, decisions = stored("noisy", "--every-step --noise 0.1")
    assert (episode.actions - decisions).std() == pytest.approx(0.2, rel=0.15)
    actions = iter(episode.actions)
    (about,) = minari.load_dataset("pendulum/noisy-v0").storage.get_episode_metadata([0])
    replayed = record.play(Scripted(lambda _: next(actions)), gym.make("Pendulum-v1"), int(about["seed"]))
    np.testing.assert_array_equal(replayed["observations"], episode.observations)
    with pytest.raises(SystemExit, match="--noise must be"):
        stored("bad", "--noise nan")


class Cart(gym.Env):
    """It scales its action in place, pays a tensor, and pays only when it ends itself."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, length=3):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return np.float32(self.np_random.uniform(-1, 1, 1)), {}

    def step(self, action):
        action *= 0.1
        self.age += 1
        return action, torch.tensor([100.0 * (self.age == self.length)]), self.age == self.length, False, {}


@pytest.fixture
def cart_run(monkeypatch):
    """Trains on a cart, which is registered by whatever makes it."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", "elsewhere")  # so that it is restored

    def register(name, maker, **kwargs):
        monkeypatch.setitem(
            gym.registry, f"{name}-v0", gym.envs.registration.EnvSpec(f"{name}-v0", maker, kwargs=kwargs)
        )

    def run(name="Cart", maker=Cart, **kwargs):
        register(name, maker, **kwargs)
        flags = "--preset debug --encoder-type state --action-repeat 1 --total-timesteps 3 --num-eval-episodes 1"
        rad_sac.train(settings(rad_sac, f"{flags} --env-id {name}-v0 --run-dir {name}"))

    return run


@pytest.mark.parametrize(("maker", "length"), [(Cart, 1500), (lambda length: Cart(length), 3), (Cart, np.int64(3))])
def test_a_users_environment_is_recorded_as_it_was_played(cart_run, maker, length):
    cart_run(maker=maker, length=length)
    record.main(["Cart", "--out", "data", "--episodes", "1"])
    episode = minari.load_dataset("cart/expert-v0")[0]
    assert episode.rewards.tolist() == [0] * (length - 1) + [100]
    np.testing.assert_allclose(episode.observations[1:], 0.1 * episode.actions, rtol=1e-6)


def test_a_run_with_running_statistics_is_not_recorded(cart_run, monkeypatch):
    cart_run()
    monkeypatch.setattr(gym.spec("Cart-v0"), "entry_point", lambda: gym.wrappers.NormalizeObservation(Cart()))
    with pytest.raises(SystemExit, match="NormalizeObservation keeps running statistics"):
        record.main(["Cart", "--out", "data"])


def test_each_recording_has_new_episodes_unless_it_is_given_a_seed(cart_run, capsys):
    def starts(folder, *flags):
        record.main(["Cart", "--out", folder, "--episodes", "5", *flags])
        return {episode.observations[0].item() for episode in minari.load_dataset("cart/expert-v0")}

    cart_run()
    first = starts("first")
    seed = re.findall(r"--seed (\d+)", capsys.readouterr().out)[-1]
    assert len(first | starts("second")) == 10
    assert starts("again", "--seed", seed) == first


def test_an_interrupted_recording_leaves_nothing_in_the_way(cart_run, monkeypatch):
    cart_run()
    cart_run("Other")
    command = ["Cart", "Other", "--out", "data", "--episodes", "2"]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_at_call(patch, HDF5Storage, "update_episodes", 2, KeyboardInterrupt())
        record.main(command)
    assert not [*Path("data").iterdir()]
    record.main(command)
    assert [*minari.list_local_datasets()] == ["cart/expert-v0", "other/expert-v0"]


def test_recorded_runs_are_cloned_and_the_clone_resumes(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "elsewhere")  # so that it is restored
    for body in ("Hopper", "Walker2d"):
        flags = f"--preset debug --env-id {body}-v5 --encoder-type state --total-timesteps 420 --max-episode-steps 20"
        rad_sac.train(settings(rad_sac, f"{flags} --run-dir {body}"))
    record.main(command := ["Hopper", "Walker2d", "--out", "data", "--episodes", "3"])
    episode, policy = minari.load_dataset("hopper/expert-v0")[2], rad_sac.load_policy("Hopper")
    np.testing.assert_array_equal(episode.actions, [policy(obs) for obs in episode.observations[:-1]])
    with pytest.raises(SystemExit, match="would be overwritten"):
        record.main(command)

    held_out = "--test-pairs walker2d/expert-v0 --eval-every 2 --log-every 2"
    train(f"{held_out} --run-dir parts --total-timesteps 2")
    assert train(f"{held_out} --run-dir parts") == (score := train(f"{held_out} --run-dir whole"))
    assert "eval_new_body/episodic_return" in score
    assert_same_run(Path("parts"), Path("whole"))
