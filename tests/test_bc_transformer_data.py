"""The built-in experts, a user's .npz files, and Minari's and D4RL's data, from recording to scores."""

import re
from collections import Counter
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import mujoco
import numpy as np
import pytest
from runs import ROOT, assert_same_run, checkpoint, settings

import bc_transformer as bc
import rad_sac
from common import UserError
from solorl_tasks.bodies_arm import Arm
from solorl_tasks.bodies_npz import ROWS, parse_pair, read_arrays
from solorl_tasks.bodies_pairs import Episode, GymPair, Pair
from solorl_tasks.bodies_scores import split_of
from solorl_tasks.bodies_suites import recording
from solorl_tasks.gym_data import FIRST_TEST_SEED, Demonstrations, find_datasets
from solorl_tools import record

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
    assert "first 200 of 1,200 rows" in capsys.readouterr().out
    save(arrays | {key: np.concatenate([arrays[key]] * 2) for key in arrays.keys() & ROWS}, "twice")
    bc.load_pairs(debug())
    assert "twice: 2 of its test episodes are repeated" in capsys.readouterr().out
    with pytest.raises(UserError, match="twice is held out, but shares episodes with slider/reach"):
        train("--test-pairs twice")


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
        record.main(f"run --out data --episodes 1 --name {name} {flags}".split())
        episode = minari.load_dataset(f"pendulum/{name}-v0")[0]
        return episode, np.array([policy.reset() or policy(obs) for obs in episode.observations[:-1]])

    episode, decisions = stored("held")
    np.testing.assert_array_equal(episode.actions, decisions[::4].repeat(4, axis=0))
    episode, decisions = stored("fresh", "--every-step")
    np.testing.assert_array_equal(episode.actions, decisions)
    episode, decisions = stored("noisy", "--every-step --noise 0.1")
    assert (episode.actions - decisions).std() == pytest.approx(0.2, rel=0.15)
    actions = iter(episode.actions)
    replayed = record.play(Scripted(lambda _: next(actions)), gym.make("Pendulum-v1"), 0)
    np.testing.assert_array_equal(replayed["observations"], episode.observations)
    with pytest.raises(SystemExit, match="--noise must be"):
        stored("bad", "--noise nan")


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
