"""What c51_bsuite.py does with a user's environment and a trained policy, beyond what all scripts do."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, MultiBinary, MultiDiscrete
from runs import assert_same_run, c51, metrics

import c51_bsuite
from c51_bsuite import EVAL_STREAM, BsuiteEnv, Envs, UserError, evaluation_seed, load_policy, user_env, wrapped


def train(flags, run_dir="run"):
    short = "--preset debug --total-timesteps 40 --learning-starts 20 --log-every 20"
    c51_bsuite.main(f"{short} --run-dir {run_dir} {flags}".split())


def puck(**options):
    return "--env-id user_envs:Puck-v0 --env-kwargs " + json.dumps(dict(actions="axes") | options, separators=",:")


def with_spaces(observations, actions=None, **settings):
    env = gym.Env()
    env.observation_space, env.action_space = observations, actions or MultiBinary(1)
    return wrapped(env, c51_bsuite.Args(env_id="Mine-v0", **settings))


def test_a_camera_is_found_and_gets_convolutions():
    train(puck(sees="camera"), "a")
    train(puck(sees="camera", form="floats"), "b")
    assert_same_run("a", "b")
    policy = load_policy("a")
    assert (policy.inputs[0].shape, policy.network.agent.online.num_convs) == ((1, 1, 3, 48, 48), 3)


def test_a_shift_moves_the_camera_and_not_the_joints():
    train(f"{puck(sees='robot')} --random-shift 4 --frame-stack 2 --spectral-norm full --dropout 0.1")
    agent = load_policy("run").network.agent
    obs = torch.tensor(Envs([agent.args.env_id], agent.args, 0, 0.0).frames[None])
    images, vectors = agent.online.unpack(obs)
    shifted, same = agent.online.unpack(agent.augmented(obs, torch.zeros(1, 1, 2)))
    assert shifted[..., 4:, 4:].equal(images[..., :-4, :-4])
    assert same.equal(vectors)


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2, 0)])
def test_a_board_has_its_channels_first_or_last(axes):
    board = np.random.default_rng(0).integers(-1, 2, (2, 6, 7), np.int8)
    given = board.transpose(axes)
    assert np.array_equal(with_spaces(Box(-1, 1, given.shape, np.int8)).observation(given), board)


def test_an_earlier_run_sees_its_camera_as_it_did():
    train(f"{puck(sees='camera')} --encoder-type state")
    settings = json.loads(Path("run/args.json").read_text())
    del settings["encoder_type"], settings["obs_keys"]
    Path("run/args.json").write_text(json.dumps(settings))
    assert load_policy("run").inputs[0].shape == (1, 1, 3, 24, 24)


def test_every_combination_of_actions_is_one_choice():
    env = with_spaces(Box(0, 1), MultiDiscrete([2, 3], start=[5, -1])).env
    actions = [env.action(number).tolist() for number in range(env.action_space.n)]
    assert actions == [[5, -1], [5, 0], [5, 1], [6, -1], [6, 0], [6, 1]]
    with pytest.raises(UserError, match="1,180,591,620,717,411,303,424 combinations"):
        with_spaces(Box(0, 1), MultiBinary(70))


@pytest.mark.parametrize("env_id", ["ale_py:ALE/Pong-v5", "minigrid:MiniGrid-Empty-5x5-v0"])
def test_naming_the_module_changes_nothing(env_id):
    named, plain = (c51(f"--env-id {name}") for name in (env_id, env_id.split(":")[1]))
    assert vars(named) | dict(env_id=plain.env_id) == vars(plain)
    assert np.array_equal(*(Envs([args.env_id], args, 0, 0.0).frames for args in (named, plain)))


@pytest.mark.parametrize("env_id", ["catch/0", "CartPole-v1"])
def test_attributes_added_to_the_environments_are_saved(env_id):
    envs, resumed = (Envs([env_id], c51(f"--env-id {env_id}"), 0, 0.0) for _ in range(2))
    envs.visits, envs.each[0].bonus = np.arange(3), 0.5
    envs.each[0].rng, resumed.each[0].rng = np.random.default_rng(0), np.random.default_rng(1)
    resumed.load_state_dict(envs.state_dict())
    assert (resumed.visits.tolist(), resumed.each[0].bonus) == ([0, 1, 2], 0.5)
    assert resumed.each[0].rng.random() == envs.each[0].rng.random()


@pytest.mark.parametrize(
    "flags",
    [
        "MinAtar/Breakout-v0 --num-eval-episodes 8 --ensemble-size 3 --prior-scale 1",
        "MiniGrid-Empty-5x5-v0 --num-eval-episodes 4",
        "ALE/Breakout-v5 --convs 4x8/8 --max-episode-steps 600",
    ],
)
def test_a_policy_plays_a_game_as_evaluation_does(flags, monkeypatch):
    taken, step = [], c51_bsuite.GymEnv.step
    train(f"--eval-epsilon 0.5 --env-id {flags}")
    monkeypatch.setattr(c51_bsuite.GymEnv, "step", lambda env, action: taken.append(action) or step(env, action))
    c51_bsuite.main(["--run-dir", "run", "--eval-only"])
    policy, actions = load_policy("run"), []
    env = user_env(policy.args)
    for seed in (evaluation_seed(policy.args, number) for number in range(policy.args.num_eval_episodes)):
        obs, ends = env.reset(seed=seed)[0], []
        policy.reset(seed)
        while not any(ends):
            actions.append(policy(obs))
            obs, _, *ends, _ = env.step(actions[-1])
    assert actions == taken
    if "ALE" in flags:
        with pytest.raises(UserError, match="user_env"):
            policy(env.unwrapped.reset()[0])


@pytest.mark.parametrize("env_id", ["catch/0", "deep_sea/0"])
def test_a_policy_plays_one_bsuite_id(env_id):
    train(f"--env-id {env_id} --num-eval-episodes 20")
    policy, total = load_policy("run"), 0
    env = BsuiteEnv(env_id, policy.args, EVAL_STREAM).env
    for _ in range(20):
        timestep = env.reset()
        policy.reset()
        while not timestep.last():
            timestep = env.step(policy(timestep.observation))
            total += timestep.reward
    assert total / 20 == pytest.approx(metrics("run")[-1]["eval/episodic_return"])


def test_a_stack_has_no_one_policy_and_keeps_its_ids():
    train("--env-id bandit/0-1")
    with pytest.raises(UserError, match="one id"):
        load_policy("run")
    with pytest.raises(SystemExit, match="--env-id was"):
        c51_bsuite.main(["--run-dir", "run", "--eval-only", "--env-id", "bandit/1-2"])
