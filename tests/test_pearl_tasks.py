"""The task families of pearl.py, against the benchmark's known numbers."""

import numpy as np
import pytest
from runs import settings

import pearl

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
    args = settings(pearl, f"--env-id {env_id} {flags}")
    env = pearl.make_env(args)
    return env, *pearl.split_tasks(env, args)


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
    for env_id, dt, motors in (("walker-rand-params", 0.01, 6), ("hopper-rand-params", 0.008, 3)):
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
