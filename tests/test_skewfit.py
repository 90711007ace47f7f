import json
import math
import random
import shutil
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from moviepy import VideoFileClip
from PIL import Image
from runs import ROOT, assert_same_run, assert_same_weights, checkpoint, metrics, settings, stopped_at
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributions import Normal, TanhTransform, TransformedDistribution, kl_divergence
from torch.nn.utils import parameters_to_vector

import skewfit
from common import UserError
from solorl_tasks.goal_episodes import Episodes, random_episodes
from solorl_tools.migrate import main as migrate

CPU, FRAME = torch.device("cpu"), (3, 24, 24)
AUXILIARY = "--lstm --contrastive-weight 1 --dynamics-weight 1"
VARIANTS = ["", "--goal-model vqvae --residual-blocks 1", f"--conv-net flat --goal-source model {AUXILIARY}"]


def debug(flags=""):
    return settings(skewfit, f"--preset debug --device cpu {flags}")


def train(flags="", steps=300):
    return skewfit.train(debug(f"--total-timesteps {steps} {flags}"))


def make_agent(flags="", device=CPU):
    return skewfit.Agent(FRAME, 2, debug(flags), device)


def collected(flags=""):
    """An agent, its replay and its world, after the random episodes."""
    agent, rng = make_agent(flags), np.random.default_rng(0)
    world = skewfit.make_env(agent.args)
    replay = skewfit.GoalReplay(FRAME, 2, 4, agent.args, CPU)
    episodes = random_episodes(world, world.start(agent.args.initial_episodes, rng), rng)
    agent.calibrate(episodes.obs.flatten(0, 1), rescale=False)
    replay.add_episodes(episodes.obs, episodes.newest_obs, episodes.actions)
    skewfit.skew_replay(agent, replay, 0, rng)
    return agent, replay, world


def fit_model(agent, replay):
    for number in range(60):
        agent.update_model(replay.sample_frames(), number)


def synthetic_batches(agent):
    """For the goal model and for SAC, with no environment."""
    obs = torch.randint(256, (2, 12, *FRAME), dtype=torch.uint8, device=agent.device)
    latent, next_latent, goal = torch.randn(3, 8, agent.model.latent_size, device=agent.device)
    actions = torch.rand(2, 11, 2, device=agent.device)
    return skewfit.ModelBatch(obs[0], obs[1], obs, actions), skewfit.Batch(latent, actions[0, :8], next_latent, goal)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


# ---- Goal models and the skew ----


def test_the_vae_loss_and_density_are_the_elbo(monkeypatch):
    model, frames = make_agent("--decoder-variance 2").model, torch.rand(5, *FRAME)
    mean, variance = model.posterior(frames)
    noise = torch.tensor(np.random.default_rng(0).normal(size=mean.shape), dtype=torch.float32)
    decoded = model.decode(mean + variance.sqrt() * noise)
    kl = kl_divergence(Normal(mean, variance.sqrt()), Normal(0, 1)).sum(1)
    monkeypatch.setattr(torch, "randn_like", lambda _: noise)
    expected = torch.nn.functional.mse_loss(decoded, frames, reduction="sum") / 5 + 7 * kl.mean()
    torch.testing.assert_close(model.loss(frames, frames, torch.tensor(7.0))[0], expected)
    elbo = Normal(decoded, math.sqrt(2)).log_prob(frames).sum((1, 2, 3)) - kl
    density = model.log_density(frames, frames, np.random.default_rng(0))
    torch.testing.assert_close(density - density[0], elbo - elbo[0], atol=2e-3, rtol=0)


def test_beta_follows_its_schedule():
    assert [skewfit.beta_at("10:1,20:3,40:0", n) for n in (0, 15, 30, 99)] == [1, 2, 1.5, 0]
    assert skewfit.beta_at("0.25", 7) == 0.25
    train("--run-dir run --beta 0:0,100:1", steps=200)
    assert [line["losses/beta"] for line in metrics("run")[:2]] == pytest.approx([0.09, 0.13])


@pytest.mark.parametrize(
    ("alpha", "floor", "expected"), [(-1, 0, (16, 4, 1)), (-0.5, 0, (4, 2, 1)), (0, 0, (1, 1, 1)), (-1, 0.5, (4, 4, 1))]
)
def test_weights_are_a_power_of_the_density_and_do_not_overflow(alpha, floor, expected):
    weights = skewfit.skew_weights(torch.tensor([1.0, 4, 16]).log() - 500, alpha, floor)
    assert weights.tolist() == pytest.approx(np.array(expected) / sum(expected), rel=1e-3)


@pytest.mark.parametrize("flags", ["", "--goal-model vqvae --goal-source replay"])
def test_skewing_favours_rare_frames_and_rig_does_not(flags, rng):
    flags += " --skew-candidates 1000 --num-filters 8 --model-lr 5e-3 --no-subtract-background"
    agent, replay, world = collected(flags)
    common, rare = world.observe(np.array([[-0.5, -0.5], [0.5, 0.5]]))
    replay.obs[:], replay.obs[0, 5:10] = common, rare
    fit_model(agent, replay)
    replay.args = replace(replay.args, model_batch_size=400)
    for alpha in (0, -1):
        skewfit.skew_replay(agent, replay, alpha, rng)
        for obs in (replay.sample_frames().obs, skewfit.propose_goals(agent, replay, torch.zeros(400), rng)):
            share = (obs == rare).flatten(1).all(1).float().mean()
            assert share > 0.3 if alpha else share < 0.1


@pytest.mark.parametrize("layers", [1, 4])
def test_the_prior_is_causal_and_has_no_blind_spot(layers):
    prior = skewfit.PixelCNN(3, debug(f"--prior-layers {layers}")).double()
    codes, condition = torch.randint(63, (1, 4, 4)), torch.randn(1, 3).double()
    changed = codes + torch.eye(16).long().view(16, 4, 4)
    moved = (prior(changed, condition) - prior(codes, condition)).abs().amax(3).flatten(1) > 1e-12  # [input, output]
    assert not moved.tril().any()
    assert layers == 1 or torch.equal(moved, torch.ones(16, 16).triu(1).bool())


def test_the_prior_sums_to_one_and_samples_by_its_probabilities_given_the_first_frame(rng):
    prior, grids = skewfit.PixelCNN(1, debug("--num-codes 2")), torch.tensor(list(product((0, 1), repeat=4)))
    with torch.no_grad():
        for weight in prior.parameters():
            weight *= 3
        tables = [prior.log_prob(grids.view(16, 2, 2), torch.full((16, 1), first)).exp() for first in (-1.0, 1.0)]
        drawn = prior.sample(2, torch.ones(4000, 1), rng).flatten(1) @ torch.tensor([8, 4, 2, 1])
    assert tables[0].sum() == pytest.approx(1, abs=1e-5)
    assert (tables[0] - tables[1]).abs().max() > 0.06
    torch.testing.assert_close(drawn.bincount(minlength=16) / 4000, tables[1], atol=0.025, rtol=0)


def test_the_vqvae_takes_the_nearest_code_passes_gradients_and_revives_unused_codes():
    model, frames = make_agent("--goal-model vqvae").model, torch.randn(32, *FRAME)
    assert len(model.quantise(frames)[1].unique()) < 20
    model.restart_unused_codes(frames)
    outputs, codes, latents = model.quantise(frames)
    assert len(codes.unique()) > 55
    assert torch.equal(codes, (outputs[..., None, :] - model.codebook.weight).norm(dim=-1).argmin(-1))
    assert torch.equal(latents, model.codebook(codes).flatten(1))
    assert (torch.autograd.grad(latents.sum(), outputs)[0] == 1).all()


def test_the_vqvae_loss_density_and_samples_are_made_of_their_parts(rng):
    model, (frames, first) = make_agent("--goal-model vqvae --decoder-variance 2").model, torch.randn(2, 8, *FRAME)
    model.restart_unused_codes(first)
    outputs, codes, latents = model.quantise(frames)
    errors, gap = (model.decode(latents) - frames).square(), outputs - model.codebook(codes)
    logits = model.prior(codes, model.encode(first)).permute(0, 3, 1, 2)
    surprise = torch.nn.functional.cross_entropy(logits, codes, reduction="none")
    loss, parts = model.loss(frames, first, torch.tensor(1.0))
    torch.testing.assert_close(loss, errors.mean() + 1.25 * gap.square().mean() + surprise.mean())
    pull = torch.autograd.grad(parts["quantisation"], model.encoder[-1].bias)[0]
    torch.testing.assert_close(pull, 0.25 * 2 * gap.mean((0, 1, 2)) / 3)
    torch.testing.assert_close(model.log_density(frames, first, rng), -errors.sum((1, 2, 3)) / 4 - surprise.sum((1, 2)))

    model.prior.layers[-1].condition.weight.data *= 1000
    same, again, other = (model.sample(given, np.random.default_rng(0)) for given in (first, first, frames))
    assert torch.equal(same, again)
    assert not torch.equal(same, other)


def test_faint_frames_reach_the_goal_model_as_strong_ones_do():
    marks, scaled = torch.rand(50, *FRAME) < 0.01, []
    for contrast in (5, 255):
        agent, obs = make_agent(), (marks * contrast).byte()
        agent.calibrate(obs, rescale=True)
        scaled.append(agent.frames(obs))
        assert agent.observations(scaled[-1]).equal(obs)
    torch.testing.assert_close(*scaled)


# ---- Auxiliary losses ----


def test_an_empty_frame_does_not_tie_the_lstm():
    outputs, frames = torch.tensor([[[1.0], [9.0], [2.0]]]), torch.tensor([[[1.0], [0.0], [-1.0]]])
    assert skewfit.tie_loss(outputs, torch.zeros(1, 3, 1), frames).item() == pytest.approx(2.5)


def test_the_dynamics_loss_vanishes_for_the_true_linear_map(numbered, monkeypatch):
    agent = skewfit.Agent((2,), 2, debug("--encoder-type state --latent-size 2 --dynamics-weight 1"), CPU)
    monkeypatch.setattr(agent, "encode", lambda frames: frames)
    agent.dynamics.weight.data = torch.eye(2).repeat(1, 2) / 2
    for bias, expected in ((1.0, 0), (3.0, 4)):
        agent.dynamics.bias.data = torch.tensor([0, bias])
        assert agent.window_losses(numbered.sample_frames())["dynamics"][1] == expected


def test_blanking_takes_half_of_one_later_frame():
    blanked, index = skewfit.blank_half(torch.ones(200, 4, 3, 6, 6))
    assert torch.equal(blanked.mean((2, 3, 4)), 1 - 0.5 * torch.eye(4)[index])
    assert index.unique().tolist() == [1, 2, 3]
    assert len(blanked[torch.arange(200), index].unique(dim=0)) == 4


def test_matching_counts_the_blanked_frame_and_those_after_it():
    blanked = torch.tensor([[9.0, 1, 2], [9, 9, 4]])[..., None]
    assert skewfit.matching_loss(blanked, torch.zeros(2, 3, 1), torch.tensor([1, 2])) == (1 + 4 + 16) / 3


def test_the_contrastive_loss_is_the_mean_hinge_over_triplets():
    latents = torch.randn(2, 13, 3)
    hinges = [
        max(0, 1 + (z[anchor] - z[near]).square().sum() - (z[anchor] - z[far]).square().sum())
        for z, anchor, near, far in product(latents, *[range(13)] * 3)
        if 0 < abs(anchor - near) <= 2 and abs(anchor - far) >= 10
    ]
    torch.testing.assert_close(skewfit.contrastive_loss(latents), sum(hinges) / len(hinges))


@pytest.mark.parametrize("name", ["matching", "contrastive", "dynamics"])
def test_each_auxiliary_loss_shapes_the_encoder(name):
    losses = []
    for weight in (1e-9, 100):
        torch.manual_seed(0)
        agent, replay, _ = collected(f"--{name}-weight {weight} --model-lr 1e-2 --num-windows 6")
        fit_model(agent, replay)
        replay.args = replace(replay.args, num_windows=100)
        losses.append(agent.window_losses(replay.sample_frames())[name][1])
    assert losses[1] < 0.75 * losses[0]


def test_acting_with_the_lstm_sees_the_latents_that_sac_trains_on_until_the_random_tail(rng):
    agent, replay, world = collected("--lstm --random-tail 0.25 --env-id occluded-maze --no-standardise")
    seen = []
    agent.policy.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    episodes, goals = Episodes(world, world.start(2, rng)), replay.obs[:2, 3]
    skewfit.play(agent, episodes, goals, rng)
    replay.add_episodes(episodes.obs, goals, episodes.actions)
    skewfit.encode_replay(agent, replay, rng)
    latents, goal_latents = torch.stack(seen, 1).chunk(2, dim=2)
    torch.testing.assert_close(latents, replay.latents[5:, :15])
    torch.testing.assert_close(goal_latents[:, 0], replay.goals[5:])
    assert (agent.goal_latents(replay.obs[5:, 9]) - replay.latents[5:, 9]).abs().max() > 1e-3


# ---- Replay and SAC ----


@pytest.fixture
def numbered():
    """A replay that has wrapped. An observation, or a latent, is its episode and its step; an action is the same."""
    flags = "--encoder-type state --horizon 4 --buffer-size 20 --batch-size 2000 --future-fraction 0.3"
    args = debug(f"{flags} --proposed-fraction 0.5 --dynamics-weight 1 --window-length 3 --num-windows 200")
    replay, obs = skewfit.GoalReplay((2,), 2, 2, args, CPU), torch.cartesian_prod(torch.arange(7.0), torch.arange(6.0))
    obs = obs.view(7, 6, 2)
    replay.add_episodes(obs[:, :5], obs[:, 5], obs[:, :4])
    replay.candidates, replay.weights, replay.encoded = torch.arange(25), torch.ones(25), torch.arange(5)
    replay.latents, replay.goals, replay.proposed = replay.obs, replay.columns["goal"], -torch.ones(3, 2)
    return replay


def test_goals_are_relabelled_in_the_given_shares_and_never_from_the_past(numbered):
    batch = numbered.sample()
    assert set(batch.latent[:, 0].tolist()) == {2, 3, 4, 5, 6}
    assert torch.equal(batch.action, batch.latent)
    assert torch.equal(batch.next_latent, batch.latent + torch.tensor([0, 1]))
    proposed, own = batch.goal[:, 0] == -1, batch.goal[:, 1] == 5
    assert (proposed.sum(), own.sum()) == (1000, 400)
    assert torch.equal(batch.goal[~proposed, 0], batch.latent[~proposed, 0])
    pairs = torch.stack([batch.latent[:, 1], batch.goal[:, 1]], 1)[~proposed & ~own].unique(dim=0)
    assert pairs.tolist() == [[step, later] for step in range(4) for later in range(step + 1, 5)]


def test_a_large_replay_is_encoded_in_part_and_keeps_its_actions(rng):
    agent, replay, _ = collected("--initial-episodes 40 --encode-limit 60 --no-standardise")
    replay.columns["action"][:40] = torch.arange(40.0)[:, None, None]
    skewfit.encode_replay(agent, replay, rng)
    batch = replay.sample()
    own_episodes = agent.raw_latents(replay.obs[batch.action[:, 0].long()])[0]  # [B, T + 1, Z]
    assert len(replay.latents) == 3
    assert (own_episodes - batch.latent[:, None]).norm(dim=2).amin(1).max() < 1e-5


def test_the_goal_model_trains_on_whole_windows_and_knows_each_first_frame(numbered):
    batch = numbered.sample_frames()
    assert torch.equal(batch.first_obs, batch.obs * torch.tensor([1, 0]))
    assert batch.window_obs[..., 1].unique(dim=0).tolist() == [[0, 1, 2], [1, 2, 3], [2, 3, 4]]
    assert torch.equal(batch.window_actions, batch.window_obs[:, :-1])


def test_the_sac_losses_match_torch_distributions():
    agent = make_agent("--gamma 0.8 --init-temperature 0.3")
    batch = synthetic_batches(agent)[1]
    with torch.no_grad():
        agent.target_critics[-1].bias += torch.tensor([1.0, 2.0]).view(2, 1, 1)

    def soft_value(critics, latent):
        torch.manual_seed(1)
        mean, log_std = agent.distribution(latent, batch.goal)
        policy = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform(cache_size=1))
        action = policy.rsample()
        value = torch.minimum(*skewfit.q_values(critics, latent, batch.goal, action))
        torch.manual_seed(1)
        return value - 0.3 * policy.log_prob(action).sum(1)

    target = 0.8 * soft_value(agent.target_critics, batch.next_latent)
    target -= torch.pairwise_distance(batch.next_latent, batch.goal)
    expected = sum(
        (q - target).square().mean() for q in skewfit.q_values(agent.critics, batch.latent, batch.goal, batch.action)
    )
    assert agent.critic_loss(batch)[0].item() == pytest.approx(expected.item(), rel=1e-3)
    expected = -soft_value(agent.critics, batch.latent).mean()
    assert agent.actor_loss(batch)[1]["actor_loss"].item() == pytest.approx(expected.item(), abs=1e-3)


@pytest.mark.parametrize(("target", "rises"), [(0.69, True), (-3, False)])
def test_the_temperature_moves_the_entropy_toward_its_target(target, rises):
    agent = make_agent(f"--target-entropy {target} --init-temperature 1")
    agent.policy[-1].bias.data[2:] = -1.5
    agent.update(synthetic_batches(agent)[1])
    assert (agent.log_alpha > 0) == rises


@pytest.mark.parametrize("flags", VARIANTS)
def test_each_update_moves_all_of_its_own_weights_and_no_others(flags):
    agent = make_agent(flags)
    frames, batch = synthetic_batches(agent)
    sac = ("policy", "critics", "target_critics", "log_alpha")
    for update, moves_sac in ((lambda: agent.update_model(frames, 100), False), (lambda: agent.update(batch), True)):
        before = {name: weight.clone() for name, weight in agent.named_parameters()}
        update()
        moved = {name for name, weight in agent.named_parameters() if not torch.equal(weight, before[name])}
        assert moved == {name for name in before if name.startswith(sac) == moves_sac}


@pytest.mark.parametrize("flags", VARIANTS)
def test_the_updates_trace_as_whole_graphs_and_never_read_from_the_device(flags, monkeypatch, fused_on_meta):
    compile_, results = torch.compile, []
    monkeypatch.setattr(
        torch, "compile", lambda loss, mode, fullgraph: compile_(loss, backend="eager", fullgraph=fullgraph)
    )
    for mode in ("", "--compile"):
        torch.manual_seed(0)
        agent = make_agent(f"{flags} {mode}")
        frames, batch = synthetic_batches(agent)
        results.append((agent.update_model(frames, 100), agent.update(batch), parameters_to_vector(agent.parameters())))
    torch.testing.assert_close(*results)

    agent = make_agent(flags, meta := torch.device("meta"))
    replay, size = skewfit.GoalReplay(FRAME, 2, 4, agent.args, meta), agent.model.latent_size
    replay.num_rows, replay.weights = 3, torch.ones(9, device=meta)
    replay.candidates = replay.encoded = replay.weights.long()
    replay.latents = torch.ones(3, 21, size, device=meta)
    replay.goals = replay.proposed = replay.latents[:, 0]
    losses = agent.update_model(replay.sample_frames(), 0) | agent.update(replay.sample())
    assert all(value.is_meta for value in losses.values())


# ---- Whole runs ----


def test_it_learns_to_reach_goals_from_pixels_but_not_with_a_blind_encoder(monkeypatch):
    monkeypatch.setattr(skewfit.Maze, "DOOR", (0, 1))
    monkeypatch.setattr(skewfit.Maze, "start", lambda _, count, rng: rng.uniform(-1, 1, (count, 2)))
    flags = "--initial-episodes 40 --warmup-model-updates 200 --updates-per-iteration 500 --batch-size 64 --gamma 0.5"
    flags += " --hidden-dim 32 --num-eval-episodes 30"
    score = train(flags, steps=800)
    assert score["eval/final_distance"] < score["eval/random_final_distance"] / 4
    monkeypatch.setattr(skewfit.Centroids, "forward", lambda _, maps: maps.new_zeros(len(maps), 16))
    assert train(flags, steps=800)["eval/final_distance"] > score["eval/random_final_distance"] / 2


def test_the_true_state_reaches_the_agent_only_through_its_frames(monkeypatch):
    train("--run-dir honest")

    class Mirrored(skewfit.Maze):
        """The same frames, from states of the other sign."""

        def start(self, count, rng):
            return -super().start(count, rng)

        def step(self, state, action):
            return -super().step(-state, action)

        def draw(self, state, size):
            return super().draw(-state, size)

    monkeypatch.setitem(skewfit.WORLDS, "maze", Mirrored)
    train("--run-dir mirrored")
    assert not torch.equal(*(checkpoint(name)["progress"]["visits"] for name in ("honest", "mirrored")))
    assert_same_weights("honest", "mirrored")


def test_skewed_goals_spread_the_visits_further_than_rig(monkeypatch):
    """From states, in an open room. A perfect controller stands in for SAC, so only the goals differ."""
    monkeypatch.setattr(skewfit.Maze, "DOOR", (0, 1))
    monkeypatch.setattr(skewfit.Agent, "raw_latents", lambda _, obs, memory=(): (obs.clone(), ()))
    monkeypatch.setattr(skewfit.Agent, "act", lambda _, obs, goal, *rest: ((5 * (goal - obs)).clamp(-1, 1), ()))
    flags = "--encoder-type state --latent-size 2 --no-standardise --updates-per-iteration 1 --random-tail 0.1"
    flags += " --episodes-per-iteration 20 --buffer-size 1e4 --skew-candidates 1000 --model-batch-size 32"
    flags += " --warmup-model-updates 100 --model-updates 10 --decoder-variance 0.1 --eval-every 0"
    skewed, rig = (train(f"{flags} --skew-alpha {alpha}", steps=6000)["coverage/entropy"] for alpha in (-1, 0))
    assert skewed > rig + 0.25


def test_the_score_is_the_true_distance_to_goals_that_no_seed_changes(monkeypatch):
    monkeypatch.setattr(skewfit.Agent, "act", lambda _, obs, *rest: (-torch.ones(len(obs), 2), ()))
    expected = np.linalg.norm(skewfit.evaluation_goals(skewfit.Maze(debug()), 3) + 1, axis=1).mean()
    for seed in (1, 2):
        assert train(f"--seed {seed}", steps=100)["eval/final_distance"] == pytest.approx(expected)


@pytest.mark.parametrize(
    "flags", [*VARIANTS, "--env-id reacher --horizon 5 --buffer-size 50", "--encoder-type state --encode-limit 60"]
)
def test_a_run_resumes_exactly_with_a_replay_that_has_wrapped(flags, monkeypatch):
    frames = skewfit.Agent.frames

    def noisy_frames(agent, obs):
        """As in a copy that draws from the global generators in every phase."""
        return frames(agent, obs) + 0.01 * (torch.rand(()) + np.random.rand() + random.random())

    monkeypatch.setattr(skewfit.Agent, "frames", noisy_frames)
    train(f"--run-dir unbroken --buffer-size 200 {flags}", steps=400)
    with stopped_at(skewfit, 300):
        train(f"--run-dir run --buffer-size 200 {flags}", steps=400)
    skewfit.main(["--run-dir", "run"])
    assert_same_run("run", "unbroken")


def test_an_old_run_that_was_stopped_inside_an_iteration_plays_it_again_and_keeps_its_episodes():
    shutil.unpack_archive(ROOT / "tests/old_runs/skewfit-2-maze.zip")
    old = checkpoint("run")
    rows = np.concatenate([np.load(path)["obs"] for path in sorted(Path("run/replay").iterdir())])
    migrate(["run"])
    replay = skewfit.GoalReplay(FRAME, 2, 4, skewfit.make_args(run_dir="run"), CPU)
    replay.load(Path("run/replay"), checkpoint("run")["stores"]["replay"])
    assert np.array_equal(torch.cat([replay.obs, replay.columns["goal"][: len(rows), None]], 1), rows)
    assert np.array_equal(replay.all_obs[replay.candidates], rows.reshape(-1, *FRAME)[old["replay.candidates"]])
    skewfit.main(["--run-dir", "run"])
    released = json.loads(Path("expected.json").read_text())["resumed"]
    for tag in ("step", "charts/model_updates", "charts/updates"):
        assert [line.get(tag) for line in metrics("run")] == [line.get(tag) for line in released]


def test_an_old_run_that_was_stopped_in_an_evaluation_gets_it_with_its_coverage():
    shutil.unpack_archive(ROOT / "tests/old_runs/skewfit-2-maze.zip")
    torch.save(checkpoint("run") | dict(model_owed=0, updates_owed=0, eval_due=True), "run/checkpoint.pt")
    migrate(["run"])
    assert metrics("run")[-1]["step"] == checkpoint("run")["progress"]["step"] == 84
    assert {"eval/final_distance", "coverage/entropy"} <= metrics("run")[-1].keys()


def test_the_pictures_are_logged_and_the_video_has_the_goals():
    train("--run-dir run --capture-video", steps=100)
    tags = EventAccumulator("run").Reload().Tags()["images"]
    assert set(tags) == {"images/coverage", "images/observations", "images/reconstructions", "images/proposed_goals"}
    first_frame = np.load(min(Path("run/replay").iterdir()))["obs"][0, 0]
    assert np.array_equal(Image.open("run/observation.png"), first_frame.transpose(1, 2, 0))
    with VideoFileClip("run/videos/100.mp4") as clip:
        frames = np.stack(list(clip.iter_frames())).astype(float)
    world = skewfit.Maze(debug())
    goals = world.draw(skewfit.evaluation_goals(world, 3), 192).repeat(21, axis=0)
    assert np.abs(frames[:60, :, 192:, 0] - goals[:60, ..., 0]).mean() < 4


@pytest.mark.parametrize(
    ("method", "name", "flags", "episodes"),  # 5 episodes are random, 4 are collected later, and 3 are evaluated
    [
        ("step", "state", "", 5),
        ("step", "state", "", 4),
        ("features", "observation", "--encoder-type state", 5),
        ("features", "observation", "--encoder-type state", 3),
        ("coordinates", "coordinate", "", 4),
        ("position", "distance", "", 3),
    ],
)
def test_a_value_that_is_not_finite_stops_the_run_and_is_named(monkeypatch, method, name, flags, episodes):
    class Clocked(skewfit.Maze):
        """A state ends with its step, and with the number of episodes that began together."""

        def start(self, count, rng):
            return np.column_stack([super().start(count, rng), np.zeros(count), np.full(count, count)])

        def at(self, coordinates):
            return np.pad(coordinates, ((0, 0), (0, 2)))

        def step(self, state, action):
            return super().step(state, action) + np.array([0, 0, 1, 0])

    honest = getattr(Clocked, method)

    def spoiled(env, state, *action):
        due = (state[..., 2:] == [7 - len(action), episodes]).all(-1, keepdims=True)
        return np.where(due, np.nan, honest(env, state, *action))

    setattr(Clocked, method, spoiled)
    monkeypatch.setitem(skewfit.WORLDS, "maze", Clocked)
    with pytest.raises(UserError, match=f"the {name} from Clocked is not finite at step 7 "):
        train(f"--run-dir run --episodes-per-iteration 4 {flags}", steps=180)
    assert "NaN" not in Path("run/metrics.jsonl").read_text()


def test_eval_only_takes_another_world_of_the_same_sizes_and_records_its_score(monkeypatch):
    score = train("--run-dir run", steps=100)["eval/episodic_return"]
    for env_id in ("maze", "occluded-maze"):
        skewfit.main(["--run-dir", "run", "--eval-only", "--env-id", env_id])
    monkeypatch.setattr(skewfit.OccludedMaze, "action_size", 3)
    with pytest.raises(SystemExit, match="change --env-id"):
        skewfit.main(["--run-dir", "run", "--eval-only", "--env-id", "occluded-maze"])
    same, other = map(json.loads, Path("run/evaluations.jsonl").read_text().splitlines())
    assert same["eval/episodic_return"] == score != other["eval/episodic_return"]
    assert other["env_id"] == "occluded-maze"


@pytest.mark.parametrize("flags", ["--lstm", "--goal-model vqvae", "--encoder-type state"])
def test_a_loaded_policy_and_its_export_score_what_the_evaluation_did(flags, monkeypatch):
    score, generator = train(f"--run-dir run {flags}", steps=100), torch.get_rng_state()
    monkeypatch.setattr(skewfit, "WORLDS", {})
    policy = skewfit.load_policy("run")
    exported = torch.export.export(policy.network, policy.inputs).module()
    env, total = skewfit.Maze(policy.args), 0
    starts = env.start(3, np.random.default_rng([policy.args.seed, skewfit.EVAL_STREAM]))
    for state, goal in zip(starts[:, None], skewfit.evaluation_goals(env, 3)[:, None], strict=True):
        policy.reset()
        for _ in range(policy.args.horizon):
            action = policy(env.observe(state)[0], env.observe(goal)[0])
            torch.testing.assert_close(exported(*policy.inputs), (torch.tensor(action[None]), *policy.memory))
            state = env.step(state, action[None])
            total -= env.distance(state, goal).item()
    assert total / 3 == pytest.approx(score["eval/episodic_return"], abs=1e-4)
    assert torch.get_rng_state().equal(generator)


def test_the_documented_policy_takes_either_layout_and_names_a_wrong_frame():
    train("--run-dir runs/maze", steps=100)
    page = (ROOT / "docs/skewfit.md").read_text()
    exec(page.split("## A trained policy")[1].split("```python")[1].split("```")[0], names := {})
    policy, world, state = (names[name] for name in ("policy", "world", "state"))
    frame, goal = world.draw(state, 24)[0], world.observe(names["target"])
    assert np.array_equal(policy(frame, goal), policy(world.observe(state), goal)[0])
    for wrong in (frame / 255, frame[:12], state):
        with pytest.raises(UserError, match=r"make it uint8 of shape \(3, 24, 24\)"):
            policy(wrong, goal)


@pytest.mark.parametrize(("model", "size"), [("vae", 4), ("vqvae", 720)])
def test_the_paper_preset_has_the_published_sizes(model, size):
    agent = skewfit.Agent((3, 48, 48), 2, settings(skewfit, f"--preset paper --goal-model {model}"), CPU)
    latents = agent.model.encode(frames := torch.rand(1, 3, 48, 48))
    assert (latents.shape, agent.model.decode(latents).shape) == ((1, size), frames.shape)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--skew-alpha 0.5", "--skew-alpha"),
        ("--target-entropy 1", "--target-entropy"),
        ("--beta high", "--beta"),
        ("--beta 5:1,2:1", "--beta"),
        ("--beta 0:1,2", "--beta"),
        ("--beta nan", "--beta"),
        ("--future-fraction 0.8", "--proposed-fraction"),
        ("--image-size 32", "multiple of 12"),
        ("--goal-model vqvae --halvings 4", "--halvings"),
        ("--goal-model vqvae --encoder-type state", "need frames"),
        ("--env-id occluded-maze --encoder-type state", "need frames"),
        ("--lstm --window-length 30", "--window-length"),
        ("--contrastive-weight 1 --window-length 10", "--window-length"),
        ("--buffer-size 50", "--buffer-size"),
        ("--buffer-size 1e12", "--buffer-size"),
    ],
)
def test_bad_settings_are_named_and_leave_nothing(flags, cause):
    with pytest.raises(SystemExit, match=f"^error: .*{cause}"):
        skewfit.main(f"--preset debug {flags}".split())
    assert not list(Path().iterdir())


def test_a_flag_beats_the_task_which_beats_the_goal_model():
    args = settings(skewfit, "--env-id reacher --goal-model vqvae --gamma 0.5")
    assert (args.gamma, args.model_updates, args.goal_source) == (0.5, 120, "model")
    assert settings(skewfit, "--env-id reacher --preset paper").total_timesteps == 4 * 310_000
    assert [debug(f"--lstm --encoder-type {kind}").matching_weight for kind in ("pixel", "state")] == [10, 0]
