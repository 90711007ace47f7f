import math
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import probes
import pytest
import torch
from edits import edited_copy
from layouts import LAYOUTS, save, trajectory
from moviepy import VideoFileClip
from runs import ROOT, assert_same_run, checkpoint, metrics, stopped_at
from torch.distributions import Categorical, Normal, kl_divergence

import dreamer
from common import UserError
from dreamer import Agent, make_args, make_env, parse_flags, train
from solorl_tasks.checked import layer_of
from solorl_tasks.episodes import Dataset
from solorl_tasks.observations import Senses
from solorl_tools import import_episodes, migrate

CONV = "--encoder-type pixel --image-net conv --frame-stack 2 --random-shift 2"
MOMENTS = "--encoder-type pixel --image-net moments --frame-stack 2"
EVERY_KIND = [("", False), (CONV, False), ("--encoder-type pixel --latent-type gaussian --no-replay-context", True)]
EVERY_KIND += [(MOMENTS, False)]
SHORT = "--learning-starts 20 --total-timesteps 80"  # for environments with no action repeat
PUCK = f"--env-id user_envs:Puck-v0 {SHORT} --env-kwargs"


def settings(command):
    return make_args(**parse_flags(command.split()))


def debug(command="", run_dir="run"):
    return train(settings(f"--preset debug --device cpu --run-dir {run_dir} {command}"))


def agent_and_replay(command="", discrete=False, device="cpu"):
    args = settings(f"--preset debug {command}")
    rows = trajectory(20, args.encoder_type == "pixel", terminal=True)
    example = {key: part[None, : dreamer.frame_stack(args)] for key, part in rows.obs.items()}
    actions = gym.spaces.MultiBinary(2) if discrete else gym.spaces.Box(-1, 1, (2,))
    agent = Agent(example, actions, args, torch.device(device))
    replay = dreamer.make_replay(agent, example, 40)
    for _ in range(2):
        replay.extend(*rows)
    return agent, replay


def differing_parts(weights, others):
    return {name.split(".")[0] for name in weights if not weights[name].equal(others[name])}


# ---- Command line and environments ----


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ("", 12),
        ("--domain-name walker", 12),
        ("--domain-name finger", 6),
        ("--domain-name finger --action-repeat 4", 6),
        ("--env-id CartPole-v1", 12),
        ("--action-repeat 2", 12),
        ("--preset paper", 4),
    ],
)
def test_a_preset_updates_as_often_at_any_action_repeat(flags, steps):
    args = settings(flags)
    assert args.action_repeat * args.batch_size * args.batch_length / args.train_ratio == steps


def test_actions_are_held_for_a_time_that_suits_the_domain():
    assert [settings(f"--domain-name {name}").action_repeat for name in ("cartpole", "walker", "finger")] == [8, 4, 2]


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ("", 500_000),
        ("--encoder-type pixel", 1_000_000),
        ("--env-id solorl_tasks.beacon:Beacon-v0 --obs-keys render", 1_000_000),  # from pixels, with no flag for it
        ("--encoder-type pixel --total-timesteps 5e5", 500_000),
    ],
)
def test_the_paper_preset_has_the_published_budgets(flags, steps):
    assert settings(f"--preset paper {flags}").total_timesteps == steps


@pytest.mark.parametrize(("flags", "discrete"), EVERY_KIND)
def test_the_exported_network_takes_any_batch(flags, discrete):
    agent, replay = agent_and_replay(flags, discrete)
    for weight in agent.parameters():  # or the first actions would be alike
        weight.data.normal_(0, 0.3)
    (obs,) = replay.sample(5).obs.values()
    rows = (obs[0], torch.randn(5, agent.state_dim), torch.rand(5, 2), agent.rssm.noise(5))
    shapes = [{0: torch.export.Dim("batch")}] * len(rows)
    network = torch.export.export(agent, tuple(part[:2].clone() for part in rows), dynamic_shapes=shapes).module()
    singly = [agent(*(part[[row]] for part in rows)) for row in range(5)]
    for count in (1, 5):
        expected = tuple(map(torch.cat, zip(*singly[:count], strict=True)))
        torch.testing.assert_close(network(*(part[:count] for part in rows)), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--deter-dim 12", "multiple of 8"),
        ("--bins 8", "--bins"),
        ("--buffer-size 3", "windows of --batch-length"),
        (f"{CONV} --image-size 20", "multiple of 16"),
        ("--env-id none", "--data-dir"),
        ("--sensors smell", "no sensor 'smell'"),
        ("--data-dir nowhere", "nowhere is not a folder"),
        ("--relabel-rewards", "solorl-import"),
        ("--data-limit 5", "solorl-import"),
        ("--freeze actor", "--init-from"),
    ],
)
def test_impossible_settings_are_named_before_anything_is_written(flags, cause):
    with pytest.raises(UserError, match=cause):
        debug(flags)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "flags",
    [
        PUCK + ' {"sees":"robot"} ' + CONV,
        PUCK + ' {"sees":"robot","actions":"axes"} --latent-type gaussian --precision bfloat16',
    ],
)
def test_frames_and_joints_train_every_weight_and_make_three_videos(flags):
    debug(f"{flags} --capture-video --keep-every 8 --total-timesteps 40 --free-nats 0")
    first, last = checkpoint("run", "snapshots/8.pt")["agent"], checkpoint("run")["agent"]
    assert [name for name in first if first[name].equal(last[name]) and not name.startswith("scaler")] == []
    for name in ("best", "worst", "open-loop"):
        with VideoFileClip(f"run/videos/40-{name}.mp4") as clip:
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
        senses = layer_of(env, Senses)
        assert (senses.cameras, senses.vectors) == (images, vectors)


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
    ("flags", "count"),
    [("--size 1M", 640_867), ("--size 1M --encoder-type pixel", 686_846), ("--preset paper", 9_738_019)],
)
def test_walker_has_the_published_parameter_counts(flags, count):
    with make_env(args := settings(f"--domain-name walker {flags}")) as env:
        agent = Agent(env.reset()[0], env.action_space, args, torch.device("cpu"))
    assert sum(weight.numel() for weight in agent.optimizer.weights) == count


@pytest.mark.parametrize(("flags", "alike"), [("", True), ("--no-standardise", False), ("--preset paper", False)])
def test_a_state_is_read_alike_in_any_units_and_a_constant_stays_finite(flags, alike):
    states = torch.randn(50, 1, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor([1.0, 0.1, 0.0])
    scaled = []
    for seen in (states, 1000 * states + 7):
        scaler = dreamer.Scaler(dict(vector=seen[:1]), settings(flags))
        scaler.fit(dict(vector=seen[None]))
        scaled.append(scaler(dict(vector=seen))["vector"])
    assert torch.allclose(*scaled, atol=1e-4) == alike


def dots(places):
    """Frames, [N, 1, 3, 32, 32], of a faint red dot that moves, and a bright blue bar that moves the other way."""
    frames = torch.full((len(places), 1, 3, 32, 32), 60, dtype=torch.uint8)
    for frame, (row, column) in zip(frames[:, 0], places, strict=True):
        frame[0, row, column] = 120
        frame[2, 31, 24 - column : 32 - column] = 255
    return dict(image=frames)


def fitted_scaler(frames):
    scaler = dreamer.Scaler(dict(image=frames[:1]), settings("--encoder-type pixel"))
    scaler.fit(dict(image=frames[None]))
    return scaler


def test_a_dot_that_stood_still_leaves_no_ghost_in_the_background():
    frames = dots([(5, 5)] * 4 + [(row, 12) for row in range(6)])["image"]
    assert fitted_scaler(frames).centre[0, 5, 5] == pytest.approx(60 / 255)


def test_moments_tell_apart_two_dots_of_nearly_one_colour():
    torch.manual_seed(0)
    places = torch.randint(32, (2, 200, 2))
    frames = torch.full((200, 1, 3, 32, 32), 60, dtype=torch.uint8)
    for (rows, columns), colour in zip(places.mT, [(250, 200, 60), (250, 160, 60)], strict=True):
        frames[torch.arange(200), 0, :, rows, columns] = torch.tensor(colour, dtype=torch.uint8)
    moments = torch.nn.functional.pad(fitted_scaler(frames)(dict(image=frames))["moments"], (0, 1), value=1)
    readout = torch.linalg.solve(moments.T @ moments + 10 * torch.eye(61), moments.T @ places[0].float())
    assert (moments @ readout - places[0]).abs().mean() < 1


def test_moments_place_a_faint_dot_where_it_has_never_been():
    torch.manual_seed(0)
    seen, new = torch.cartesian_prod(*[torch.arange(0, 24, 2)] * 2), torch.cartesian_prod(*[torch.arange(1, 22, 2)] * 2)
    scaler = fitted_scaler(dots(seen)["image"])
    known, unknown = (torch.nn.functional.pad(scaler(dots(each))["moments"], (0, 1), value=1) for each in (seen, new))
    readout = torch.linalg.solve(known.T @ known + 1e-2 * torch.eye(61), known.T @ seen.float())
    assert (unknown @ readout - new).abs().mean() < 0.5
    with torch.autocast("cpu", torch.bfloat16):
        assert scaler(dots(new))["moments"].equal(unknown[:, :-1])


@pytest.mark.parametrize(
    ("flags", "net"),
    [
        ("", "moments"),
        ('--env-kwargs {"colours":"none","camera":0,"camera_id":1}', "moments"),
        ('--env-kwargs {"colours":"easy"}', "mlp"),
        ('--env-kwargs {"background":"hard"}', "mlp"),
        ('--env-kwargs {"camera":0.1}', "mlp"),
        ("--random-shift 2", "mlp"),
        ("--env-id user_envs:Puck-v0", "mlp"),
        ("--preset paper", "conv"),
        ("--size 1M", "conv"),
    ],
)
def test_moments_are_the_default_only_in_the_still_scenes_of_dm_control(flags, net):
    assert settings(f"--encoder-type pixel {flags}").image_net == net


def test_weights_with_no_settings_start_a_run_without_moments():
    assert dreamer.preset_defaults(dict(encoder_type="pixel", init_from="weights.pt"))["image_net"] == "mlp"


def test_moments_are_fitted_in_a_run_that_starts_from_one_without_them():
    flags = f"--env-id user_envs:Puck-v0 {SHORT} --encoder-type pixel"
    debug(flags, "source")
    debug(f"{flags} --init-from source --image-net moments")
    assert checkpoint("run")["agent"]["scaler.moments.mean_and_unit"][0].any()
    with pytest.raises(UserError, match="new encoder"):
        settings("--init-from source --image-net moments --freeze world_model")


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
    embeds, actions, noise, states = torch.randn(6, 1, 16), torch.rand(6, 1, 2), agent.rssm.noise(6, 1), []
    for _ in range(2):
        embeds[:3], actions[:4], start = torch.randn(3, 1, 16), torch.rand(4, 1, 2), torch.randn(1, agent.state_dim)
        states.append(agent.rssm.observe(start, embeds, actions, is_first, noise)[0])
    assert (states[0] == states[1]).all(-1).flatten().tolist() == [False] * 3 + [True] * 3


def test_latents_match_torch_distributions():
    args = settings("--latents 3 --classes 4")
    latent, logits = dreamer.Categorical(args), torch.randn(2, 12, requires_grad=True)
    p, q = latent(3 * logits)
    torch.testing.assert_close(latent.kl(p, q), kl_divergence(Categorical(p.T), Categorical(q.T)).sum())
    samples = latent.sample(p.expand(20_000, 4, 3), latent.draw_noise(20_000, 3))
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
    optimizer = dreamer.LaProp(weights, rates := [0.1, 0.05], warmup=2)
    expected = [weight.detach().double() for weight in weights]
    squares, momenta = [0, 0], [0, 0]
    for step in range(1, 6):
        for weight in weights:
            weight.grad = 0.1 * step**2 * torch.randn_like(weight)
        optimizer.step()
        for i, gradient in enumerate(weight.grad for weight in weights):
            gradient = gradient.double() * min(1, 0.3 * max(1e-3, expected[i].norm()) / gradient.norm())
            squares[i] = 0.999 * squares[i] + 0.001 * gradient**2
            momenta[i] = 0.9 * momenta[i] + 0.1 * gradient / (squares[i] / (1 - 0.999**step)).sqrt()
            expected[i] -= rates[i] * min(1, (step - 1) / 2) * momenta[i] / (1 - 0.9**step)
    torch.testing.assert_close([weight.double() for weight in weights], expected, atol=1e-4, rtol=0)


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
    before = agent.slow_critic.net[-1].bias.clone()
    agent.update(replay)
    bias = agent.critic.net[-1].bias
    assert bias.any()
    torch.testing.assert_close(agent.slow_critic.net[-1].bias, 0.98 * before + 0.02 * bias)


# ---- Learning ----

PROBE = "--learning-starts 100 --learning-rate 1e-2 --actor-rate 0.1 --batch-size 16 --batch-length 8 --train-ratio 64"
PROBE += " --deter-dim 32 --bins 31 --free-nats 0 --eval-every 1e4"


@pytest.mark.slow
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
    debug(f"--env-id {env_id} {PROBE} --gamma 0.5 --total-timesteps 500")
    policy, env = dreamer.load_policy("run"), gym.make(env_id)
    obs = env.reset()[0]
    for _ in range(3):
        obs = env.step(policy(obs))[0]
    critic = policy.agent.critic
    assert critic.mean(critic(policy.memory[0])).item() == pytest.approx(value, abs=0.3)


# ---- Stored episodes and other runs' weights ----


def test_saved_episodes_train_offline_with_no_step_in_the_environment(monkeypatch):
    debug(f"--env-id DiscreteCue-v0 {SHORT} --save-episodes all", "online")
    assert [len(list(Path("online/episodes", kind).iterdir())) for kind in ("train", "eval")] == [26, 1]
    steps, step = [], probes.Cue.step
    monkeypatch.setattr(probes.Cue, "step", lambda env, action: steps.append(action) or step(env, action))
    monkeypatch.setattr(dreamer, "vet", lambda *_, **__: None)  # whose trials are no part of the run
    assert debug(f"--data-dir online {SHORT}")
    assert len(steps) == 1 + 3  # the check of the environment, and the one evaluation episode
    assert checkpoint("run")["progress"]["updates"] == checkpoint("online")["progress"]["updates"] > 0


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


def test_the_offline_replay_holds_what_the_online_one_held():
    flags = "--frame-stack 2 --total-timesteps 20 --max-episode-steps 5 --save-episodes train"
    debug(PUCK + ' {"sees":"robot"} ' + flags, "online")
    args = settings("--preset debug --data-dir online --frame-stack 2 --env-id user_envs:Puck-v0")
    data = dreamer.offline.Data(args, 2, make_env(args), cpu := torch.device("cpu"))
    agent = Agent(data.example, data.action_space, args, cpu)
    online, offline = (dreamer.make_replay(agent, data.example, 30) for _ in range(2))
    data.fill(offline)
    online.load(Path("online/replay"), checkpoint("online")["stores"]["replay"] | dict(contexts=torch.zeros(0, 0)))
    assert data.example.keys() == {"image", "vector"}
    torch.testing.assert_close(*(replay.windows(torch.arange(19)) for replay in (online, offline)), rtol=0, atol=0)


def test_data_trains_with_no_simulator_and_resumes_only_on_the_same_rows(monkeypatch, capsys):
    monkeypatch.delattr(dreamer, "make_env")
    LAYOUTS["GenRL"][0](Path("data"), [trajectory(12), trajectory(4)])
    flags = "--data-dir data --total-timesteps 440 --log-every 10 --capture-video --replay-context"
    with stopped_at(dreamer, 420):
        debug(flags)
    assert debug(flags) == debug(flags, "unbroken") == {}
    assert_same_run("run", "unbroken")
    assert "not evaluated" in capsys.readouterr().out
    assert Path("run/videos/440-open-loop.mp4").exists()
    assert not Path("run/replay").exists()
    debug(f"--data-dir {Path('data').rename('moved')} --total-timesteps 450")
    min(Path("moved").iterdir()).unlink()
    with pytest.raises(UserError, match="the episodes in moved have changed"):
        debug("--total-timesteps 800")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--domain-name cartpole", "2 continuous actions, but .* 1 continuous"),
        ("--encoder-type pixel", "no pixels"),
        ("--batch-length 50", "windows of --batch-length"),
        ("--save-episodes eval --run-dir data/run", "outside --data-dir"),
    ],
)
def test_data_that_does_not_fit_is_refused(flags, cause):
    LAYOUTS["ours"][0](Path("data"), [trajectory(12, pixels=False)])
    with pytest.raises(UserError, match=cause):
        debug(f"--data-dir data {flags}")
    assert not Path("run").exists()


def test_an_environment_that_is_named_later_keeps_the_order_of_the_sensors():
    sensors = dict(orientations=np.ones((12, 14)), height=np.ones(12), velocity=np.ones((12, 9)))
    save(Path("foreign/a.npz"), action=np.full((12, 6), 0.5), reward=np.ones(12), **sensors)
    import_episodes.main(["foreign", "data"])
    with pytest.raises(UserError, match="holds height,orientations,velocity"):
        debug("--data-dir data --sensors velocity,height,orientations")
    debug("--data-dir data --total-timesteps 20")
    env = make_env(settings("--run-dir run --eval-only --domain-name walker"))
    assert env.reset()[0]["vector"][0, 0, 0] == pytest.approx(env.get_wrapper_attr("physics").torso_height())


def test_an_earlier_run_on_another_tools_data_imports_it_and_resumes():
    """The archive has ExORL's layout in `exorl`, a stopped run that relabelled a part of it, and that run resumed."""
    shutil.unpack_archive(ROOT / "tests/old_runs/offline/dreamer-2-exorl.zip")
    migrate.main(["run"])
    assert Dataset(Path("run/imported")).rows == 40
    shutil.rmtree("exorl")
    dreamer.main(["--run-dir", "run"])
    assert metrics("run") == [pytest.approx(line, rel=0.01, abs=1e-3) for line in metrics("resumed")]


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


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--domain-name cartpole", "does not fit at scaler"),
        ("--reset brain", "no part 'brain'"),
        ("--freeze world_model,actor,critic", "nothing to learn"),
    ],
)
def test_a_start_that_cannot_work_is_refused(source, flags, cause):
    with pytest.raises(UserError, match=cause):
        debug(f"--init-from {source}/best.pt {flags}")


def test_a_network_that_the_loss_misses_stops_the_first_update():
    script = edited_copy("dreamer", setup="agent.optimizer.weights.append(nn.Parameter(torch.ones(1)))")
    with pytest.raises(SystemExit, match="the loss misses a network"):
        script.main(f"--preset debug --env-id Cue-v0 {SHORT}".split())


# ---- Devices ----


@pytest.mark.parametrize(("command", "discrete"), EVERY_KIND)
def test_sampling_and_updating_read_nothing_back_from_the_device(command, discrete):
    agent, replay = agent_and_replay(command, discrete, "meta")
    losses = agent.update(replay)
    assert {loss.is_meta for loss in losses.values()} == {True}


@pytest.mark.parametrize(("command", "discrete"), EVERY_KIND[1:])
def test_the_loss_traces_as_one_graph_and_draws_fresh_noise(command, discrete):
    torch.compiler.reset()
    agent, replay = agent_and_replay(f"{command} --batch-length 2 --imagination-horizon 1", discrete)
    traced, batch = torch.compile(agent.loss, backend="eager", fullgraph=True), replay.sample(4)
    assert not traced(batch)[2].equal(traced(batch)[2])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_a_compiled_two_hot_head_starts_at_exactly_zero():
    head = dreamer.TwoHot(4, 1, settings("--size 1M"))
    assert torch.compile(head.mean)(head(torch.randn(5, 4)).detach()).tolist() == [0] * 5
