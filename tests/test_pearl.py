import json
import math
import re
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import hypothesis
import numpy as np
import pytest
import torch
from edits import load
from hypothesis import strategies as st
from PIL import Image
from runs import ROOT, assert_same_run, checkpoint, contents, metrics, settings, stopped_at
from torch.nn.utils import parameters_to_vector

import pearl
from common import UserError
from solorl_tasks.family import Family
from solorl_tasks.task_chunks import TaskChunks
from solorl_tasks.transitions import Transitions
from solorl_tools.migrate import main as migrate
from solorl_tools.migrations.pearl import Pearl

CPU = torch.device("cpu")


class HiddenSide(Family):
    """Pushing toward a hidden side pays up to 1 a step."""

    action_size, held_out = 1, False

    def draw_tasks(self, count, rng):
        return np.array([[-1.0], [1.0]])

    def reset(self, tasks, rng):
        self.sides = tasks[:, 0]
        return np.zeros_like(tasks)

    def step(self, action, live):
        return np.zeros_like(action), self.sides * action[:, 0], np.zeros_like(live)


class Fuse(Family):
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


def trained(flags="", steps=1):
    """A run's agent, family, replay and contexts. By default, it ends with its initial steps."""
    found, make_buffers = [], pearl.make_buffers

    def spy(agent, env):
        found.extend([agent, env, *make_buffers(agent, env)])
        return found[2:]

    with patch.object(pearl, "make_buffers", spy):
        train(flags, steps)
    return found


def agent_and_batch(flags=""):
    agent = pearl.Agent(2, 2, debug(flags), CPU)
    for weight in agent.parameters():  # the first outputs are too small to tell formulas apart
        weight.data.normal_(0, 0.2)
    batch = agent.columns(torch.randn(4 * 8, 9))
    return agent, torch.randn(4, 8, 9), batch._replace(terminated=(batch.terminated > 0.5).float())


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


@pytest.mark.parametrize(("flags", "more"), [("", []), ("--next-obs-in-context", ["next_obs"])])
def test_the_encoder_sees_only_its_columns(flags, more):
    agent, context, _ = agent_and_batch(flags)
    agent.encoder(context.requires_grad_())[0].sum().backward()
    seen = [name for name, column in agent.columns(context.grad)._asdict().items() if column.any()]
    assert seen == ["obs", "action", "reward", *more]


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
    assert moved_by(agent.critic_optimizer, loss) == {"encoder", "critics"}
    assert moved_by(agent.actor_optimizer, agent.actor_loss(z, batch)[0]) == {"value", "policy", "log_alpha"}


def test_the_target_and_the_evaluated_weights_follow_the_trained_ones():
    agent, context, batch = agent_and_batch("--tau 0.25 --policy-average 4")

    def weights(*networks):
        return parameters_to_vector(torch.nn.ModuleList(networks).parameters())

    before = weights(agent.target_value, agent.averages)
    agent.update(context, batch)
    after = weights(agent.target_value, agent.averaged().encoder, agent.averaged().policy)
    torch.testing.assert_close(after, 0.75 * before + 0.25 * weights(agent.value, agent.encoder, agent.policy))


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


# ---- Buffers and collection ----

derandomized = hypothesis.settings(derandomize=True, deadline=None, database=None)
operation = st.tuples(st.sampled_from(["add", "add", "clear", "save", "reload"]), st.lists(st.integers(0, 2)))


@derandomized
@hypothesis.given(st.lists(operation, max_size=15), st.integers(1, 9))
def test_the_buffers_hold_and_sample_what_a_list_for_each_task_would(operations, capacity):
    store, model, count = TaskChunks(pearl.TaskBuffers(3, 1, capacity, CPU)), [[], [], []], 0
    with tempfile.TemporaryDirectory() as folder:
        for operation, tasks in operations:
            numbers = torch.tensor(tasks, dtype=torch.int64)
            if operation == "add":
                store.buffers.add(numbers, count + torch.arange(float(len(tasks)))[:, None])
                for task in tasks:
                    model[task], count = [*model[task], count][-capacity:], count + 1
            elif operation == "clear":
                store.buffers.clear(numbers)
                model = [[] if task in tasks else rows for task, rows in enumerate(model)]
            else:
                saved = store.save(Path(folder))
                store.prune(Path(folder))
                if operation == "reload":
                    store = TaskChunks(pearl.TaskBuffers(3, 1, capacity, CPU))
                    store.load(Path(folder), saved)
            assert [store.buffers.of_task(task).flatten().tolist() for task in range(3)] == model
            for task, rows in enumerate(model):
                slots = store.buffers.choose(torch.tensor([task]), (torch.arange(len(rows))[None] + 0.5) / len(rows))
                assert sorted(store.buffers.read(torch.tensor([task]), slots).flatten().tolist()) == rows


@derandomized
@hypothesis.given(st.lists(st.integers(0, 9), min_size=1, max_size=9))
def test_draws_cover_each_slot_that_is_not_avoided_once(avoid):
    buffers, free = pearl.TaskBuffers(2, 1, 99, CPU), sorted(set(range(10)) - set(avoid))
    buffers.add(torch.ones(10, dtype=torch.int64), torch.ones(10, 1))
    draws = (torch.arange(len(free))[None] + 0.5) / len(free)
    assert buffers.choose(torch.tensor([1]), draws, torch.tensor([avoid])).tolist() == [free]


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
    sizes = [buffers.sizes.item() for buffers in trained(flags, steps=replay)[2:]]
    assert sizes == [replay, context]


@pytest.mark.parametrize(("clear", "expected"), [("--clear-context", "pp pqq pq"), ("--no-clear-context", "pp qqq qq")])
def test_each_phase_draws_z_from_the_prior_or_the_posterior(monkeypatch, clear, expected):
    draws = []
    for name, letter in (("prior_z", "p"), ("stored_z", "q")):
        monkeypatch.setattr(pearl.Agent, name, lambda *_, letter=letter: draws.append(letter) or torch.zeros(1, 16))
    flags = "--num-train-tasks 1 --tasks-per-iteration 1 --horizon 20 --prior-steps 40 --posterior-steps 41"
    train(f"{flags} --extra-steps 40 {clear}", steps=21)
    assert "".join(draws) == f"p {expected} p".replace(" ", "")  # between the initial steps and the evaluation


def test_a_terminal_is_stored_and_a_time_limit_is_not_and_no_test_task_is():
    agent, _, replay, _ = trained("--env-id fuse --num-train-tasks 3 --horizon 4 --initial-steps 4")
    short, exact, cut = (agent.columns(replay.of_task(task)) for task in range(3))
    assert short.obs.flatten().tolist() == [0, 1, 2, 0, 1, 2]
    assert short.next_obs.flatten().tolist() == [1, 2, 3, 1, 2, 3]
    assert [steps.terminated.nonzero()[:, 0].tolist() for steps in (short, exact, cut)] == [[2, 5], [3], []]
    assert [steps.reward.unique().item() for steps in (short, exact, cut)] == [3, 4, 5]


def test_the_sparse_robot_keeps_its_dense_reward_from_the_score():
    agent, _, replay, _ = trained("--env-id sparse-point-robot --run-dir run")
    steps = agent.columns(replay.of_task(0))
    torch.testing.assert_close(steps.reward, (1 + steps.dense_reward) * (steps.dense_reward >= -0.2))
    assert metrics("run")[-1]["eval/episodic_return"] >= 0 > steps.dense_reward.max()


def test_a_stop_resumes_exactly_even_if_the_family_draws_global_numbers_and_a_chunk_is_damaged(monkeypatch, capsys):
    exact = pearl.PointRobot.step
    monkeypatch.setattr(pearl.PointRobot, "step", lambda env, action, live: exact(env, action * np.random.rand(), live))
    flags = "--eval-every 400 --buffer-size 50 --autotune --checkpoint-seconds 0"
    train(f"{flags} --run-dir unbroken", steps=1000)
    with stopped_at(pearl, 800):
        train(f"{flags} --run-dir run", steps=1000)
    (newest := max(Path("run/replay/transitions").iterdir())).write_bytes(b"")
    pearl.main(["--run-dir", "run"])
    assert f"{newest} is damaged" in capsys.readouterr().out
    assert_same_run("run", "unbroken")


# ---- Evaluation ----


def test_evaluation_reads_no_buffer_and_only_the_averaged_weights_and_draws_the_paths():
    agent, env, _, contexts = trained("--run-dir run")
    for unread in (contexts.rows, *agent.encoder.parameters(), *agent.policy.parameters()):
        unread.data.fill_(math.nan)
    score = pearl.evaluate(agent, env, contexts, None, None)
    assert score.items() <= metrics("run")[-1].items()
    assert score["eval/episodic_return"] == score["eval/return_episode_03"] != score["eval/return_episode_02"]
    before, after = np.hsplit(np.asarray(Image.open("run/trajectories/200.png"))[40:], 2)
    assert (before != after).any()


def test_a_trial_lasts_its_steps_and_infers_from_all_of_its_own_episodes():
    args, seen = debug("--env-id fuse --horizon 5 --trial-steps 14 --prior-episodes 2"), []
    agent = pearl.Agent(1, 1, args, CPU)

    def spy(context, rng, sizes):
        rewards = agent.columns(context).reward
        seen.append([rows[:size].flatten().tolist() for rows, size in zip(rewards, sizes, strict=True)])
        return agent.prior_z(len(context), rng)

    agent.posterior_z = spy
    trials = pearl.play_trials(agent, pearl.make_env(args), np.array([[3.0], [9.0]]), np.random.default_rng(0))
    assert trials.returns.tolist() == [9, 45]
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


def test_a_run_stops_at_its_target_and_goes_on_with_a_higher_one():
    train("--run-dir run --eval-every 400 --target-return -1000", steps=800)
    assert metrics("run")[-1]["step"] == 400
    pearl.main(["--run-dir", "run", "--target-return", "0"])
    train("--run-dir unbroken --eval-every 400", steps=800)
    assert_same_run("run", "unbroken")


def test_an_old_score_does_not_meet_a_new_target():
    with stopped_at(pearl, 600):
        train("--run-dir run --eval-every 400", steps=2000)
    pearl.main(["--run-dir", "run", "--target-return", "-1000"])
    assert metrics("run")[-1]["step"] == 800


def test_eval_only_takes_another_family_of_the_same_sizes_and_records_its_score():
    score = train("--run-dir run")["eval/episodic_return"]
    for env_id in ("point-robot", "sparse-point-robot"):
        pearl.main(["--run-dir", "run", "--eval-only", "--env-id", env_id])
    with pytest.raises(SystemExit, match=r"sizes \[2, 2\], not \[1, 1\]"):
        pearl.main(["--run-dir", "run", "--eval-only", "--env-id", "fuse"])
    same, other = map(json.loads, Path("run/evaluations.jsonl").read_text().splitlines())
    assert same["eval/episodic_return"] == score < 0 <= other["eval/episodic_return"]
    assert other["env_id"] == "sparse-point-robot"


@pytest.mark.parametrize("flags", ["", "--recurrent --next-obs-in-context --prior-episodes 2"])
def test_a_loaded_policy_scores_what_an_evaluation_scores(flags, monkeypatch):
    test_tasks = trained(f"--run-dir run --learning-rate 0.03 {flags}", steps=400)[1].test_tasks
    score, generator = metrics("run")[-1], torch.get_rng_state()
    monkeypatch.setattr(pearl, "FAMILIES", {})
    policies, env = [pearl.load_policy("run") for _ in range(4)], pearl.PointRobot()
    args = policies[0].args
    tasks, rng = np.tile(test_tasks, (2, 1)), np.random.default_rng([args.seed, pearl.EVAL_STREAM])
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
    with pytest.raises(UserError, match=r"policy\.reset"):
        policy([0, 0])
    policy.reset()
    action = policy([0.3, 0.7])
    np.testing.assert_allclose(names["actor"].module()(*policy.inputs)[0], action, atol=1e-7)
    for arguments, cause in (([[0, 0]], "reward"), ([[0, 0, 0], 1], "size 2"), ([[0, np.nan], 1], "finite obs")):
        with pytest.raises(UserError, match=cause):
            policy(*arguments)
    with pytest.raises(UserError, match="end_episode"):
        policy.reset()


# ---- Settings and families ----


def test_the_paper_preset_has_the_published_steps():
    starts_and_iterations = [(16, 2), (16, 10), (4, 10), (200, 5), (4, 5), (300, 5), (200, 5), (80, 5), (80, 5)]
    for env_id, (start, iteration) in zip(pearl.FAMILIES, starts_and_iterations, strict=False):
        args = settings(pearl, f"--preset paper --env-id {env_id}")
        assert args.initial_steps * (args.num_train_tasks if pearl.FAMILIES[env_id].held_out else 2) == 1000 * start
        assert args.tasks_per_iteration * pearl.steps_per_visit(args) == 1000 * iteration
        assert args.total_timesteps == 1000 * (start + 500 * iteration)


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_only_the_fast_preset_keeps_the_contexts_of_ant_goal(preset):
    assert settings(pearl, f"--preset {preset} --env-id ant-goal").clear_context == (preset == "paper")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--prior-steps 0", "would stay empty"),
        ("--prior-steps 0 --extra-steps 0 --no-clear-context", "no steps"),
        ("--trial-steps 10", "before it adapts"),
        ("--target-return nan", "--target-return"),
        ("--env-id side --capture-video", "draws no frames"),
        ("--total-timesteps 1e13 --buffer-size 1e12", "--buffer-size"),
        ("--data-dir nowhere", "not a folder"),
    ],
)
def test_bad_settings_are_named_and_leave_nothing(flags, cause):
    with pytest.raises(UserError, match=cause):
        train(flags)
    assert not list(Path().iterdir())


def test_the_family_in_the_docs_trains_in_a_copy():
    family = re.findall(r"`windy_point.py`:\s+```python\n(.*?)```", (ROOT / "docs/tasks.md").read_text(), re.DOTALL)[0]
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
    with pytest.raises(UserError, match=cause):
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
    with pytest.raises(UserError, match=r"for N = 2 .*\(2, 2\)"):
        train("--env-id fuse")


class Careless(pearl.PointRobot):
    """The point robot, which overwrites all that it is given, and returns tensors."""

    def reset(self, tasks, rng):
        obs = super().reset(tasks.copy(), rng)
        tasks *= 0
        return torch.tensor(obs)

    def step(self, action, live):
        parts = super().step(action, live)
        action *= 0.1
        live &= False
        return tuple(torch.tensor(part, requires_grad=part.dtype.kind == "f") for part in parts)

    def dense_reward(self, reward):
        dense_reward = torch.tensor(reward)
        reward += 5
        return dense_reward


def test_a_family_that_changes_arrays_in_place_or_returns_tensors_gives_the_same_run(monkeypatch):
    train("--run-dir careful")
    monkeypatch.setitem(pearl.FAMILIES, "point-robot", Careless)
    train("--run-dir careless")
    assert_same_run("careful", "careless")


@pytest.mark.parametrize(("part", "name", "value"), [(0, "observation", np.inf), (1, "reward", np.nan)])
@pytest.mark.parametrize("task", [5, 14], ids=["training", "evaluation"])
def test_a_value_that_is_not_finite_stops_the_run_at_its_step(monkeypatch, part, name, value, task):
    def spoiled(env, action, live, step=Fuse.step):
        assert not (task in env.lengths and env.count.max() == 2), "it went on"
        parts = [array.copy() for array in step(env, action, live)]
        parts[part][(env.lengths == task) & (env.count[:, 0] == 2)] = value
        return parts

    monkeypatch.setattr(Fuse, "step", spoiled)
    with pytest.raises(UserError, match=rf"the {name} from Fuse is not finite at step 2 .* task \[{task}\.\]"):
        train("--env-id fuse --run-dir run")
    assert not any("eval/episodic_return" in line for line in metrics("run"))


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


def test_offline_training_reports_both_contexts_and_resumes_only_on_the_same_data(exported):
    score = train(f"--data-dir {exported} --bc-weight 1 --run-dir run")
    assert score["eval/train_return_stored_context"] != score["eval/train_return_own_context"]
    assert metrics("run")[0].keys() & {"charts/updates", "charts/episodic_return"} == {"charts/updates"}
    assert not Path("run/replay").exists()
    train(f"--data-dir {shutil.copytree(exported, 'moved')} --bc-weight 1 --run-dir halves", steps=200)
    assert train(f"--data-dir {exported} --run-dir halves") == score
    rewrite(exported / "task-003.npz", reward=lambda x: x + 1)
    for run_dir, steps in (("run", 600), ("run", 400), ("online", 600)):
        with pytest.raises(UserError, match="have changed"):
            train(f"--data-dir {exported} --run-dir {run_dir}", steps)


def test_exported_buffers_read_back_whole_and_batches_leave_out_the_context(exported):
    _, online, replay, _ = trained(steps=400)
    plain = dict.fromkeys(["env_id", "dense_reward"]) | dict(reward=np.ravel, terminated=lambda x: x.ravel() > 0)
    rewrite(exported / "task-003.npz", **plain, obs=np.float64)
    agent, offline, *data = trained(f"--data-dir {exported} --meta-batch 50")
    np.testing.assert_array_equal(offline.train_tasks, online.train_tasks)
    assert all(data[0].of_task(task).equal(replay.of_task(task)) for task in range(10))
    context, batch = agent.sample(*data)
    rows = torch.cat(batch, 1).unflatten(0, (50, -1))
    assert not (rows[:, :, None] == context[:, None]).all(-1).any()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--clear-context", [18, 10, 2, 6]),
        ("--posterior-steps 5", [18, 10, 2, 6]),
        ("--prior-steps 0", [18, 10, 2, 6]),
        ("--prior-episodes 1", [18, 15, 17, 16]),
        ("--prior-episodes 2", [18, 10, 17, 11]),
        ("--recurrent", [18, 19, 0, 1]),
        ("--data-dir d", [18, 19, 0, 1]),
        ("--data-dir d --no-consecutive-context", [18, 10, 2, 6]),
    ],
)
def test_a_context_is_scattered_or_from_a_trials_few_prior_episodes_or_consecutive(flags, expected):
    agent = pearl.Agent(2, 2, debug(f"--no-clear-context --horizon 5 {flags}"), CPU)
    buffers = trained()[2]  # 20 rows a task
    slots = agent.context_slots(buffers, torch.tensor([0]), torch.tensor([[0.91, 0.51, 0.11, 0.31]]))
    assert slots.tolist() == [expected]


def test_a_bad_file_is_named_with_its_cause(exported):
    path, test_task = exported / "task-003.npz", pearl.make_env(debug()).test_tasks[0]
    whole = path.read_bytes()
    for cause, changes in {
        "003.npz has no next_obs": dict(next_obs=None),
        "003.npz.*named task": dict(task=None),
        "003.npz.*not finite": dict(reward=lambda x: x * np.nan),
        "003.npz.*rows of reward": dict(reward=lambda x: x[1:]),
        "003.npz.*1 values of obs": dict(obs=lambda x: x[:, :1]),
        "003.npz.*outside -1 to 1": dict(action=lambda x: 9 * x),
        "003.npz.*use --env-id ant-dir": dict(env_id=lambda _: "ant-dir"),
        "003.npz.*lower --context-size": dict.fromkeys(Transitions._fields, lambda x: x[:8]),
        "003.npz is damaged": dict(task=lambda x: x.astype(object)),
        "003.npz are not in the order of play": dict.fromkeys(Transitions._fields, lambda x: x[::-1]),
        "also a training task": dict(task=lambda _: test_task.astype(np.float32)),
    }.items():
        path.write_bytes(whole)
        rewrite(path, **changes)
        with pytest.raises(UserError, match=cause):
            train(f"--data-dir {exported} --run-dir run")
    assert not Path("run").exists()


def test_by_default_all_of_a_long_file_is_used(exported, monkeypatch):
    monkeypatch.setitem(pearl.PRESETS, "debug", pearl.PRESETS["debug"] | dict(buffer_size=15))
    lengths = [len(np.load(path)["reward"]) for path in sorted(exported.iterdir())]
    assert max(lengths) > min(lengths) > 15
    assert trained(f"--data-dir {exported}")[2].sizes.tolist() == lengths
    assert trained(f"--data-dir {exported} --buffer-size 12")[2].sizes.max() == 12


def test_buffers_of_the_walker_go_only_with_the_physics_that_made_them():
    walker = "--env-id walker-rand-params --num-train-tasks 1"
    train(f"{walker} --export-buffers --run-dir run", steps=1)
    pearl.make_env(debug(f"{walker} --data-dir run/buffers"))
    with pytest.raises(UserError, match="drop --old-physics"):
        pearl.make_env(debug(f"{walker} --data-dir run/buffers --old-physics"))
    rewrite(Path("run/buffers/task-000.npz"), old_physics=None)  # as the first releases wrote it
    pearl.make_env(debug(f"{walker} --data-dir run/buffers --old-physics"))
    with pytest.raises(UserError, match="add --old-physics"):
        pearl.make_env(debug(f"{walker} --data-dir run/buffers"))


def test_exporting_without_the_replay_is_refused_and_loses_nothing():
    train("--run-dir run")
    shutil.rmtree("run/replay")
    before = contents("run")
    with pytest.raises(SystemExit, match="run/replay"):
        pearl.main(["--run-dir", "run", "--export-buffers"])
    assert contents("run") == before


# ---- Earlier formats ----


@pytest.mark.parametrize(("env_id", "is_old"), [("hopper-rand-params", True), ("own:Walker", True), ("ant-dir", False)])
def test_an_upgraded_run_keeps_its_physics(env_id, is_old):
    shutil.unpack_archive(ROOT / "tests/old_runs/pearl-2-between.zip")
    record = Path("run/args.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | dict(env_id=env_id)))
    assert Pearl(Path("run")).args.old_physics == is_old


def test_a_run_that_stopped_while_collecting_keeps_its_rows_and_gets_those_that_it_owed():
    shutil.unpack_archive(ROOT / "tests/old_runs/pearl-1-mid_phases.zip")
    old, chunks = checkpoint("run"), contents("run/replay")
    shutil.copy("run/checkpoint.pt", "lone.pt")
    shutil.rmtree(shutil.copytree("run", "slim") / Path("replay"))
    with pytest.raises(SystemExit, match=r"^error: lone.pt: .*run directory"):
        migrate(["lone.pt", "run", "slim"])
    new = checkpoint("run")
    assert chunks.items() < contents("run/replay").items()
    assert (old["step"], new["step"], sum(new["stores"]["replay/transitions"]["added"])) == (450, 700, 700)
    assert new["attributes"]["actor_optimizer"]["state"][0]["exp_avg"].equal(old["optimizers"][1]["tensors"][1])
    pearl.main(["--run-dir", "slim", "--eval-only"])
    shutil.copytree("run/replay", "slim/replay")
    with pytest.raises(SystemExit, match=r"No such file.*slim/replay"):  # its collection is unfinished
        pearl.main(["--run-dir", "slim"])
