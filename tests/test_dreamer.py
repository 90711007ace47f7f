import copy
import json
import math
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import probes
import pytest
import torch
from edits import edited_copy, load
from layouts import LAYOUTS, save, trajectory
from moviepy import VideoFileClip
from runs import ROOT, assert_same_run, checkpoint, finish, metrics, stopped_at
from torch.distributions import Categorical, Normal, kl_divergence

import dreamer
from common import replay as replay_module
from common.episodes import write_episode
from dreamer import Agent, Episode, Shapes, UserError, make_args, make_env, parse_flags, train

CONV = "--encoder-type pixel --image-net conv --frame-stack 2 --random-shift 2"
EVERY_KIND = [("", False), (CONV, False), ("--encoder-type pixel --latent-type gaussian --no-replay-context", True)]
SHORT = "--learning-starts 20 --total-timesteps 80"  # for environments with no action repeat
PUCK = f"--env-id user_envs:Puck-v0 {SHORT} --env-kwargs"
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def settings(command):
    return make_args(**parse_flags(command.split()))


def debug(command="", run_dir="run"):
    return train(settings(f"--preset debug --device cpu --run-dir {run_dir} {command}"))


def agent_and_replay(command="", discrete=False, device="cpu"):
    args = settings(f"--preset debug {command}")
    rows = trajectory(20, args.encoder_type == "pixel", terminal=True)
    agent = Agent(Shapes(rows.obs.shape[1:], 2, discrete), args, torch.device(device))
    replay = dreamer.make_replay(args, agent, 40, "")
    for _ in range(2):
        replay.extend(*rows)
    return agent, replay


def differing_parts(weights, others):
    return {name.split(".")[0] for name in weights if not weights[name].equal(others[name])}


# ---- Command line and environments ----


def test_the_paper_preset_makes_250_updates_in_1000_steps_and_says_so(capsys):
    args = settings("--preset paper --domain-name walker")
    assert (args.learning_rate, args.warmup, args.imagination_horizon, args.reconstruction_weight) == (
        4e-5,
        1000,
        15,
        1,
    )
    assert (args.batch_size, args.batch_length, args.frame_stack, args.random_shift) == (16, 64, 1, 0)
    dreamer.make_agent(args, Shapes((24,), 6, False), torch.device("meta"))
    assert "0.25 updates per environment step" in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["", "--domain-name walker", "--env-id CartPole-v1", "--action-repeat 2"])
def test_the_fast_preset_updates_every_12_environment_steps_on_any_task(flags):
    args = settings(flags)
    assert args.action_repeat / dreamer.updates_per_step(args) == pytest.approx(12)
    assert settings(f"{flags} --train-ratio 3").train_ratio == 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--deter-dim 12", "multiple of 8"),
        ("--bins 8", "--bins"),
        ("--gamma 1.5", "--gamma"),
        ("--batch-length 1", "--batch-length"),
        ("--imagination-horizon 1e12", "--imagination-horizon"),
        ("--buffer-size 3", "--buffer-size"),
        ("--buffer-size 1e13", "GB free"),
        (f"{CONV} --image-size 20", "multiple of 16"),
        ("--domain-name walker --task-name fly", "walker-stand"),
        ("--env-id none", "--data-dir"),
        ("--env-id a:b:c", "needs the module a:b"),
        ("--sensors smell", "no sensor 'smell'"),
        ("--data-dir nowhere", "nowhere is not a folder"),
        ("--freeze actor", "--init-from"),
        ("--init-from a --reset brain", "no part 'brain'"),
        ("--init-from a --freeze world_model,actor,critic", "nothing to learn"),
        ("--init-from nowhere", "no checkpoint at nowhere"),
    ],
)
def test_impossible_settings_are_named_before_anything_is_written(flags, cause):
    with pytest.raises(UserError, match=cause):
        debug(flags)
    assert not list(Path().iterdir())


def test_state_mode_needs_no_gl():
    status, output = finish(ROOT / "dreamer.py", "--preset", "debug", MUJOCO_GL="disable")
    assert status == 0, output


@pytest.mark.parametrize(
    "flags",
    [
        f"{CONV} --total-timesteps 520",
        f"--env-id CartPole-v1 --encoder-type pixel {SHORT}",
        f"--env-id Acrobot-v1 --latent-type gaussian --precision bfloat16 {SHORT}",
    ],
)
def test_other_spaces_train_every_part_and_make_three_videos(flags):
    debug(f"{flags} --capture-video --keep-every 8 --num-eval-episodes 2")
    changed = differing_parts(checkpoint("run")["agent"], checkpoint("run", "snapshots/8.pt")["agent"])
    assert changed | {"scaler"} == dreamer.modules_of("world_model,actor,critic")
    step = checkpoint("run")["step"]
    for name in ("best", "worst", "open-loop"):
        with VideoFileClip(f"run/videos/{step}-{name}.mp4") as clip:
            assert clip.get_frame(0).std() > 5


@pytest.mark.parametrize(
    ("flags", "images", "vectors"),
    [
        (PUCK + ' {"sees":"camera","form":"floats"}', ["observation"], []),
        (PUCK + ' {"sees":"robot"} --sensors arm.joints', [], ["arm.joints"]),
        (PUCK + ' {"sees":"robot"} --sensors arm.joints --encoder-type pixel', ["head", "wrist"], ["arm.joints"]),
        (PUCK + ' {"sees":"robot"} --obs-keys arm.joints', [], ["arm.joints"]),
        (PUCK + ' {"sees":"camera"} --encoder-type state', [], ["observation"]),
        ("--env-id MiniGrid-Empty-Random-6x6-v0", [], ["direction", "image"]),
        ("--env-id ale_py:ALE/Pong-v5", ["observation"], []),
        ("--domain-name walker", [], ["orientations", "height", "velocity"]),
        ("--encoder-type pixel --sensors velocity,position", ["render"], ["velocity", "position"]),
    ],
)
def test_what_is_seen_follows_from_the_observation_and_the_flags(flags, images, vectors):
    with make_env(settings(flags)) as env:
        assert (env.images, env.vectors) == (images, vectors)


def test_a_run_from_before_obs_keys_still_ignores_its_sensors_beside_frames():
    stored = vars(settings("--encoder-type pixel --sensors velocity"))
    Path("args.json").write_text(json.dumps({name: stored[name] for name in stored if name != "obs_keys"}))
    assert make_env(settings("--run-dir .")).vectors == make_env(settings("--init-from .")).vectors == []
    assert make_env(settings("--init-from . --sensors velocity")).vectors == ["velocity"]


def test_each_combination_of_actions_is_one_choice_unless_there_are_too_many():
    env = dreamer.OneHotActions(probes.Dot(), gym.spaces.MultiDiscrete([[2, 3]], start=[[-1, 4]]))
    assert [env.action(choice).tolist() for choice in np.eye(6)] == [[[a, b]] for a in (-1, 0) for b in (4, 5, 6)]
    with pytest.raises(UserError, match="18,446,744,073,709,551,616 combinations"):
        dreamer.OneHotActions(probes.Dot(), gym.spaces.MultiBinary(64))


@pytest.mark.parametrize("image_net", ["mlp", "conv"])
def test_frames_and_joints_both_train_the_encoder_and_the_decoder(image_net):
    flags = f"--image-net {image_net} --frame-stack 2 --random-shift 2 --keep-every 8 --total-timesteps 40"
    debug(PUCK + ' {"sees":"robot"} --capture-video ' + flags)
    first, last = checkpoint("run", "snapshots/8.pt")["agent"], checkpoint("run")["agent"]
    names = [name for name in first if name.startswith(("encoder", "decoder"))]
    assert {name.split(".")[1] for name in names} == {"frame_net", "vector_net"}
    assert [name for name in names if first[name].equal(last[name])] == []


def test_a_gaussian_policy_with_no_simulator_keeps_dm_controls_order_of_sensors():
    flags = '--domain-name walker --latent-type gaussian --env-kwargs {"time_limit":0.5} --total-timesteps 8'
    score, policy = debug(flags), dreamer.load_policy("run")
    env, seed, total = dreamer.user_env(policy.args), dreamer.evaluation_seed(policy.args, 0), 0
    obs, done = env.reset(seed=seed)[0], False
    policy.reset(seed)
    while not done:
        obs, reward, _, done, _ = env.step(policy(obs))
        total += reward
    assert total == pytest.approx(score["eval/episodic_return"], rel=1e-9)


# ---- Networks ----


@pytest.mark.parametrize(
    ("flags", "obs", "count"),
    [
        ("--size 1M", (24,), 640_867),
        ("--size 1M --encoder-type pixel", (3, 64, 64), 686_846),
        ("--preset paper", (24,), 9_738_019),
        ("--preset paper --encoder-type pixel", (3, 64, 64), 10_494_158),
    ],
)
def test_walker_has_the_published_parameter_counts(flags, obs, count):
    args = settings(f"--domain-name walker {flags}")
    with make_env(args) as env:
        assert dreamer.shapes_of(env) == (shapes := Shapes(obs, 6, False))
    assert sum(p.numel() for p in Agent(shapes, args, torch.device("cpu")).parameters() if p.requires_grad) == count


@pytest.mark.parametrize(("flags", "alike"), [("", True), ("--no-standardise", False), ("--preset paper", False)])
def test_a_state_is_read_alike_in_any_units_and_a_constant_stays_finite(flags, alike):
    states = torch.randn(50, 1, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor([1.0, 0.1, 0.0])
    scaled = []
    for seen in (states, 1000 * states + 7):
        scaler = dreamer.Scaler((3,), settings(flags))
        scaler.fit(seen[:, -1])
        scaled.append(scaler(seen))
    assert torch.allclose(*scaled, atol=1e-4) == alike


@pytest.mark.parametrize("encoder", ["pixel", "state"])
def test_standardising_is_called_idle_only_from_pixels(encoder, capsys):
    settings(f"--encoder-type {encoder} --standardise")
    assert ("--standardise: no effect" in capsys.readouterr().out) == (encoder == "pixel")


def test_first_weights_are_truncated_at_two_deviations():
    weight = dreamer.linear(400, 400).weight
    assert weight.std().item() == pytest.approx(1 / 20, rel=0.01)
    assert weight.abs().max().item() == pytest.approx(2 * 1.1368 / 20, rel=0.001)


def test_the_gru_matches_a_block_by_block_calculation():
    rssm = agent_and_replay("--no-layer-norm")[0].rssm
    h, z, action = torch.randn(16), torch.randn(rssm.sizes[1]), torch.randn(16)
    joined, own, gates = torch.cat([rssm.from_h(h), rssm.from_z(z), action]), rssm.own_block, rssm.gates
    hidden = torch.cat(
        [
            torch.cat([part, joined]) @ torch.cat([own.weight[i], shared])
            for i, (part, shared) in enumerate(zip(h.chunk(8), rssm.all_blocks.chunk(8, 1), strict=True))
        ]
    )
    hidden, expected = torch.nn.functional.silu(hidden / (hidden.square().mean() + 1e-4).sqrt()), []
    for i in range(8):
        reset, candidate, update = (hidden.chunk(8)[i] @ gates.weight[i]).chunk(3)
        update = (update - 1).sigmoid()
        expected.append(update * (reset.sigmoid() * candidate).tanh() + (1 - update) * h.chunk(8)[i])
    torch.testing.assert_close(rssm.advance(h[None], z[None], action[None])[0], torch.cat(expected))


def test_nothing_before_a_reset_changes_anything_after_it():
    agent, is_first = agent_and_replay()[0], torch.arange(6)[:, None] == 3
    embeds, actions, states = torch.randn(6, 1, 16), torch.rand(6, 1, 2), []
    for _ in range(2):
        embeds[:3], actions[:4], start = torch.randn(3, 1, 16), torch.rand(4, 1, 2), torch.randn(1, agent.state_dim)
        states.append(agent.rssm.observe(start, embeds, actions, is_first, torch.Generator().manual_seed(0))[0])
    assert (states[0] == states[1]).all(-1).flatten().tolist() == [False] * 3 + [True] * 3


def test_latents_match_torch_distributions():
    args = settings("--latents 3 --classes 4")
    latent, logits = dreamer.Categorical(args), torch.randn(2, 12, requires_grad=True)
    p, q = latent(3 * logits)
    torch.testing.assert_close(latent.kl(p, q), kl_divergence(Categorical(p.T), Categorical(q.T)).sum())
    samples = latent.sample(p.expand(20_000, 4, 3))
    torch.testing.assert_close(samples.mean(0), p.flatten(), atol=0.015, rtol=0)
    assert samples.unique().tolist() == [0, 1]
    torch.testing.assert_close(*(torch.autograd.grad(x, logits, retain_graph=True) for x in (samples[0, 0], p[0, 0])))
    assert latent(1e4 * logits).min().item() == pytest.approx(0.01 / 4)
    p, q = (latent := dreamer.Gaussian(args))(torch.randn(2, 6))
    torch.testing.assert_close(latent.kl(p, q), kl_divergence(Normal(*p), Normal(*q)).sum())


def test_actors_match_torch_distributions():
    args, states = settings("--preset debug"), torch.randn(1, 4).expand(20_000, 4)
    actor = dreamer.GaussianActor(4, 3, args)
    actions, normal = actor.act(states), Normal(*actor(states))
    expected = normal.log_prob(actions).sum(-1), normal.entropy().sum(-1)
    torch.testing.assert_close(actor.log_prob_and_entropy(states, actions), expected)
    assert actions.std().item() == pytest.approx(0.1 + 0.9 / (1 + math.exp(-2)), abs=0.01)
    actor = dreamer.CategoricalActor(4, 3, args)
    actor.net[-1].bias.data = torch.tensor([1.0, 0, -1])
    actions, choice = actor.act(states), Categorical(logits=actor.net(states))
    expected = choice.log_prob(actions.argmax(-1)), choice.entropy()
    torch.testing.assert_close(actor.log_prob_and_entropy(states, actions), expected)
    torch.testing.assert_close(actions.mean(0), choice.probs[0], atol=0.015, rtol=0)


@pytest.mark.parametrize("value", [0, 0.3, -7, 1e6])
def test_two_hot_starts_at_exactly_zero_and_keeps_a_value(value):
    head, log_probs = dreamer.TwoHot(4, 1, settings("--size 1M")), torch.zeros(255, requires_grad=True)
    assert head.mean(head(torch.randn(5, 4))).tolist() == [0] * 5
    assert head.bins[-1].item() == pytest.approx(math.expm1(20))
    (target,) = torch.autograd.grad(-head.loss(log_probs, torch.tensor(float(value))), log_probs)
    assert target.count_nonzero() <= 2
    assert head.mean(target.log()).item() == pytest.approx(value, rel=1e-5, abs=1e-7)


def test_a_shift_moves_a_sequence_as_a_whole():
    obs = torch.zeros(3, 400, 2, 3, 9, 9)
    obs[..., 4, 4] = 1
    shifted = dreamer.random_shift(obs, 2)
    assert shifted.equal(shifted[:1, :, :1, :1].expand_as(obs))
    assert shifted.amax((0, 1, 2, 3)).equal(torch.nn.functional.pad(torch.ones(5, 5), [2] * 4))


# ---- Losses and optimiser ----


def test_a_three_step_return_matches_a_hand_calculation():
    reward, discount, value = torch.tensor([[9, 1, 2, 3], [9, 0.5, 0.5, 0.25], [9, 10, 20, 40]])
    returns = dreamer.lambda_returns(reward, discount, value, torch.full((4,), 0.75))
    last = 3 + 0.25 * 40
    middle = 2 + 0.5 * (0.25 * 20 + 0.75 * last)
    assert returns.tolist() == [1 + 0.5 * (0.25 * 10 + 0.75 * middle), middle, last]


def test_returns_are_scaled_by_slow_percentiles_but_never_up():
    scale, returns = dreamer.ReturnRange(), 50 * torch.randn(7, 11)
    assert scale(returns / 100) == 1
    for _ in range(100):
        found = scale(returns)
    assert found.item() == pytest.approx((1 - 0.99**100) * np.ptp(np.percentile(returns, [5, 95])), rel=1e-3)


def test_the_optimiser_clips_then_normalises_then_applies_momentum():
    weights = [torch.nn.Parameter(start) for start in (torch.randn(3, 2), torch.zeros(4))]
    optimizer, expected = (
        dreamer.LaProp(weights, rates := [0.1, 0.05], warmup=2),
        [w.detach().double() for w in weights],
    )
    squares, momenta = [0, 0], [0, 0]
    for step in range(1, 6):
        gradients = [0.1 * step**2 * torch.randn_like(weight) for weight in weights]
        optimizer.step(gradients)
        for i, gradient in enumerate(gradients):
            gradient = gradient.double() * min(1, 0.3 * max(1e-3, expected[i].norm()) / gradient.norm())
            squares[i] = 0.999 * squares[i] + 0.001 * gradient**2
            momenta[i] = 0.9 * momenta[i] + 0.1 * gradient / (squares[i] / (1 - 0.999**step)).sqrt()
            expected[i] -= rates[i] * min(1, (step - 1) / 2) * momenta[i] / (1 - 0.9**step)
    torch.testing.assert_close([weight.double() for weight in weights], expected, atol=1e-4, rtol=0)


def test_a_scheduler_sets_the_optimisers_rates():
    optimizer = dreamer.LaProp([weight := torch.nn.Parameter(torch.ones(1))], [0.1], warmup=0)
    torch.optim.lr_scheduler.ConstantLR(optimizer, factor=0.5)
    optimizer.step([torch.ones(1)])
    assert weight.item() == pytest.approx(0.95, abs=1e-4)


@pytest.mark.parametrize(
    ("term", "reached"),
    [
        ("reconstruction", {"encoder", "rssm", "decoder"}),
        ("reward", {"encoder", "rssm", "reward_head"}),
        ("continuation", {"encoder", "rssm", "continue_head"}),
        ("actor", {"actor"}),
        ("critic", {"critic"}),
        ("replay_critic", {"encoder", "rssm", "critic"}),
    ],
)
def test_each_loss_reaches_its_own_parts(term, reached):
    agent, replay = agent_and_replay()
    for head in (agent.reward_head, agent.critic):
        head.net[-1].weight.data.normal_(std=0.01)
    terms, states = agent.world_model_losses(batch := replay.sample(4))
    (terms | agent.behaviour_losses(batch, states))[term].backward()
    assert {name.split(".")[0] for name, p in agent.named_parameters() if p.grad is not None} == reached


@pytest.mark.parametrize(("term", "trains_prior"), [("dynamics", True), ("representation", False)])
def test_the_kl_terms_pull_one_side_each_and_only_above_the_free_nats(term, trains_prior):
    for free_nats in (0, 100):
        agent, replay = agent_and_replay(f"--free-nats {free_nats}")
        (loss := agent.world_model_losses(replay.sample(4))[0][term]).backward()
        prior_gradient = agent.rssm.prior_net[-1].weight.grad
        assert (prior_gradient is not None and prior_gradient.any()) == (trains_prior and not free_nats)
    assert loss == 100


def test_the_slow_critic_moves_two_percent():
    agent, replay = agent_and_replay("--warmup 0")
    before = copy.deepcopy(agent.slow_critic.net[-1].bias)
    agent.update(replay, agent.make_optimizer())
    bias = agent.critic.net[-1].bias
    assert bias.any()
    torch.testing.assert_close(agent.slow_critic.net[-1].bias, 0.98 * before + 0.02 * bias)


# ---- Learning ----

PROBE = "--learning-starts 100 --learning-rate 1e-2 --actor-rate 0.1 --batch-size 16 --batch-length 8 --train-ratio 64"
PROBE += " --deter-dim 32 --bins 31 --free-nats 0 --eval-every 1e4"


@pytest.mark.parametrize(("env_id", "recurrent"), [("Cue-v0", True), ("DiscreteCue-v0", True), ("Cue-v0", False)])
def test_a_hidden_cue_is_used_only_with_recurrence(env_id, recurrent, monkeypatch):
    if not recurrent:
        advance = dreamer.RSSM.advance
        monkeypatch.setattr(dreamer.RSSM, "advance", lambda rssm, h, z, action: advance(rssm, 0 * h, 0 * z, action))
    # At the probes' usual rate, a run in four never finds the cue, and rounding decides which.
    flags = "--learning-rate 5e-3 --actor-rate 0.3 --total-timesteps 1400 --num-eval-episodes 60"
    score = debug(f"--env-id {env_id} {PROBE} {flags}")["eval/episodic_return"]
    assert score > 0.7 if recurrent else score < 0.4


@pytest.mark.parametrize(("env_id", "value"), [("TimeLimit-v0", 2), ("Terminal-v0", 1)])
def test_time_limits_bootstrap_and_terminals_do_not(env_id, value):
    debug(command := f"--env-id {env_id} {PROBE} --gamma 0.5 --total-timesteps 500")
    args = settings(f"--preset debug {command}")
    episode = Episode(env := make_env(args), (0,))
    agent = Agent(dreamer.shapes_of(env), args, torch.device("cpu"))
    agent.load_state_dict(checkpoint("run")["agent"])
    for _ in range(3):
        episode.step(agent.act(episode))
    assert agent.critic.mean(agent.critic(episode.latent)).item() == pytest.approx(value, abs=0.3)


# ---- Stored episodes and other runs' weights ----


def test_saved_episodes_train_offline_with_no_step_in_the_environment(monkeypatch):
    debug(f"--env-id DiscreteCue-v0 {SHORT} --save-episodes all", "online")
    assert [len(list(Path("online/episodes", kind).iterdir())) for kind in ("train", "eval")] == [26, 1]
    steps, step = [], probes.Cue.step
    monkeypatch.setattr(probes.Cue, "step", lambda env, action: steps.append(action) or step(env, action))
    assert debug(f"--data-dir online {SHORT}")
    assert len(steps) == 1 + 3  # the check of the environment, and the one evaluation episode
    assert checkpoint("run")["updates"] == checkpoint("online")["updates"] > 0


def test_saved_episodes_bring_their_environments_arguments_and_keys(capsys):
    own = '{"sees":"robot"} --obs-keys wrist --max-episode-steps 5 --action-repeat 3'
    debug(f"{PUCK} {own} --total-timesteps 20 --save-episodes train", "online")
    debug("--data-dir online --total-timesteps 3")
    assert "data: 4 files, 8 agent steps" in capsys.readouterr().out
    with pytest.raises(UserError, match="env_id"):
        dreamer.load_policy("run")
    args = dreamer.load_policy("run", env_id="user_envs:Puck-v0").args
    assert (args.env_kwargs, args.obs_keys, args.max_episode_steps) == ('{"sees":"robot"}', "wrist", 5)
    assert args.action_repeat == 3
    assert settings("--data-dir online --env-id Cue-v0").env_kwargs == "{}"


def test_episodes_of_frames_with_joints_are_not_saved():
    with pytest.raises(UserError, match="drop --save-episodes"):
        debug(PUCK + ' {"sees":"robot"} --save-episodes eval')
    assert not Path("run").exists()


def test_stored_sensors_go_beside_stored_frames_unless_the_run_that_saved_them_ignored_them():
    rows, height = trajectory(12), torch.randn(12, 1)
    save(Path("data/a.npz"), image=rows.obs.permute(0, 2, 3, 1), height=height, action=rows.action, reward=rows.reward)
    write_episode(Path("old/a.npz"), rows, dict(sensors="height"))
    commands = ("--preset debug --data-dir data --sensors height", "--preset debug --data-dir old")
    both, old = (dreamer.load_data(settings(each), None, torch.device("cpu"))[1].columns["obs"] for each in commands)
    torch.testing.assert_close(dreamer.split(both[None], 16), (rows.obs[None], height[None]), rtol=0, atol=0)
    assert old.equal(rows.obs)


def test_offline_replay_holds_what_the_online_replay_held():
    debug(f"{CONV} --total-timesteps 1000 --learning-starts 990 --save-episodes train", "online")
    args = settings("--preset debug --data-dir online --frame-stack 2")
    assert (args.env_id, args.encoder_type, args.action_repeat) == ("dm_control/cartpole-swingup-v0", "pixel", 8)
    agent, offline, _ = dreamer.load_data(args, None, torch.device("cpu"))
    online = dreamer.make_replay(args, agent, 200, "")
    online.load(Path("online/replay"), checkpoint("online")["replay files"])
    torch.testing.assert_close(*(replay.windows(torch.arange(121)) for replay in (online, offline)), rtol=0, atol=0)


@pytest.mark.parametrize(("layout", "pixels"), [("GenRL", True), ("DreamerV3", False)])
def test_foreign_data_trains_with_no_simulator_and_resumes(layout, pixels, monkeypatch, capsys):
    monkeypatch.delattr(dreamer, "make_env")
    LAYOUTS[layout][0](Path("data"), [trajectory(12, pixels), trajectory(4, pixels)])
    for run_dir, budget in (("run", 440), ("run", 600), ("unbroken", 600)):
        assert debug(f"--data-dir data --total-timesteps {budget} --eval-every 440 --capture-video", run_dir) == {}
    assert_same_run("run", "unbroken")
    assert "not evaluated" in capsys.readouterr().out
    assert Path("run/videos/600-open-loop.mp4").exists()
    assert not Path("run/replay").exists()
    debug(f"--data-dir {Path('data').rename('moved')} --total-timesteps 640")
    min(Path("moved").iterdir()).unlink()
    debug()
    assert "already finished at step 640" in capsys.readouterr().out
    with pytest.raises(UserError, match="the episodes in moved have changed"):
        debug("--total-timesteps 800")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--domain-name cartpole", "action_dim=2.*action_dim=1"),
        ("--encoder-type pixel", "no frames"),
        ("--batch-length 50", "too few"),
        ("--save-episodes eval --run-dir data/run", "outside --data-dir"),
    ],
)
def test_data_that_does_not_fit_is_refused(flags, cause):
    LAYOUTS["ours"][0](Path("data"), [trajectory(12, pixels=False)])
    with pytest.raises(UserError, match=cause):
        debug(f"--data-dir data {flags}")
    assert not Path("run").exists()


def test_data_larger_than_memory_is_refused_and_can_be_capped(monkeypatch):
    LAYOUTS["ours"][0](Path("data"), [trajectory(12)] * 3)
    monkeypatch.setattr(replay_module, "free_bytes", lambda device: 30 * 3 * 16 * 16)
    with pytest.raises(UserError, match="--data-limit"):
        debug("--data-dir data")
    assert dreamer.load_data(settings("--preset debug --data-dir data --data-limit 30"), None, torch.device("cpu"))


def test_an_environment_that_is_named_later_keeps_the_order_of_the_sensors():
    sensors = dict(orientations=np.ones((12, 14)), height=np.ones(12), velocity=np.ones((12, 9)))
    save(Path("data/a.npz"), action=np.full((12, 6), 0.5), reward=np.ones(12), **sensors)
    debug("--data-dir data --total-timesteps 20")
    episode = Episode(env := make_env(settings("--run-dir run --eval-only --domain-name walker")), (0,))
    assert episode.frames[0][0] == pytest.approx(env.get_wrapper_attr("physics").torso_height())


@pytest.mark.parametrize("env_id", ["NotInstalled-v0", "colorsys:Cue-v0"])
def test_our_data_names_only_a_registered_environment(env_id):
    write_episode(Path("data/a.npz"), trajectory(12), dict(env_id=env_id, action_repeat=3))
    args = settings("--data-dir data")
    assert (args.env_id, args.action_repeat) == ("none", 3)


def test_rewards_are_not_recomputed_for_a_goal_that_the_data_lacks():
    save(Path("data/a.npz"), observation=np.ones((20, 6)), action=np.full((20, 2), 0.5), physics=np.ones((20, 4)))
    with pytest.raises(UserError, match="draws goals"):
        debug("--data-dir data --domain-name reacher --relabel-rewards")


def test_exorl_rewards_are_recomputed_for_the_task():
    episode = Episode(env := make_env(settings("--action-repeat 1")), (0,))
    physics = env.get_wrapper_attr("physics")
    states = [physics.get_state()]
    for _ in range(40):
        episode.step(torch.ones(1))
        states.append(physics.get_state())
    arrays = dict(observation=torch.stack(episode.frames), action=torch.stack(episode.actions))
    save(Path("data/episode_0_40.npz"), reward=np.zeros((41, 1)), physics=np.array(states), **arrays)
    args = settings("--data-dir data --domain-name cartpole --relabel-rewards")
    rewards = dreamer.load_data(args, env, torch.device("cpu"))[1].columns["reward"]
    # The stored physics lack the control, which this task charges a fifth for.
    torch.testing.assert_close(0.8 * rewards, torch.tensor(episode.rewards))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    debug(f"--env-id Cue-v0 {SHORT} --hidden-dim 8 --gamma 0.5", run_dir := tmp_path_factory.mktemp("source"))
    return run_dir


@pytest.mark.parametrize(
    ("reset", "freeze"),
    [("actor,critic", "world_model"), ("reward", "dynamics,critic"), ("world_model", "actor,critic")],
)
def test_parts_are_kept_reset_and_frozen_by_name(source, reset, freeze):
    debug(f"--env-id Cue-v0 {SHORT} --seed 2 --keep-every 8 --init-from {source} --reset {reset} --freeze {freeze}")
    old, first, last = (checkpoint(*path)["agent"] for path in [(source,), ("run", "snapshots/8.pt"), ("run",)])
    assert differing_parts(first, old) == dreamer.modules_of(reset)
    learning = dreamer.modules_of("world_model,actor,critic") - dreamer.modules_of(freeze)
    assert differing_parts(first, last) == learning - ({"scaler"} - dreamer.modules_of(reset))  # it is fitted once


def test_init_from_says_which_parts_it_took(source, capsys):
    debug(f"--init-from {source} --reset reward,actor --total-timesteps 1")
    shown = capsys.readouterr().out
    assert "loaded: continue_head, critic, decoder, encoder, rssm, scaler, slow_critic\n" in shown
    assert "left new: actor, return_range, reward_head\n" in shown


def test_weights_that_do_not_fit_are_named(source):
    with pytest.raises(UserError, match="does not fit at scaler"):
        debug(f"--init-from {source}/best.pt --domain-name cartpole")


def test_an_evaluation_in_other_spaces_is_named(source):
    with pytest.raises(UserError, match="another observation space"):
        dreamer.evaluate_saved(settings(f"--run-dir {source} --eval-only --env-id Pendulum-v1"))


def test_a_run_takes_the_settings_of_its_source_and_then_outlives_it(source, capsys):
    shutil.copytree(source, "source")
    debug(command := f"--init-from source {SHORT} --no-layer-norm")
    assert "were learned with --layer-norm True" in capsys.readouterr().out
    shutil.rmtree("source")
    args = settings(f"--preset debug --run-dir run {command}")
    assert (args.env_id, args.action_repeat, args.gamma, args.hidden_dim) == ("Cue-v0", 1, 0.5, 8)


# ---- Networks that a copy adds ----

CUE = f"--preset debug --device cpu --env-id Cue-v0 {SHORT} --keep-every 8 --run-dir"
HEAD = "agent.my_head = nn.Linear(agent.state_dim, 1)\n"
OWN_OPTIMIZER = "agent.my_optimizer = torch.optim.SGD(agent.my_head.parameters(), 0.5)\n"


def copy_with_a_term(head="self.my_head", **edits):
    """A copy whose loss has one more term, from this network."""
    text, last = Path(edited_copy("dreamer", **edits).__file__).read_text(), "            reconstruction=error,\n"
    return load(text.replace(last, f"{last}            mine=({head}(states) - 1).square().mean(),\n"))


def trained_parts(script, run_dir="run"):
    script.main([*CUE.split(), run_dir])
    return differing_parts(checkpoint(run_dir)["agent"], checkpoint(run_dir, "snapshots/8.pt")["agent"])


def test_a_network_in_the_loss_is_trained_and_resumed_with_the_rest(capsys):
    script = copy_with_a_term(setup=HEAD)
    assert "my_head" in trained_parts(script, "unbroken")
    assert "losses/mine" in checkpoint("unbroken")["losses"]
    with stopped_at(script, 50):
        trained_parts(script)
    trained_parts(script)
    assert_same_run("run", "unbroken")
    assert "my_head" not in capsys.readouterr().out


@pytest.mark.parametrize("in_loss", [False, True])
def test_a_network_with_its_own_optimiser_is_trained_by_that_alone(in_loss, capsys):
    edits = dict(
        setup=HEAD + OWN_OPTIMIZER, update="agent.my_head.bias.grad = torch.ones(1); agent.my_optimizer.step()"
    )
    trained_parts(copy_with_a_term(**edits) if in_loss else edited_copy("dreamer", **edits))
    first, last = checkpoint("run", "snapshots/8.pt")["agent"], checkpoint("run")["agent"]
    assert last["my_head.weight"].equal(first["my_head.weight"])
    assert (first["my_head.bias"] - last["my_head.bias"]).item() == pytest.approx(0.5 * checkpoint("run")["updates"])
    assert "not trained by Agent.loss: my_head\n" in capsys.readouterr().out


@pytest.mark.parametrize(("networks", "left_out"), [(["my_head", "encoder"], "my_head"), (["actor"], "actor")])
def test_an_added_optimiser_shares_a_released_network_with_an_added_one_or_else_takes_it(networks, left_out):
    agent = agent_and_replay()[0]
    agent.my_head = torch.nn.Linear(1, 1)
    agent.my_optimizers = [torch.optim.SGD([p for name in networks for p in getattr(agent, name).parameters()])]
    trained = set(map(id, agent.make_optimizer().weights))
    others = {name.split(".")[0] for name, p in agent.named_parameters() if id(p) not in trained}
    assert others == {left_out, "slow_critic"}


def test_a_network_that_nothing_could_train_stops_the_first_update_unless_it_is_fixed():
    with pytest.raises(SystemExit, match=r"nothing trains my_head\.weight"):
        trained_parts(edited_copy("dreamer", setup=HEAD))
    mended = edited_copy("dreamer", setup=f"{HEAD}agent.my_head.requires_grad_(False)")
    with pytest.raises(SystemExit, match=r"trained other weights.*start a new run"):
        trained_parts(mended)
    assert "my_head" not in trained_parts(mended, "new")


@pytest.mark.parametrize(
    ("head", "setup"),
    [("self.my_head", HEAD + OWN_OPTIMIZER), ("self.my_head[0]", "agent.my_head = [nn.Linear(agent.state_dim, 1)]")],
    ids=["its optimiser never steps", "in a plain list"],
)
def test_a_network_that_stays_as_it_began_is_named(head, setup, capsys):
    trained_parts(copy_with_a_term(head, setup=setup))
    assert "nothing has trained my_head so far" in capsys.readouterr().out


def test_an_optimiser_that_is_made_too_late_to_take_its_network_is_refused():
    with pytest.raises(SystemExit, match="two optimisers train my_head"):
        trained_parts(copy_with_a_term(setup=HEAD, update=OWN_OPTIMIZER))


def test_the_scripts_own_optimiser_is_refused_in_a_local_variable():
    update = "LaProp([agent.rssm.all_blocks], [0.1], 0).step([agent.rssm.all_blocks])"
    with pytest.raises(SystemExit, match="no checkpoint would hold this LaProp"):
        trained_parts(edited_copy("dreamer", update=update))


# ---- Devices ----


@pytest.mark.parametrize(("command", "discrete"), EVERY_KIND)
def test_sampling_and_updating_read_nothing_back_from_the_device(command, discrete):
    agent, replay = agent_and_replay(command, discrete, "meta")
    losses = agent.update(replay, agent.make_optimizer())
    assert {loss.is_meta for loss in losses.values()} == {True}


@pytest.mark.parametrize(("command", "discrete"), EVERY_KIND[1:])
def test_the_loss_traces_as_one_graph_and_draws_fresh_noise(command, discrete):
    torch.compiler.reset()
    agent, replay = agent_and_replay(f"{command} --batch-length 2 --imagination-horizon 1", discrete)
    traced, batch = torch.compile(agent.loss, backend="eager", fullgraph=True), replay.sample(4)
    assert not traced(batch)[2].equal(traced(batch)[2])


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_a_compiled_two_hot_head_starts_at_exactly_zero():
    head = dreamer.TwoHot(4, 1, settings("--size 1M"))
    assert torch.compile(head.mean)(head(torch.randn(5, 4)).detach()).tolist() == [0] * 5


@needs_cuda
@pytest.mark.parametrize("flags", ["--device cuda", "--device cuda --compile"])
def test_a_run_moves_to_the_gpu_and_back(flags):
    torch.compiler.reset()
    for budget, mode in ((480, "--device cpu"), (640, flags), (720, "--device cpu")):
        train(settings(f"--preset debug --run-dir run --total-timesteps {budget} {mode}"))
    assert metrics("run")[-1]["step"] == 720
    assert checkpoint("run")["updates"] == 13
