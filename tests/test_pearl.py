import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from edits import load
from moviepy import VideoFileClip
from PIL import Image
from runs import ROOT, assert_same_run, checkpoint, contents, metrics, settings, stopped_at
from torch.nn.utils import parameters_to_vector

import pearl
from common.task_replay import Transitions


class HiddenSide(pearl.Family):
    """Pushing toward a hidden side pays up to 1 a step."""

    action_size, held_out = 1, False

    def draw_tasks(self, count, rng):
        return np.array([[-1.0], [1.0]])

    def reset(self, tasks, rng):
        self.sides = tasks[:, 0]
        return np.zeros_like(tasks)

    def step(self, action, live):
        return np.zeros_like(action), self.sides * action[:, 0], np.zeros_like(live)


class Fuse(pearl.Family):
    """Observes the step number, pays the task's number, and ends after that many steps."""

    action_size = 1

    def draw_tasks(self, count, rng):
        return 3.0 + np.arange(count)[:, None]

    def reset(self, tasks, rng):
        self.lengths, self.count = tasks[:, 0], np.zeros_like(tasks)
        return self.count

    def step(self, action, live):
        self.count += 1  # in place, as a user's family might
        return self.count, np.where(live, self.lengths, np.nan), self.count[:, 0] == self.lengths


@pytest.fixture(autouse=True)
def probes(monkeypatch):
    monkeypatch.setattr(pearl, "FAMILIES", pearl.FAMILIES | {"side": HiddenSide, "fuse": Fuse})


def debug(flags=""):
    return settings(pearl, f"--preset debug --device cpu {flags}")


def train(flags="", steps=400):
    return pearl.train(debug(f"--total-timesteps {steps} --updates-per-iteration 3 {flags}"))


def collected(flags="", iterations=0):
    """A learner after its initial steps and the collection of some iterations, with no update."""
    args = debug(flags)
    learner = pearl.Learner(args, pearl.set_up_torch(args), pearl.make_env(args))
    for _ in range(1 + iterations):
        pearl.begin_iteration(learner)
        while learner.phases:
            pearl.collect(learner, lambda: None)
    return learner


def agent_and_batch(flags=""):
    learner = collected(flags)
    for weight in learner.agent.parameters():  # the first outputs are too small to tell formulas apart
        weight.data.normal_(0, 0.2)
    context, batch = learner.agent.sample(learner.replay, learner.contexts)
    return learner.agent, context, batch._replace(terminated=(torch.rand_like(batch.reward) < 0.3).float())


# ---- Inference and losses ----


@pytest.mark.parametrize(("context_size", "expected"), [(1024, 251.95), (64, 141.46)])
def test_the_kl_at_initialisation_is_the_known_one(context_size, expected):
    agent = pearl.Agent(2, 2, settings(pearl, "--preset paper"), torch.device("cpu"))
    kl = pearl.kl_from_prior(*agent.encoder(torch.rand(16, context_size, 9) * 2 - 1))
    assert kl.item() == pytest.approx(expected, abs=0.2)


def test_gaussians_multiply_without_the_prior_and_without_padding():
    mean, variance, valid = torch.tensor([[1.0, 4, 9], [1, 2, 1], [1, 1, 0]]).view(3, 1, 3, 1)
    assert [part.item() for part in pearl.product_of_gaussians(mean, variance, valid)] == pytest.approx([2, 2 / 3])


@pytest.mark.parametrize("flags", ["", "--recurrent", "--no-information-bottleneck"])
def test_padding_changes_no_posterior_and_only_the_lstm_minds_the_order(flags):
    agent, context, _ = agent_and_batch(flags)
    padded = agent.encoder(context, torch.tensor([3, 8, 8, 8]))
    torch.testing.assert_close([part[:1] for part in padded], list(agent.encoder(context[:1, :3])))
    reversed_mean = agent.encoder(context.flip(1))[0]
    assert torch.allclose(reversed_mean, agent.encoder(context)[0], atol=1e-6) == (flags != "--recurrent")


@pytest.mark.parametrize(
    ("env_id", "seen"),
    [("sparse-point-robot", "obs action reward"), ("hopper-rand-params", "obs action reward next_obs")],
)
def test_the_encoder_sees_only_its_columns(env_id, seen):
    agent, context, _ = agent_and_batch(f"--env-id {env_id} --no-skip-unrewarded")
    agent.encoder(context.requires_grad_())[0].sum().backward()
    assert [name for name, column in agent.columns(context.grad)._asdict().items() if column.any()] == seen.split()


@pytest.mark.parametrize(("flags", "prior_variance"), [("", 1), ("--recurrent", 1), ("--no-information-bottleneck", 0)])
def test_unrewarded_rows_can_be_skipped_and_none_left_gives_the_prior(flags, prior_variance):
    agent, context, _ = agent_and_batch(f"--skip-unrewarded {flags}")
    rewards = agent.columns(context).reward
    rewards[0, ::2] = rewards[1] = 0
    mean, variance = agent.encoder(context)
    torch.testing.assert_close((mean[:1], variance[:1]), agent.encoder(context[:1, 1::2]))
    assert (mean[1].unique().item(), variance[1].unique().item()) == (0, prior_variance)


def test_only_a_task_with_no_reward_in_its_context_is_weighed_down():
    agent, context, batch = agent_and_batch("--unrewarded-weight 0")
    rewards = agent.columns(context).reward
    rewards[0, 1:] = rewards[1] = 0
    action = batch.action.clone().requires_grad_()
    agent.critic_loss(context, batch._replace(action=action))[0].backward()
    assert action.grad.view(4, -1).any(1).tolist() == [True, False, True, True]


def test_the_losses_match_a_calculation_task_by_task():
    agent, context, batch = agent_and_batch("--kl-weight 0.3 --reward-scale 7 --gamma 0.6 --bc-weight 2")
    batch = batch._replace(reward=batch.reward + 100)  # the critics must read the dense one
    torch.manual_seed(1)
    critic_loss, z, _ = agent.critic_loss(context, batch)
    _, logged = agent.actor_loss(z, batch)
    torch.manual_seed(1)
    z_noise, action_noise = torch.randn_like(z), torch.randn(4, 8, 2)
    Normal, alpha, expected = torch.distributions.Normal, agent.log_alpha.exp(), torch.zeros(3)
    for task, (mean, variance) in enumerate(zip(*agent.encoder(context), strict=True)):
        obs, action, _, next_obs, reward, terminal = (column[8 * task : 8 * task + 8] for column in batch)
        guess = (mean + variance.sqrt() * z_noise[task]).expand(8, -1)
        target = 7 * reward + 0.6 * (1 - terminal) * agent.target_value(torch.cat([next_obs, guess], 1))
        errors = sum((q(torch.cat([obs, guess, action], 1)) - target).square().mean() for q in agent.critics)
        kl = torch.distributions.kl_divergence(Normal(mean, variance.sqrt()), Normal(0, 1)).sum()
        centre, log_std = agent.policy(torch.cat([obs, guess], 1)).chunk(2, 1)
        draw = centre + log_std.exp() * action_noise[task]
        log_pi = (Normal(centre, log_std.exp()).log_prob(draw) - (draw.cosh() ** -2 + 1e-6).log()).sum(1, keepdim=True)
        q = torch.min(*(q(torch.cat([obs, guess, draw.tanh()], 1)) for q in agent.critics))
        value_loss = (agent.value(torch.cat([obs, guess], 1)) - (q - alpha * log_pi)).square().mean()
        penalties = 1e-3 * (centre.square().mean() + log_std.square().mean()) + 2 * (centre.tanh() - action) ** 2
        policy_loss = (alpha * log_pi - q).mean() + penalties.mean()
        expected += torch.stack([errors / 4 + 0.3 * kl, value_loss / 4, policy_loss / 4])
    found = torch.stack([critic_loss, logged["vf_loss"], logged["actor_loss"]])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_only_the_critic_loss_trains_the_encoder_and_the_critics():
    agent, context, batch = agent_and_batch("--autotune")

    def moved_by(optimizer, loss):
        before = {name: weight.clone() for name, weight in agent.named_parameters()}
        pearl.descend(optimizer, loss)
        return {name.split(".")[0] for name, weight in agent.named_parameters() if not weight.equal(before[name])}

    loss, z, _ = agent.critic_loss(context, batch)
    assert not z.requires_grad
    assert moved_by(agent.optimizers[0], loss) == {"encoder", "critics"}
    assert moved_by(agent.optimizers[1], agent.actor_loss(z, batch)[0]) == {"value", "policy", "log_alpha"}


@pytest.mark.parametrize(
    ("flags", "follower", "leader"),
    [
        ("--tau 0.25", lambda agent: agent.target_value, "value"),
        ("--policy-average 4", lambda agent: agent.averaged().policy, "policy"),
        ("--policy-average 4", lambda agent: agent.averaged().encoder, "encoder"),
    ],
)
def test_the_target_and_the_evaluated_weights_follow_the_trained_ones(flags, follower, leader):
    agent, context, batch = agent_and_batch(flags)
    before = parameters_to_vector(follower(agent).parameters())
    agent.update(context, batch)
    after, newest = (parameters_to_vector(net.parameters()) for net in (follower(agent), getattr(agent, leader)))
    torch.testing.assert_close(after, 0.75 * before + 0.25 * newest)


def test_without_the_bottleneck_z_is_not_random():
    agent, context, batch = agent_and_batch("--no-information-bottleneck")
    rng = np.random.default_rng(0)
    assert not agent.prior_z(3, rng).any()
    assert agent.posterior_z(context, rng).equal(agent.critic_loss(context, batch)[1])
    assert agent.update(context, batch)["losses/kl"] == 0


@pytest.mark.parametrize("flags", ["--autotune --bc-weight 1", "--recurrent"])
def test_the_update_reads_nothing_from_the_device_and_its_losses_are_whole_graphs(flags, fused_on_meta):
    agent, context, batch = agent_and_batch(flags)
    z = torch.compile(agent.critic_loss, backend="eager", fullgraph=True)(context, batch)[1]
    torch.compile(agent.actor_loss, backend="eager", fullgraph=True)(z, batch)
    agent, buffers = pearl.Agent(2, 2, debug(flags), torch.device("meta")), pearl.TaskBuffers(3, 9, 99, "meta")
    buffers.rows = torch.zeros(3, 50, 9, device="meta")
    assert all(value.is_meta for value in agent.update(*agent.sample(buffers, buffers)).values())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("flags", ["", "--compile"])
def test_a_gpu_run_goes_on_on_the_cpu(flags):
    train(f"--run-dir run --device cuda {flags}")
    assert math.isfinite(train("--run-dir run", steps=600)["eval/episodic_return"])


# ---- Collection ----


@pytest.mark.parametrize(
    ("source", "replay", "context"),
    [
        ("initial_pool", 100, 60),
        ("posterior_only", 100, 100),
        ("online_exploration_trajectories", 140, 20),
        ("online_on_policy_trajectories", 140, 40),
    ],
)
def test_each_context_source_fills_the_buffers_by_its_rule(source, replay, context):
    flags = f"--context-source {source} --num-train-tasks 1 --tasks-per-iteration 1 --initial-steps 60"
    learner = collected(flags, iterations=2)
    assert (learner.step, learner.replay.sizes.item(), learner.contexts.sizes.item()) == (replay, replay, context)


@pytest.mark.parametrize(("clear", "expected"), [("--clear-context", "pp pqq pq"), ("--no-clear-context", "pp qqq qq")])
def test_each_phase_draws_z_from_the_prior_or_the_posterior(monkeypatch, clear, expected):
    draws = []
    for name, letter in (("prior_z", "p"), ("stored_z", "q")):
        monkeypatch.setattr(pearl.Agent, name, lambda *_, letter=letter: draws.append(letter) or torch.zeros(1, 16))
    flags = "--num-train-tasks 1 --tasks-per-iteration 1 --horizon 20 --prior-steps 40 --posterior-steps 41"
    collected(f"{flags} --extra-steps 40 {clear}", iterations=1)
    assert "".join(draws[1:]) == expected.replace(" ", "")


def test_a_terminal_is_stored_and_a_time_limit_is_not_and_no_test_task_is():
    learner = collected("--env-id fuse --num-train-tasks 3 --horizon 4 --initial-steps 4")
    short, exact, cut = (learner.agent.columns(learner.replay.of_task(task)) for task in range(3))
    assert short.obs.flatten().tolist() == [0, 1, 2, 0, 1, 2]
    assert short.next_obs.flatten().tolist() == [1, 2, 3, 1, 2, 3]
    assert [steps.terminated.flatten().tolist() for steps in (short, exact, cut)] == [
        [0, 0, 1] * 2,
        [0, 0, 0, 1],
        [0] * 4,
    ]
    assert [steps.reward.unique().item() for steps in (short, exact, cut)] == [3, 4, 5]
    assert learner.step == 14


def test_the_sparse_robot_keeps_its_dense_reward_from_the_score():
    learner = collected("--env-id sparse-point-robot")
    steps = learner.agent.columns(learner.replay.rows)
    torch.testing.assert_close(steps.reward, (1 + steps.dense_reward) * (steps.dense_reward >= -0.2))
    assert pearl.evaluate(learner, Path(), "test")["eval/episodic_return"] >= 0 > steps.dense_reward.max()


# ---- Evaluation ----


def test_evaluation_reads_no_buffer_and_only_the_averaged_weights():
    learner = collected()
    score, agent = pearl.evaluate(learner, Path(), "test"), learner.agent
    for unread in (learner.replay.rows, learner.contexts.rows, *agent.encoder.parameters(), *agent.policy.parameters()):
        unread.data.fill_(math.nan)
    assert pearl.evaluate(learner, Path(), "test") == score
    assert score["eval/episodic_return"] == score["eval/return_episode_03"] != score["eval/return_episode_02"]


def test_a_trial_lasts_its_steps_and_infers_from_all_of_its_own_episodes(monkeypatch):
    learner, seen = collected("--env-id fuse --horizon 5 --trial-steps 14 --prior-episodes 2"), []

    def spy(_, context, rng, sizes):
        rewards = learner.agent.columns(context).reward
        seen.append([rows[:size].flatten().tolist() for rows, size in zip(rewards, sizes, strict=True)])
        return learner.agent.prior_z(len(context), rng)

    monkeypatch.setattr(pearl.Agent, "posterior_z", spy)
    tasks, rng = np.array([[3.0], [9.0]]), np.random.default_rng(0)
    assert pearl.play_trials(learner.agent, learner.env, tasks, rng, lambda: None)[1].tolist() == [9, 45]
    assert seen == [[[3] * 6, [9] * 10], [[3] * 9], [[3] * 12]]


@pytest.mark.parametrize("sees_rewards", [True, False])
def test_it_infers_a_hidden_side_from_rewards_and_cannot_without_them(monkeypatch, sees_rewards):
    if not sees_rewards:
        forward = pearl.ContextEncoder.forward
        monkeypatch.setattr(pearl.ContextEncoder, "forward", lambda self, rows, *rest: forward(self, 0 * rows, *rest))
    flags = "--env-id side --horizon 5 --trial-steps 15 --prior-episodes 2 --num-eval-trials 50 --gamma 0 --alpha 1"
    flags += " --learning-rate 5e-3 --num-layers 2 --hidden-dim 32 --encoder-width 32"
    score = pearl.train(debug(f"{flags} --total-timesteps 1500 --updates-per-iteration 50 --eval-every 0"))
    assert (min(score["eval/return_task_0"], score["eval/return_task_1"]) > 2) == sees_rewards
    assert score["eval/return_episode_01"] < 1


def test_the_point_robot_leaves_a_picture_of_before_and_after():
    train("--run-dir run")
    before, after = np.hsplit(np.asarray(Image.open("run/trajectories/400.png"))[40:], 2)
    assert before.std() > 10
    assert (before != after).any()


def test_a_body_is_filmed_and_two_directions_are_labelled(capfd):
    train("--env-id cheetah-dir --run-dir run --capture-video --trial-steps 11 --num-eval-trials 1", steps=40)
    printed = "".join(capfd.readouterr())
    assert "no held-out set" in printed
    assert "WARNING" not in printed
    with VideoFileClip("run/videos/40.mp4") as clip:
        assert clip.get_frame(0).std() > 10
        assert clip.n_frames == 20  # the scored episode is whole


def test_a_run_stops_at_its_target_and_goes_on_with_a_higher_one():
    train("--run-dir run --eval-every 400 --target-return -1000", steps=800)
    assert metrics("run")[-1]["step"] == 400
    pearl.main(["--run-dir", "run", "--target-return", "0"])
    train("--run-dir unbroken --eval-every 400", steps=800)
    assert_same_run("run", "unbroken")


def test_an_old_score_does_not_meet_a_new_target():
    train("--run-dir run --eval-every 400")
    args = pearl.make_args(run_dir="run", total_timesteps=2000, target_return=-1000)
    learner = pearl.Learner(args, torch.device("cpu"), pearl.make_env(args))
    learner.load_state_dict(checkpoint("run"), Path("run"))
    assert learner.finished
    learner.step += 200
    assert not learner.finished


@pytest.mark.parametrize(
    "flags",
    ["--recurrent", "--recurrent --no-information-bottleneck", "--next-obs-in-context --autotune", "--buffer-size 30"]
    + [f"--env-id {env_id} --num-train-tasks 2" for env_id in ("ant-goal", "humanoid-dir", "walker-rand-params")],
)
def test_options_and_families_take_gradient_steps(flags):
    train(f"{flags} --run-dir run")
    first, last = collected(flags).agent.state_dict(), checkpoint("run")["agent"]
    still = {name for name in first if first[name].equal(last[name])}
    assert still == (set() if "autotune" in flags else {"log_alpha"})


def test_the_family_in_the_docs_trains_in_a_copy():
    family = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tasks.md").read_text(), re.DOTALL)[0]
    table = "FAMILIES: dict[str, type[Family]] = {\n"
    copy = load((ROOT / "pearl.py").read_text().replace(table, family + table + '    "windy-point": WindyPoint,\n'))
    args = settings(copy, "--preset debug --device cpu --env-id windy-point --total-timesteps 400")
    assert args.next_obs_in_context
    assert copy.train(args)["eval/episodic_return"] < 0


@pytest.mark.parametrize(
    ("method", "mistake", "cause"),
    [
        ("draw_tasks", np.ravel, r"Fuse.draw_tasks.*\[count, P\]"),
        ("draw_tasks", np.ones_like, "draw distinct tasks"),
        ("reset", np.ravel, r"Fuse.reset.*\[N, O\]"),
        ("step", lambda parts: (parts[0], np.tile(parts[1], (1, 2)), parts[2]), r"Fuse.step.*rewards of \[N\]"),
        ("step", lambda parts: (*parts[:2], False), r"Fuse.step.*terminals of \[N\]"),
        ("step", lambda parts: (*parts, False, {}), "Fuse.step"),
    ],
)
def test_a_mistake_in_a_family_is_named_before_training(monkeypatch, method, mistake, cause):
    right = getattr(Fuse, method)
    monkeypatch.setattr(Fuse, method, lambda *arguments: mistake(right(*arguments)))
    with pytest.raises(pearl.UserError, match=cause):
        train("--env-id fuse")
    assert not list(Path().iterdir())


def test_rewards_in_a_column_give_the_same_run(monkeypatch):
    def in_a_column(env, action, live, step=Fuse.step):
        obs, reward, terminal = step(env, action, live)
        return obs, reward[:, None], terminal

    train("--env-id fuse --run-dir flat")
    monkeypatch.setattr(Fuse, "step", in_a_column)
    train("--env-id fuse --run-dir column")
    assert_same_run("flat", "column")
    monkeypatch.setattr(Fuse, "step", lambda env, action, live: (env.count, env.lengths + action, ~live))
    with pytest.raises(pearl.UserError, match=r"one reward a task, not \(10, 10\)"):
        train("--env-id fuse")


@pytest.mark.parametrize(("part", "name", "value"), [(0, "observation", np.inf), (1, "reward", np.nan)])
@pytest.mark.parametrize("task", [5, 14], ids=["training", "evaluation"])
def test_a_value_that_is_not_finite_stops_the_run_at_its_step(monkeypatch, part, name, value, task):
    def spoiled(env, action, live, step=Fuse.step):
        assert not (task in env.lengths and env.count.max() == 2), "it went on"
        parts = [array.copy() for array in step(env, action, live)]
        parts[part][(env.lengths == task) & (env.count[:, 0] == 2)] = value
        return parts

    monkeypatch.setattr(Fuse, "step", spoiled)
    with pytest.raises(pearl.UserError, match=rf"the {name} from Fuse is not finite at step 2 .* task \[{task}\.\]"):
        train("--env-id fuse --run-dir run")
    assert not any("eval/episodic_return" in line for line in metrics("run"))


def test_eval_only_takes_another_family_of_the_same_sizes_and_records_its_score():
    score = train("--run-dir run")["eval/episodic_return"]
    for env_id in ("point-robot", "sparse-point-robot"):
        pearl.main(["--run-dir", "run", "--eval-only", "--env-id", env_id])
    with pytest.raises(SystemExit, match=r"sizes \(2, 2\), not \(1, 1\)"):
        pearl.main(["--run-dir", "run", "--eval-only", "--env-id", "fuse"])
    same, other = map(json.loads, Path("run/evaluations.jsonl").read_text().splitlines())
    assert same["eval/episodic_return"] == score < 0 <= other["eval/episodic_return"]
    assert other["env_id"] == "sparse-point-robot"


@pytest.mark.parametrize("flags", ["", "--recurrent --next-obs-in-context --prior-episodes 2"])
def test_a_loaded_policy_scores_what_eval_only_scores(flags, monkeypatch):
    train(f"--run-dir run --learning-rate 0.03 {flags}")
    score, generator = pearl.evaluate_saved(pearl.make_args(run_dir="run", eval_only=True)), torch.get_rng_state()
    monkeypatch.setattr(pearl, "FAMILIES", {})
    policies, env = [pearl.load_policy("run") for _ in range(4)], pearl.PointRobot()
    args = policies[0].args
    tasks, rng = np.tile(pearl.split_tasks(env, args)[1], (2, 1)), np.random.default_rng([args.seed, pearl.EVAL_STREAM])
    for policy in policies:  # an earlier trial, which must leave no trace
        policy.reset()
        policy([9, 9])
        policy.end_episode([9, 9], 9)
        policy.new_trial(rng)
    for episode in (1, 2, 3):
        for policy in policies:
            policy.reset()
        obs, rewards, returns = env.reset(tasks, rng), [None] * 4, 0
        for _ in range(args.horizon):
            actions = [policy(*seen) for policy, *seen in zip(policies, obs, rewards, strict=True)]
            obs, rewards, _ = env.step(np.stack(actions), np.ones(4, bool))
            returns += rewards.mean()
        for policy, *seen in zip(policies, obs, rewards, strict=True):
            policy.end_episode(*seen)
        assert returns == pytest.approx(score[f"eval/return_episode_{episode:02d}"], abs=1e-5)
    assert torch.get_rng_state().equal(generator)


def test_the_documented_policy_exports_and_names_a_wrong_call():
    train("--run-dir runs/point")
    page = (ROOT / "docs/pearl.md").read_text()
    exec(page.split("## A trained policy")[1].split("```python")[1].split("```")[0], names := {})
    policy, first_rows = names["policy"], names["policy"].context[:, :7]
    torch.testing.assert_close(names["encoder"].module()(policy.context, torch.tensor([7])), policy.encoder(first_rows))
    with pytest.raises(pearl.UserError, match=r"policy\.reset"):
        policy([0, 0])
    policy.reset()
    action = policy([0.3, 0.7])
    np.testing.assert_allclose(names["actor"].module()(*policy.inputs)[0], action, atol=1e-7)
    for arguments, cause in (([[0, 0]], "reward"), ([[0, 0, 0], 1], "size 2"), ([[0, np.nan], 1], "finite obs")):
        with pytest.raises(pearl.UserError, match=cause):
            policy(*arguments)
    with pytest.raises(pearl.UserError, match="end_episode"):
        policy.reset()


@pytest.mark.parametrize(
    ("step", "after", "owed"), [(200, 5, "phases"), (400, 1, "updates_owed"), (400, 9, "eval_due")]
)
def test_a_stop_in_any_loop_resumes_exactly_even_if_the_family_draws_global_numbers(monkeypatch, step, after, owed):
    exact = pearl.PointRobot.step
    monkeypatch.setattr(pearl.PointRobot, "step", lambda env, action, live: exact(env, action * np.random.rand(), live))
    train("--run-dir unbroken --eval-every 400", steps=600)
    with stopped_at(pearl, step, after):
        train("--run-dir run --eval-every 400", steps=600)
    assert next(name for name in ("phases", "updates_owed", "eval_due") if checkpoint("run")[name]) == owed
    pearl.main(["--run-dir", "run"])
    assert_same_run("run", "unbroken")


def test_the_paper_preset_has_the_published_steps():
    starts_and_iterations = [(16, 2), (16, 10), (4, 10), (200, 5), (4, 5), (300, 5), (200, 5), (80, 5), (80, 5)]
    for env_id, (start, iteration) in zip(pearl.PAPER, starts_and_iterations, strict=True):
        args = settings(pearl, f"--preset paper --env-id {env_id}")
        assert args.initial_steps * (args.num_train_tasks if pearl.FAMILIES[env_id].held_out else 2) == 1000 * start
        assert (
            args.tasks_per_iteration * (args.prior_steps + args.posterior_steps + args.extra_steps) == 1000 * iteration
        )
        assert args.total_timesteps == 1000 * (start + 500 * iteration)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--prior-steps 0", "would stay empty"),
        ("--prior-steps 0 --extra-steps 0 --no-clear-context", "no steps"),
        ("--trial-steps 10", "before it adapts"),
        ("--gamma 2", "--gamma"),
        ("--target-return nan", "--target-return"),
        ("--env-id side --capture-video", "draws no frames"),
        ("--num-train-tasks 1e12", "--num-train-tasks"),
        ("--hidden-dim 1e7", "--hidden-dim"),
        ("--context-size 1e12", "--context-size"),
        ("--num-eval-trials 1e12", "--num-eval-trials"),
        ("--total-timesteps 1e13 --buffer-size 1e12", "--buffer-size"),
        ("--data-dir nowhere", "not a folder"),
    ],
)
def test_bad_settings_are_named_and_leave_nothing(flags, cause):
    with pytest.raises(pearl.UserError, match=cause):
        train(flags)
    assert not list(Path().iterdir())


# ---- Offline ----


@pytest.fixture
def exported():
    """Exporting is asked for after the run has ended."""
    train("--run-dir online")
    pearl.main(["--run-dir", "online", "--export-buffers"])
    return Path("online/buffers")


def rewrite(path, **changes):
    """A change to None removes an array."""
    with np.load(path) as arrays:
        arrays = dict(arrays) | {name: change and change(arrays[name]) for name, change in changes.items()}
    np.savez(path, **{name: array for name, array in arrays.items() if array is not None})


def test_offline_training_takes_no_step_and_reports_both_contexts(exported, monkeypatch):
    monkeypatch.setattr(pearl, "collect", None)
    score = train(f"--data-dir {exported} --bc-weight 1 --run-dir run")
    assert score["eval/train_return_stored_context"] != score["eval/train_return_own_context"]
    assert metrics("run")[-2]["charts/updates"] == 6
    assert not Path("run/replay").exists()
    train(f"--data-dir {exported} --bc-weight 1 --run-dir halves --eval-every 200", steps=200)
    assert pearl.train(pearl.make_args(run_dir="halves", total_timesteps=400)) == score


def test_exported_buffers_read_back_whole_and_batches_leave_out_the_context(exported):
    online = collected(iterations=1)  # the run updated only after collecting the same steps
    plain = dict.fromkeys(["env_id", "dense_reward"]) | dict(reward=np.ravel, terminated=lambda x: x.ravel() > 0)
    rewrite(exported / "task-003.npz", **plain, obs=np.float64)
    offline = pearl.Learner(debug(f"--data-dir {exported} --meta-batch 50"), torch.device("cpu"), online.env)
    np.testing.assert_array_equal(offline.train_tasks, online.train_tasks)
    assert all(offline.replay.of_task(task).equal(online.replay.of_task(task)) for task in range(10))
    context, batch = offline.agent.sample(offline.replay, offline.contexts)
    rows = torch.cat(batch, 1).unflatten(0, (50, -1))
    assert not (rows[:, :, None] == context[:, None]).all(-1).any()


@pytest.mark.parametrize(
    ("flags", "consecutive"),
    [("", False), ("--recurrent", True), ("--data-dir d", True), ("--data-dir d --no-consecutive-context", False)],
)
def test_a_context_is_consecutive_offline_and_for_the_lstm(flags, consecutive):
    agent, buffers = pearl.Agent(2, 2, debug(flags), torch.device("cpu")), collected().replay  # 20 rows a task
    slots = agent.context_slots(buffers, torch.tensor([0]), torch.tensor([[0.91, 0.51, 0.11]]))
    assert slots.tolist() == [[18, 19, 0] if consecutive else [18, 10, 2]]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(next_obs=None), "has no next_obs"),
        (dict(task=None), "named task"),
        (dict(reward=lambda x: x * np.nan), "not finite"),
        (dict(reward=lambda x: x[1:]), "rows of reward"),
        (dict(obs=lambda x: x[:, :1]), "1 values of obs"),
        (dict(action=lambda x: 9 * x), "outside -1 to 1"),
        (dict(env_id=lambda _: "ant-dir"), "use --env-id ant-dir"),
        (dict.fromkeys(Transitions._fields, lambda x: x[:8]), "lower --context-size"),
        (dict(task=lambda x: x.astype(object)), "damaged"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(exported, changes, cause):
    rewrite(exported / "task-003.npz", **changes)
    with pytest.raises(pearl.UserError, match=f"task-003.npz.*{cause}"):
        train(f"--data-dir {exported} --run-dir run")
    assert not Path("run").exists()


def test_exporting_without_the_replay_is_refused_and_loses_nothing():
    train("--run-dir run")
    shutil.rmtree("run/replay")
    before = contents("run")
    with pytest.raises(SystemExit, match="needs the run's replay"):
        pearl.main(["--run-dir", "run", "--export-buffers"])
    assert contents("run") == before


def test_data_from_a_test_task_is_refused(exported):
    rewrite(exported / "task-003.npz", task=lambda _: collected().test_tasks[0].astype(np.float32))
    with pytest.raises(pearl.UserError, match="also a training task"):
        train(f"--data-dir {exported}")


def test_moved_data_resumes_and_changed_data_is_refused(exported):
    train(f"--data-dir {shutil.copytree(exported, 'first')} --run-dir run", steps=200)
    train(f"--data-dir {exported} --run-dir run")
    rewrite(exported / "task-003.npz", reward=lambda x: x + 1)
    with pytest.raises(pearl.UserError, match="have changed"):
        train(f"--data-dir {exported} --run-dir run", steps=600)
    assert json.loads(Path("run/args.json").read_text())["total_timesteps"] == 400
