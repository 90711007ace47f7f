"""Minari datasets and D4RL's files, from recording to scores."""

from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from runs import assert_same_run, settings

import bc_transformer as bc
import rad_sac
from solorl_tasks.gym_data import FIRST_TEST_SEED, Demonstrations, find_datasets
from solorl_tools import record

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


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
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "sets"))

    def write(env, episodes=None, name="body/expert-v0"):
        buffers = [minari.data_collector.EpisodeBuffer(**episode) for episode in episodes or played(env)]
        minari.create_dataset_from_buffers(name, buffers, env, data_format="hdf5")
        return Path("sets", name, "data")

    return write


def write_d4rl(name, episodes, **changes):
    keys = dict(actions="actions", rewards="rewards", terminals="terminations", timeouts="truncations")
    arrays = {key: np.concatenate([episode[source] for episode in episodes]) for key, source in keys.items()}
    arrays["observations"] = np.concatenate([episode["observations"][:-1] for episode in episodes])
    (path := Path("sets", name)).parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for key, array in arrays.items():
            if (array := changes.get(key, np.asarray)(array)) is not None:
                file[key] = array
    return path


def train(flags=""):
    return bc.train(settings(bc, f"--preset debug --device cpu --data-dir sets --total-timesteps 4 {flags}"))


@pytest.mark.parametrize(
    ("env_id", "options"),
    [(f"{body}-v5", {}) for body in ("HalfCheetah", "Hopper", "Walker2d", "Ant", "Swimmer", "Humanoid")]
    + [("HumanoidStandup-v5", {}), ("InvertedPendulum-v5", {}), ("Ant-v4", {})]
    + [("Hopper-v5", dict(exclude_current_positions_from_observation=False))],
)
def test_tokens_from_an_observation_are_those_of_the_true_state(write_minari, env_id, options):
    env = gym.make(env_id, max_episode_steps=3, **options)
    pair = bc.GymPair("body", data := Demonstrations(write_minari(env), 1))
    obs, _ = env.reset(seed=0)
    true, seen = bc.state_of(env.unwrapped.data)[None], data.states(obs[None])
    tokenizer = bc.Tokenizer(pair.robot, settings(bc, "--data-dir sets"))  # which has places for every body
    np.testing.assert_allclose(
        *(tokenizer(pair.robot.observe(x, np.empty((1, 0, 3)))) for x in (true, seen)), atol=1e-5
    )
    np.testing.assert_allclose(pair.robot.to_ctrl(pair.episode(*data.episodes[0]).actions), data.episodes[0].ctrl, 1e-6)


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


def column(array):
    return array[:, None].astype(np.float32)


@pytest.mark.parametrize("changes", [{}, dict(timeouts=lambda _: None), dict(rewards=column, terminals=column)])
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


def test_a_clone_of_data_without_time_acts_alike_at_any_time(write_minari):
    write_minari(env := gym.make("InvertedPendulum-v5", max_episode_steps=5))
    train("--run-dir run")
    policy, data = bc.load_policy("run", env.unwrapped.model), env.unwrapped.data
    later = policy(data)
    assert data.time > 0
    data.time = 0
    np.testing.assert_array_equal(policy(data), later)


def test_a_dataset_is_refused_before_minari_would_build_what_it_names(write_minari, monkeypatch):
    path = write_minari(gym.make("Hopper-v5")) / "metadata.json"
    path.write_text(path.read_text().replace('"action_space"', '"actions"'))
    monkeypatch.delattr(gym, "make")
    with pytest.raises(bc.UserError, match="does not describe its spaces"):
        train()


def test_datasets_are_found_from_any_folder_above_them(write_minari, monkeypatch):
    write_minari(gym.make("Hopper-v5"))
    write_d4rl("d4rl/hopper.H5", played(gym.make("Hopper-v4")))
    assert [*find_datasets(Path("sets"))] == ["body/expert-v0", "d4rl/hopper"]
    for folder in ("sets/body/expert-v0", "sets/body/expert-v0/data"):
        assert [*find_datasets(Path(folder))] == ["expert-v0"]
    monkeypatch.chdir("sets/body/expert-v0/data")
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
    with pytest.raises(bc.UserError, match=f"{name}: .*{cause}"):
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
    with pytest.raises(bc.UserError, match=f"expert-v0/data: .*{cause}"):
        train()


@pytest.mark.parametrize("file", ["main_data.hdf5", "metadata.json"])
def test_a_cut_off_dataset_is_called_damaged(write_minari, file):
    path = write_minari(gym.make("Hopper-v5")) / file
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(bc.UserError, match="expert-v0/data: it is damaged"):
        train()


def test_a_recording_can_decide_at_every_step_and_stores_its_noise(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "elsewhere")  # so that it is restored
    trained = "--preset debug --env-id Pendulum-v1 --encoder-type state --action-repeat 4"  # its torque is -2 to 2
    rad_sac.train(settings(rad_sac, f"{trained} --total-timesteps 420 --run-dir run"))
    policy = rad_sac.load_policy("run")

    def recorded(name, flags=""):
        record.main(f"run --out sets --episodes 1 --name {name} {flags}".split())
        episode = minari.load_dataset(f"pendulum/{name}-v0")[0]
        return episode, np.array([policy.reset() or policy(obs) for obs in episode.observations[:-1]])

    episode, decisions = recorded("held")
    np.testing.assert_array_equal(episode.actions, decisions[::4].repeat(4, axis=0))
    episode, decisions = recorded("fresh", "--every-step")
    np.testing.assert_array_equal(episode.actions, decisions)
    episode, decisions = recorded("noisy", "--every-step --noise 0.1")
    assert (episode.actions - decisions).std() == pytest.approx(0.2, rel=0.15)
    actions = iter(episode.actions)
    replayed = record.play(Scripted(lambda _: next(actions)), gym.make("Pendulum-v1"), 0)
    np.testing.assert_array_equal(replayed["observations"], episode.observations)
    with pytest.raises(SystemExit, match="--noise must be"):
        recorded("bad", "--noise nan")


def test_recorded_runs_are_cloned_and_the_clone_resumes(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "elsewhere")  # so that it is restored
    for body in ("Hopper", "Walker2d"):
        flags = f"--preset debug --env-id {body}-v5 --encoder-type state --total-timesteps 420 --max-episode-steps 20"
        rad_sac.train(settings(rad_sac, f"{flags} --run-dir {body}"))
    record.main(command := ["Hopper", "Walker2d", "--out", "sets", "--episodes", "3"])
    episode, policy = minari.load_dataset("hopper/expert-v0")[2], rad_sac.load_policy("Hopper")
    np.testing.assert_array_equal(episode.actions, [policy(obs) for obs in episode.observations[:-1]])
    with pytest.raises(SystemExit, match="would be overwritten"):
        record.main(command)

    held_out = "--test-pairs walker2d/expert-v0 --eval-every 2 --log-every 2"
    train(f"{held_out} --run-dir parts --total-timesteps 2")
    assert train(f"{held_out} --run-dir parts") == (score := train(f"{held_out} --run-dir whole"))
    assert "eval_new_body/episodic_return" in score
    assert_same_run(Path("parts"), Path("whole"))
