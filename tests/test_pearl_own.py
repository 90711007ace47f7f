"""Users' families for pearl.py: from their own modules, and from Gymnasium's environments."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from runs import assert_same_run, metrics, settings, stopped_at

import pearl
from solorl_tasks.gym_family import GymFamily
from solorl_tasks.ml1 import Reach


class Dial(gym.Env):
    """Pays for turning a dial, from 0 to 10, to a hidden end. It ends after `fuse` steps, and is cut after 4."""

    observation_space = gym.spaces.Dict(age=gym.spaces.Box(0, 9, (1,)), lamp=gym.spaces.Discrete(2))
    action_space, end, fuse = gym.spaces.Box(0, 10, (1, 1)), 0, 9

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return dict(age=[0], lamp=1), {}

    def step(self, action):
        assert action in self.action_space
        assert self.age < min(self.fuse, 4)
        self.age, miss = self.age + 1, abs(action[0] - self.end)
        info = dict(is_success=miss < 2) if self.age == 1 else {}
        return dict(age=[self.age], lamp=1), 1 - miss / 5, self.age == self.fuse, self.age == 4, info


class Dials(GymFamily):
    held_out = False

    def make(self):
        return Dial()

    def draw_tasks(self, count, rng):
        return np.array([[0.0, 9], [10.0, 9]])

    def set_task(self, env, task):
        env.end, env.fuse = task


FLAGS = f"--preset debug --device cpu --env-id {__name__}:Dials --horizon 5 --trial-steps 8"


def test_the_adapter_scales_flattens_and_tells_an_end_from_a_cut():
    family, rng = Dials(), np.random.default_rng(0)
    agent = pearl.Agent(3, 1, settings(pearl, FLAGS), torch.device("cpu"))
    agent.act = lambda obs, *_: np.full((len(obs), 1), 0.8, np.float32)  # a dial of 9
    episodes = pearl.play(agent, family, np.array([[10.0, 2], [0.0, 9]]), None, rng, False, lambda: None)
    steps = agent.columns(episodes.rows)
    assert episodes.valid.sum(1).tolist() == [2, 4]
    assert steps.terminated[..., 0].tolist() == [[0, 1, 0, 0], [0, 0, 0, 0]]
    assert steps.next_obs[1, -1].tolist() == [4, 0, 1]
    assert episodes.returns == pytest.approx([2 * 0.8, 4 * -0.8])
    assert episodes.successes.tolist() == [True, False]


def test_success_is_that_of_each_trials_last_episode():
    def round_of(lengths, successes):
        valid = torch.arange(8) < torch.tensor(lengths)[:, None]
        return pearl.Episodes(None, valid, np.zeros(len(lengths)), np.array(successes))

    played = [round_of([4, 8, 2], [True, True, False]), round_of([4, 2], [False, False]), round_of([4], [True])]
    assert pearl.of_last_episodes(played, "successes", settings(pearl, FLAGS)).tolist() == [0, 1, 1]


def test_a_gymnasium_family_is_learned():
    flags = "--learning-rate 3e-3 --gamma 0.5 --alpha 0.02 --tau 0.1 --kl-weight 1e-4"
    pearl.main(f"{FLAGS} {flags} --total-timesteps 3600 --num-eval-trials 40 --run-dir run".split())
    score = metrics("run")[-1]
    assert score["eval/success_rate"] > 0.7 > score["eval/success_rate_episode_01"] > 0  # a blind guess gets up to half


def test_a_gymnasium_family_resumes_exactly():
    flags = f"{FLAGS} --total-timesteps 300 --updates-per-iteration 3 --run-dir".split()
    pearl.main([*flags, "unbroken"])
    with stopped_at(pearl, 1, after=3):
        pearl.main([*flags, "run"])
    pearl.main([*flags, "run"])
    assert_same_run("run", "unbroken")


@pytest.mark.parametrize(
    ("env_id", "cause"),
    [
        ("nowhere:Dials", "needs the module nowhere"),
        ("./mistakes.py:Dials", "or my_module:MyFamily"),
        ("mistakes.py:Dials", "drop any .py"),
        ("nowhere.below:Dials", "needs the module nowhere.below"),
        (f"{__name__}:Dial", "no Family called Dial"),
        ("mistakes:Misspelt", "'horizn', which is no setting"),
        ("mistakes:Discrete", "bounded Box"),
        (f"{__name__}:Dials --capture-video", "render_mode"),
    ],
)
def test_a_mistake_is_named_before_training(env_id, cause):
    Path("mistakes.py").write_text(
        f"from {__name__} import *\n"
        "class Misspelt(Dials): defaults = dict(horizn=5)\n"
        "class Discrete(Dials): make = lambda self: gym.make('CartPole-v1')\n"
    )
    with pytest.raises(SystemExit, match=cause):
        pearl.main(f"--preset debug --run-dir run --env-id {env_id}".split())
    assert not Path("run").exists()


def test_an_import_that_fails_in_a_users_module_keeps_its_traceback():
    Path("needy.py").write_text("import nowhere")
    with pytest.raises(ModuleNotFoundError, match="nowhere"):
        pearl.main(["--env-id", "needy:Dials"])


def test_ml1_hides_the_goal_that_it_pays_for():
    pytest.importorskip("metaworld")
    family, rng, live = Reach(), np.random.default_rng(0), np.ones(2, bool)
    tasks = family.draw_tasks(100, np.random.RandomState(0))
    assert len(np.unique(tasks, axis=0)) == 100
    tasks[0, 3], tasks[1] = 0.1, [*tasks[0, :3], -0.1, *tasks[0, 4:]]  # two goals, on either side
    obs = family.reset(tasks[:2], rng)
    for _ in range(100):  # both hands go to the first goal
        action = np.hstack([5 * (tasks[0, 3:] - obs[:, :3]), np.zeros((2, 1))]).clip(-1, 1)
        obs, reward, _ = family.step(action, live)
        np.testing.assert_allclose(obs[0], obs[1])
    assert family.succeeded.tolist() == [True, False]
    assert reward[0] > reward[1]
