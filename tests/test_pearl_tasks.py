"""The families of pearl.py: the built-in ones against the benchmark's known numbers, and those of users."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from moviepy import VideoFileClip
from runs import metrics, settings

import pearl
from common import UserError
from solorl_tasks.family import Family
from solorl_tasks.gym_family import GymFamily
from solorl_tasks.ml1 import Reach
from solorl_tasks.rollouts import play
from solorl_tasks.transitions import Episodes, Transitions
from solorl_tasks.trials import Trials

SIZES = {  # observations, actions, training tasks and test tasks
    "point-robot": (2, 2, 80, 20),
    "sparse-point-robot": (2, 2, 80, 20),
    "cheetah-dir": (20, 6, 2, 2),
    "cheetah-vel": (20, 6, 100, 30),
    "ant-dir": (27, 8, 2, 2),
    "ant-goal": (113, 8, 150, 30),
    "humanoid-dir": (376, 17, 100, 30),
    "walker-rand-params": (17, 6, 40, 10),
    "hopper-rand-params": (11, 3, 40, 10),
}


def family(env_id, flags=""):
    env = pearl.make_env(settings(pearl, f"--env-id {env_id} {flags}"))
    return env.family, env.train_tasks, env.test_tasks


def rollout(env, tasks, policy, steps):
    """Observations, rewards and terminals, each [steps, N, ...]."""
    obs, results = env.reset(tasks, np.random.default_rng(0)), []
    for _ in range(steps):
        results.append(env.step(policy(obs), np.ones(len(tasks), bool)))
        obs = results[-1][0]
    return tuple(map(np.array, zip(*results, strict=True)))


def constant(env, value):
    return lambda obs: np.full((len(obs), env.action_size), value)


@pytest.mark.parametrize("env_id", SIZES)
def test_sizes_and_seeded_disjoint_tasks(env_id):
    env, train, test = family(env_id)
    obs, *_ = rollout(env, test[:2], constant(env, 0.5), 2)
    assert (obs.shape[2], env.action_size, len(train), len(test)) == SIZES[env_id]
    np.testing.assert_array_equal(family(env_id, "--seed 5")[2], test)
    assert len(np.unique(np.concatenate([train, test]), axis=0)) == (len(train) + len(test) if env.held_out else 2)
    assert env.held_out == (env_id not in ("cheetah-dir", "ant-dir"))


def test_the_point_robot_has_the_original_goals():
    _, train, test = family("point-robot")
    np.testing.assert_allclose([train[0], test[0]], [[-0.47595, -0.68263], [0.79664, -0.47520]], atol=1e-5)


@pytest.mark.parametrize(
    ("env_id", "knows_goal", "expected", "tolerance"),
    [("point-robot", 1, -4.66, 0.1), ("point-robot", 0, -14.36, 0.1), ("sparse-point-robot", 1, 13.38, 0.01)],
)
def test_scripted_policies_score_the_known_bounds(env_id, knows_goal, expected, tolerance):
    env, _, test = family(env_id)
    goals = np.tile(test, (1000, 1))
    _, rewards, _ = rollout(env, goals, lambda obs: (10 * (knows_goal * goals - obs)).clip(-1, 1), 20)
    assert rewards.sum(0).mean() == pytest.approx(expected, abs=tolerance)


def stepped(env_id, task):
    """The reward of one step with every action at 0.5, and the simulator's data before and after."""
    env, *_ = family(env_id)
    env.reset(np.array([task], float), np.random.default_rng(0))
    data = env.sims[0].data
    before = dict(qpos=data.qpos.copy(), xpos=data.xpos.copy(), xipos=data.xipos.copy())
    _, reward, _ = env.step(np.full((1, env.action_size), 0.5), np.ones(1, bool))
    return reward[0], before, data, env.sims[0].model


def test_rewards_follow_the_benchmark():
    reward, before, data, _ = stepped("cheetah-dir", [-1])
    assert reward == pytest.approx(-(data.qpos[0] - before["qpos"][0]) / 0.05 - 0.05 * 6 * 0.25)
    reward, before, data, _ = stepped("cheetah-vel", [2])
    assert reward == pytest.approx(-abs((data.qpos[0] - before["qpos"][0]) / 0.05 - 2) - 0.05 * 6 * 0.25)
    reward, before, data, _ = stepped("ant-dir", [-1, 0])  # it starts in the air, with no contact to pay for
    assert reward == pytest.approx(-(data.xpos[1, 0] - before["xpos"][1, 0]) / 0.05 + 1 - 0.5 * 8 * 0.25)
    reward, _, data, _ = stepped("ant-goal", [2, -1])
    assert reward == pytest.approx(-(2 - data.xpos[1, 0]) - (data.xpos[1, 1] + 1) - 0.1 * 8 * 0.25)
    reward, before, data, model = stepped("humanoid-dir", [0, 1])  # its controls reach only 0.4
    moved = model.body_mass @ (data.xipos - before["xipos"])[:, 1] / model.body_mass.sum()
    assert reward == pytest.approx(0.25 * moved / model.opt.timestep + 5 - 0.1 * 17 * 0.2**2, abs=1e-3)
    for env_id, dt, motors in (("walker-rand-params", 0.016, 6), ("hopper-rand-params", 0.016, 3)):
        reward, before, data, _ = stepped(env_id, family(env_id)[1][0])
        assert reward == pytest.approx((data.qpos[0] - before["qpos"][0]) / dt + 1 - 1e-3 * motors * 0.25)


@pytest.mark.parametrize("env_id", ["humanoid-dir", "walker-rand-params", "hopper-rand-params", "cheetah-vel"])
def test_falling_is_terminal_except_for_the_cheetah(env_id):
    env, train, _ = family(env_id)
    terminals = rollout(env, train[:1], constant(env, -1), 200)[2]
    assert not terminals[0]
    assert terminals.any() == (env_id != "cheetah-vel")


@pytest.mark.parametrize("env_id", ["walker-rand-params", "hopper-rand-params"])
def test_random_parameters_change_the_dynamics_and_do_not_compound(env_id):
    env, train, _ = family(env_id)
    first, other, again = (rollout(env, train[[number]], constant(env, 0.5), 30)[0] for number in (0, 1, 0))
    assert np.abs(first[0] - other[0]).max() > 1e-3
    np.testing.assert_array_equal(first, again)
    np.testing.assert_array_equal(family(env_id)[1], env.draw_tasks(50, np.random.RandomState(1337))[:40])
    assert 1.5**-3 <= train.min() < 0.35
    assert 3 < train.max() <= 1.5**3


@pytest.mark.parametrize(
    ("flags", "gym_id", "options", "seconds"),
    [
        ("walker-rand-params", "Walker2d-v5", dict(frame_skip=8, xml_file="walker2d.xml"), 0.016),  # a foot of 0.9
        ("hopper-rand-params", "Hopper-v5", dict(frame_skip=8), 0.016),
        ("walker-rand-params --old-physics", "Walker2d-v5", dict(frame_skip=5), 0.01),
        ("hopper-rand-params --old-physics", "Hopper-v5", dict(frame_skip=4), 0.008),
    ],
)
def test_unscaled_random_parameters_give_the_original_body(flags, gym_id, options, seconds):
    env, train, _ = family(flags)
    obs, rewards, _ = rollout(env, np.ones_like(train[:2]), constant(env, 0.1), 30)
    assert env.sims[0].data.time == pytest.approx(30 * seconds)
    for episode, seed in enumerate(np.random.default_rng(0).integers(2**31, size=2)):
        original = gym.make(gym_id, terminate_when_unhealthy=False, **options)
        original.reset(seed=int(seed))
        steps = [original.step(np.full(env.action_size, 0.1)) for _ in range(30)]
        np.testing.assert_allclose(obs[:, episode], [step[0] for step in steps], atol=1e-5)
        assert rewards[0, episode] == pytest.approx(steps[0][1])
        np.testing.assert_array_equal(env.sims[episode].model.geom_friction, original.unwrapped.model.geom_friction)


def test_a_body_is_filmed_and_two_directions_are_labelled(capfd):
    flags = "--preset debug --env-id cheetah-dir --capture-video --trial-steps 11 --total-timesteps 1 --run-dir run"
    pearl.main(flags.split())
    printed = "".join(capfd.readouterr())
    assert "no held-out set" in printed
    assert "WARNING" not in printed
    with VideoFileClip("run/videos/40.mp4") as clip:
        assert clip.get_frame(0).std() > 10
        assert clip.n_frames == 20  # the scored episode is whole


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


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_ml1_scores_the_episode_after_ten_of_adaptation(preset):
    args = settings(pearl, f"--env-id ml1-reach --preset {preset}")
    assert (args.horizon, args.prior_episodes, args.trial_steps / args.horizon) == (500, 10, 11)


def test_ml1_repeats_from_its_seed_whatever_was_played_before(capsys):
    pytest.importorskip("metaworld")
    env = pearl.make_env(settings(pearl, "--env-id ml1-reach --horizon 20"))
    assert "does not repeat" not in capsys.readouterr().out
    played = []
    for number, tasks in enumerate(([0, 1], [2, 3], [1, 0])):
        np.random.seed(number)
        played.append(play(env, env.test_tasks[tasks], lambda obs: obs[:, :4], np.random.default_rng(0)).rows)
    torch.testing.assert_close(played[0], played[2].flip(0), rtol=0, atol=0)
    assert not played[0].equal(played[1])


# ---- Users' families ----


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
    env, tasks = pearl.make_env(settings(pearl, FLAGS)), np.array([[10.0, 2], [0.0, 9]])
    episodes = play(env, tasks, lambda _: np.full((2, 1), 0.8), np.random.default_rng(0))  # a dial of 9
    steps = Transitions(*episodes.rows.split(Transitions.widths(3, 1), dim=-1))
    assert episodes.lengths.tolist() == [2, 4]
    assert steps.terminated[..., 0].tolist() == [[0, 1, 0, 0], [0, 0, 0, 0]]
    assert steps.next_obs[1, -1].tolist() == [4, 0, 1]
    assert episodes.returns == pytest.approx([2 * 0.8, 4 * -0.8])
    assert episodes.successes.tolist() == [True, False]


def test_success_is_that_of_each_trials_last_episode():
    trials = Trials(3)
    for going, successes in (([0, 1, 2], [True, True, False]), ([0, 2], None), ([2], [True])):
        trials.add(going, Episodes(None, None, np.zeros(len(going)), successes))
    assert trials.successes.tolist() == [0, 1, 1]


def test_a_gymnasium_family_is_learned():
    flags = "--learning-rate 3e-3 --gamma 0.5 --alpha 0.02 --tau 0.1 --kl-weight 1e-4"
    pearl.main(f"{FLAGS} {flags} --total-timesteps 3600 --num-eval-trials 40 --run-dir run".split())
    score = metrics("run")[-1]
    assert score["eval/success_rate"] > 0.7 > score["eval/success_rate_episode_01"] > 0  # a blind guess gets up to half


class Drift(gym.Env):
    """A point in a hidden wind, which is paid 100 at its 300th step. Its body and its wind lie in a `world`."""

    action_space, observation_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, world=None, seeded=True):
        self.world, self.seeded, self.wind = {} if world is None else world, seeded, 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed if self.seeded else None)
        self.age, self.world["place"] = 0, self.np_random.uniform(-1, 1, 1)
        return self.world["place"].copy(), {}

    def step(self, action):
        action *= 1e-4  # in place
        self.age += 1
        self.world["place"] += action + self.wind + np.random.normal(0, 1e-5, self.age % 3).sum()
        return self.world["place"].copy(), 100.0 * (self.age == 300), self.age == 300, False, {}


class OwnWind(Drift):
    def reset(self, **options):
        result = super().reset(**options)
        self.wind = self.np_random.uniform(0, 1e-3)
        return result


class InTensors(gym.Wrapper):
    def step(self, action):
        obs, *rest, _ = self.env.step(action)
        return torch.tensor(obs), *(torch.tensor([part]) for part in rest), dict(success=torch.tensor([rest[1]]))


class Centred(gym.ObservationWrapper):
    mean = 0

    def observation(self, obs):
        self.mean = 0.9 * self.mean + 0.1 * obs
        return obs - self.mean


def drifts(make):
    class Drifts(GymFamily):
        def make(self):
            return make()

        def draw_tasks(self, count, rng):
            return rng.uniform(0, 1e-3, (count, 1))

        def set_task(self, env, task):
            env.wind = task[0]

    return Drifts


class Herd(Family):
    """Its episodes end themselves at their 30th step. With `is_shared`, all push one body."""

    action_size, is_shared = 1, False

    def draw_tasks(self, count, rng):
        return rng.uniform(size=(count, 1))

    def reset(self, tasks, rng):
        self.age, self.rng, self.places = 0, rng, rng.uniform(size=tasks.shape)
        return self.places

    def step(self, action, live):
        self.age += 1
        self.places += (action.sum() if self.is_shared else action) + self.rng.normal(size=action.shape)
        return self.places, self.places[:, 0], np.full(len(live), self.age == 30)


def opened(monkeypatch, kind, flags=""):
    monkeypatch.setitem(pearl.FAMILIES, "own", kind)
    return pearl.make_env(settings(pearl, f"--env-id own {flags}"))


ONE_WORLD = {}
FAULTS = {
    "one simulator": (drifts(lambda: Drift(ONE_WORLD)), "share one simulator"),
    "one simulator and no seed": (drifts(lambda: Drift(ONE_WORLD, seeded=False)), "share one simulator"),
    "one simulator in a plain family": (type("Tied", (Herd,), dict(is_shared=True)), "share one simulator"),
    "Gymnasium's statistics": (drifts(lambda: gym.wrappers.NormalizeReward(Drift())), "NormalizeReward keeps running"),
    "own statistics": (drifts(lambda: Centred(Drift())), "Centred keeps running"),
    "own task": (drifts(OwnWind), "reset overwrites wind"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_family_that_would_get_a_wrong_score_is_refused(monkeypatch, fault):
    kind, cause = FAULTS[fault]
    with pytest.raises(UserError, match=cause):
        opened(monkeypatch, kind, "--horizon 10")


@pytest.mark.parametrize("seeded", [True, False])
def test_the_start_says_if_an_environment_ignores_its_seed(monkeypatch, capsys, seeded):
    opened(monkeypatch, drifts(lambda: Drift(seeded=seeded)), "--horizon 10")
    assert ("does not repeat" in capsys.readouterr().out) != seeded


def test_an_episode_lasts_as_long_as_its_environment_says_and_may_pay_in_tensors(monkeypatch):
    env = opened(monkeypatch, drifts(lambda: InTensors(gym.wrappers.TimeLimit(Drift(), 500))))
    episodes = play(env, env.test_tasks[:2], lambda _: np.full((2, 1), 0.5), np.random.default_rng(0))
    assert (episodes.returns.tolist(), episodes.successes.tolist()) == ([100, 100], [True, True])
    assert (episodes.rows[..., 1] == 0.5).all()  # the action as it was taken
    args = settings(pearl, "--env-id own")
    assert (args.horizon, args.extra_steps, args.trial_steps) == (500, 1000, 1500)


@pytest.mark.parametrize(("kind", "cause"), [(drifts(Drift), "no registered time limit"), (Herd, "lasts 30 steps")])
def test_an_episode_is_not_cut_unasked(monkeypatch, kind, cause):
    with pytest.raises(UserError, match=f"{cause}.*--horizon"):
        opened(monkeypatch, kind)
    assert opened(monkeypatch, kind, "--horizon 25").horizon == 25
    assert opened(monkeypatch, type("Own", (kind,), dict(defaults=dict(horizon=15)))).horizon == 15


def test_a_run_does_not_lend_its_time_limit_to_another_family(monkeypatch):
    monkeypatch.setitem(pearl.FAMILIES, "long", type("Long", (pearl.PointRobot,), dict(defaults=dict(horizon=50))))
    pearl.main(["--run-dir", "run", "--total-timesteps", "1"])
    with pytest.raises(UserError, match="episodes of 50 steps, and the run had 20"):
        settings(pearl, "--run-dir run --eval-only --env-id long")
    pearl.main(["--run-dir", "run", "--eval-only", "--env-id", "long", "--horizon", "50"])
    assert '"horizon": 50' in Path("run/evaluations.jsonl").read_text()


@pytest.mark.parametrize(
    ("env_id", "cause"),
    [
        ("nowhere:Dials", "needs the module nowhere"),
        ("./mistakes.py:Dials", "or my_module:MyFamily"),
        ("mistakes.py:Dials", "drop any .py"),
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


@pytest.mark.parametrize(("code", "error"), [("import nowhere", ModuleNotFoundError), ("open('none')", RuntimeError)])
def test_a_failure_in_a_users_module_keeps_its_traceback(code, error):
    Path(f"{error.__name__}.py").write_text(code)
    with pytest.raises(error):
        pearl.main(["--env-id", f"{error.__name__}:Dials"])
