"""genrl.py's networks, losses and learning. test_genrl_stages.py covers its data, prompts and command line."""

import copy
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from runs import checkpoint, metrics, settings
from torch.distributions import Categorical, kl_divergence

import genrl
from genrl import Actions, Agent, Batch, Episode, Latents, Space
from genrl_cartpole import ENV_ID, GAINS

CONV = "--conv-depth 2 --image-size 64"
LN2, LN3 = math.log(2), math.log(3)


def debug_agent(flags="", discrete=False, device="cpu"):
    args = settings(genrl, f"--preset debug {flags}")
    agent = Agent(Actions(2, discrete), Space(0, 6), args, torch.device(device))
    with torch.no_grad():
        for weight in agent.parameters():  # or the layers that start at zero would hide what lies behind them
            weight.add_(0.3 * torch.randn_like(weight))
        agent.prompt.fill_(6**-0.5)
    return agent


def random_batch(agent, length=16):
    side = agent.args.image_size
    frames = torch.randint(256, (length, 3, 3, side, side), dtype=torch.uint8)
    embeddings = F.normalize(torch.randn(length // 8, 3, 6), dim=-1)
    return Batch(*(x.to(agent.device) for x in (frames, torch.rand(length, 3, 2), torch.rand(length, 3), embeddings)))


def random_starts(agent):
    return torch.rand(agent.args.num_starts, sum(agent.world_model.sizes), device=agent.device)


def reached_parts(agent):
    return {name.split(".")[0] for name, weight in agent.named_parameters() if weight.grad is not None}


# ---- The built-in task ----


def mean_return(env_id, policy, episodes):
    env, total = genrl.make_env(genrl.make_args(env_id=env_id, image_size=4, render_size=4)), 0
    for seed in range(episodes):
        episode = Episode(env, seed)
        while not episode.done:
            episode.step(policy(env))
        total += sum(episode.rewards)
    return total / episodes


def random_policy(env):
    return Actions.of(env).random(1)[0]


def morph_expert(env):
    morph = env.unwrapped
    distances = np.array([morph.offset(morph.goal[0]), morph.goal[1] - morph.state[1]])
    return torch.tensor(distances / morph.SPEED).clamp(-1, 1).float()


def test_the_anchors_of_the_normalised_score_are_the_measured_returns(monkeypatch):
    monkeypatch.setattr(genrl.Morph, "render", lambda _: np.zeros((4, 4, 3), np.uint8))
    _, random, expert = genrl.TASKS[env_id := "morph/blue-circle-v0"]
    assert mean_return(env_id, random_policy, 300) == pytest.approx(random, abs=0.8)
    assert mean_return(env_id, morph_expert, 100) == pytest.approx(expert, abs=0.5)


def test_cartpoles_anchors_are_measured_and_doing_nothing_falls_well_short(monkeypatch):
    def controller(env):
        return torch.tensor([GAINS @ env.get_wrapper_attr("physics").get_state()]).clamp(-1, 1).float()

    monkeypatch.setattr(genrl.SmallCamera, "render", lambda *_: np.zeros((4, 4, 3), np.uint8))
    _, random, expert = genrl.TASKS[ENV_ID]
    assert mean_return(ENV_ID, random_policy, 10) == pytest.approx(random, abs=15)
    assert mean_return(ENV_ID, controller, 2) == expert
    assert mean_return(ENV_ID, lambda _: torch.zeros(1), 5) == pytest.approx(350, abs=60)


@pytest.mark.parametrize(("state", "paid"), [((2.9, 0.9), 1), ((0.3, 0.7), 1), ((0.4, 1), 0), ((0, 0.6), 0)])
def test_morph_pays_near_its_goal_on_either_side_of_the_wheel(state, paid):
    morph = genrl.Morph("red", "triangle")
    morph.state = np.array(state)
    assert morph.step(np.zeros(2))[1] == paid


# ---- Networks ----


def test_the_paper_preset_has_the_published_shapes():
    with torch.device("meta"):
        agent = Agent(Actions(10, False), Space(0, 512), settings(genrl, "--preset paper"), torch.device("meta"))
    model, frames = agent.world_model, torch.zeros(5, 3, 64, 64, device="meta")
    assert model.encoder(frames).shape == (5, 1536)
    assert model.project.weight.shape == (1536, 1024)
    assert model.decode(torch.zeros(5, 1024, device="meta")).shape == frames.shape
    assert [layer.out_channels for layer in model.decoder[::3]] == [192, 96, 48, 3]
    blocks = [*agent.aligner.down, *agent.aligner.middle, *agent.aligner.up]
    widths = [tuple(next(block.parameters()).shape[::-1]) for block in blocks]
    assert widths == [(512, 512), (512, 256), (256, 256), (256, 256), (512, 512), (1024, 512)]


def test_acting_builds_the_states_that_training_sees(monkeypatch):
    monkeypatch.setattr(genrl, "sample", genrl.mode)
    agent = debug_agent()
    episode, model = Episode(genrl.make_env(agent.args), 0), agent.world_model
    for _ in range(5):
        episode.step(agent.act(episode))
    frames, actions = (torch.stack(column[:5])[:, None] for column in (episode.frames, episode.actions))
    actions[0] = 1  # a window's first action led to it from a state that it does not have
    torch.testing.assert_close(model.observe(genrl.mode(model.encode(frames)), actions), torch.stack(episode.states))


def test_the_recurrent_cell_is_the_published_gru():
    rssm, h, z, action = debug_agent().world_model.rssm, torch.randn(3, 16), torch.randn(3, 16), torch.randn(3, 2)
    first = torch.cat([z, action], 1) @ torch.cat([rssm.from_z.weight, rssm.from_drive.weight], 1).T
    norm, _, linear = rssm.from_inputs
    gates = torch.cat([F.silu(norm(first)), h], 1) @ torch.cat([linear.weight, rssm.from_h.weight], 1).T
    reset, candidate, update = rssm.norm(gates).split(16, 1)
    update = torch.sigmoid(update - 1)
    expected = update * torch.tanh(torch.sigmoid(reset) * candidate) + (1 - update) * h
    torch.testing.assert_close(rssm.step(h, z, action), expected)


def test_the_connector_predicts_the_same_when_taught_its_own_choices(monkeypatch):
    monkeypatch.setattr(genrl, "sample", genrl.mode)
    connector, embeddings = debug_agent().connector, torch.randn(5, 3, 6)
    zs, priors = connector.generate(embeddings, genrl.mode)
    torch.testing.assert_close(connector(embeddings, zs), priors)


def test_samples_follow_their_probabilities_and_pass_them_the_gradient():
    probs = torch.tensor([[0.1, 0.5], [0.2, 0.5], [0.7, 0.0]], requires_grad=True)
    mean = genrl.sample(probs.expand(20_000, 3, 2)).mean(0)
    torch.testing.assert_close(mean, probs.flatten(), atol=0.01, rtol=0)
    torch.testing.assert_close(torch.autograd.grad(mean[0], probs)[0].flatten(), torch.eye(6)[0], atol=1e-3, rtol=0)


def test_two_hot_splits_a_target_between_its_neighbours_in_symlog_space():
    head, probs = genrl.TwoHot(1, settings(genrl, "--bins 3")), torch.tensor([0.5, 0.3, 0.2])
    head.net[-1].bias.data, state = probs.log(), torch.zeros(1, 1)
    target = torch.tensor([-math.expm1(0.25 * 20 / 127)])
    assert head.loss(state, target).item() == pytest.approx(-0.25 * math.log(0.5) - 0.75 * math.log(0.3))
    assert head.loss(state, torch.tensor([1e6])).item() == pytest.approx(-math.log(0.2))
    assert head(state).item() == pytest.approx(-math.expm1(0.3 * 20 / 127))


# ---- Losses ----


def test_the_decoders_first_product_is_a_transposed_convolution():
    layer, x = genrl.FromVector(6, 4, 5, stride=2), torch.randn(3, 6)
    torch.testing.assert_close(layer(x), F.conv_transpose2d(x[..., None, None], layer.weight, layer.bias, stride=2))


def divergence(p, q):
    return kl_divergence(Categorical(p.transpose(-1, -2)), Categorical(q.transpose(-1, -2))).sum(-1)


def test_the_pretraining_loss_matches_its_definition_and_leaves_out_zero_embeddings(monkeypatch):
    monkeypatch.setattr(genrl, "sample", genrl.mode)
    monkeypatch.setattr(genrl, "random_directions", lambda like: torch.eye(6)[0].expand_as(like))
    agent = debug_agent("--free-nats 2 --reconstruction-weight 3 --aligner-noise 0.5")
    model, batch = agent.world_model, random_batch(agent)
    batch.embeddings[0, 1] = 0
    total, terms = agent.pretraining_loss(batch)

    posterior = torch.cat([model.encode(frames[None]) for frames in batch.frames])  # each frame alone
    zs = genrl.mode(posterior)
    error = (model.decode(zs.flatten(0, 1)) - batch.frames.flatten(0, 1) / 255).square().sum() / 48
    surprise = divergence(posterior, model.rssm.prior(model.observe(zs, batch.actions)[..., :16]))
    assert surprise.min() < 2 < surprise.max()
    per_row = batch.embeddings[[0] * 8 + [1] * 8]
    connector = divergence(agent.connector(per_row, zs), posterior)[per_row.norm(dim=-1) > 0].mean()
    clean = batch.embeddings[batch.embeddings.norm(dim=-1) > 0]
    aligner = 1 - F.cosine_similarity(agent.aligner(F.normalize(clean + torch.eye(6)[0])), clean).mean()
    expected = dict(reconstruction=error, connector=connector, aligner=aligner, reward=terms["reward"])
    expected |= dict.fromkeys(["dynamics", "representation"], surprise.clamp(min=2).mean())
    torch.testing.assert_close(terms, expected)
    torch.testing.assert_close(total, 3 * error + 0.6 * terms["dynamics"] + 0.8 * connector + aligner + terms["reward"])


@pytest.mark.parametrize(
    ("column", "changed"),
    [("rewards", ("world_model.reward_head",)), ("embeddings", ("connector", "aligner"))],
)
def test_rewards_and_embeddings_train_only_their_own_parts(column, changed):
    agent = debug_agent()
    batch, weights = random_batch(agent), {n: w for n, w in agent.named_parameters() if n.startswith(genrl.MODEL_PARTS)}
    gradients = []
    for inputs in (batch, batch._replace(**{column: -getattr(batch, column)})):
        torch.manual_seed(0)
        gradients.append(torch.autograd.grad(agent.pretraining_loss(inputs)[0], list(weights.values())))
    differing = {name for name, first, second in zip(weights, *gradients, strict=True) if not first.equal(second)}
    assert differing == {name for name in weights if name.startswith(changed)}


def test_rewards_do_not_reach_the_world_model_through_gradient_clipping():
    agent = debug_agent()
    batch, gradients = random_batch(agent), []
    for rewards in (batch.rewards, -1000 * batch.rewards):
        torch.manual_seed(0)
        optimizer = (learner := copy.deepcopy(agent)).make_optimizers()["world_model"]
        learner.descend(learner.pretraining_loss, batch._replace(rewards=rewards), [optimizer], max_norm=1e-3)
        gradients.append(optimizer.state[learner.world_model.project.weight]["exp_avg"])
    assert 0 < gradients[0].norm() < 1e-3
    assert gradients[0].equal(gradients[1])


@pytest.mark.parametrize("part", genrl.BEHAVIOUR_PARTS)
def test_each_behaviour_part_steps_with_a_gradient_no_longer_than_the_clip(part):
    agent = debug_agent("--behaviour-grad-clip 1e-3")
    agent.begin_behaviour()
    optimizers = agent.make_optimizers()
    agent.learn_behaviour(None, optimizers)
    moments = torch.cat([state["exp_avg"].flatten() for state in optimizers[part].state.values()])
    assert moments.norm().item() == pytest.approx(1e-4, rel=1e-2)  # Adam's first moment is a tenth of it


@pytest.mark.parametrize(
    ("score", "expected"),
    [
        ("max_cosine", 6 / 25),
        ("cosine", 0.6),
        ("neg_mse", -math.sqrt(17 / 2)),
        ("exp_neg_mse", math.exp(-math.sqrt(17 / 2))),
        ("neg_kl", -(0.75 * LN3 - LN2) / LN2),
        ("max_like", math.log(0.25)),
        ("combo", 0.6 - (0.75 * LN3 - LN2) / LN2),
    ],
)
def test_scores_match_worked_values(score, expected):
    agent = Latents(torch.tensor([1.0, 0]), torch.tensor([[0.75], [0.25]]), torch.tensor([3.0, 4]))
    target = Latents(torch.tensor([0.0, 1]), torch.tensor([[0.5], [0.5]]), torch.tensor([2.0, 0]))
    assert genrl.similarity(score, agent, target).item() == pytest.approx(expected)


@pytest.mark.parametrize(("alignment", "shifts"), [("sequence", [3, 0]), ("initial", [11, 0]), ("none", [0, 0])])
def test_each_rollout_is_compared_with_targets_that_start_where_it_fits_best(alignment, shifts):
    def latents(positions):
        return Latents(*[positions[..., None]] * 3)

    ramp = torch.arange(13.0)
    late = ramp - 2.9  # follows the targets from step 3, but meets their first state exactly only at step 11
    late[11] = 0
    rollouts = torch.stack([late, ramp], 1)
    rewards = genrl.prompt_rewards("neg_mse", alignment, latents(rollouts), latents(torch.stack([ramp, ramp], 1)))
    torch.testing.assert_close(rewards, -(rollouts - (ramp[:, None] - torch.tensor(shifts)).clamp(min=0)).abs())


def test_a_return_starts_with_the_reward_of_its_own_state():
    returns = genrl.lambda_returns(torch.tensor([1.0, 2, 99]), torch.tensor([99.0, 4, 8]), gamma=0.5, trace=0.25)
    assert returns.tolist() == [1 + 0.5 * (0.75 * 4 + 0.25 * 6), 2 + 0.5 * 8]


def test_the_actor_follows_scaled_returns_from_the_second_state_on(monkeypatch):
    agent = debug_agent("--gamma 0.5 --return-lambda 1 --imagination-horizon 3 --alignment none --num-starts 1")
    agent.begin_behaviour()
    agent.actor.return_range.percentiles[1] = 10
    monkeypatch.setattr(agent, "rewards", lambda *_: torch.tensor([[1.0], [2], [4], [99]]))
    monkeypatch.setattr(agent.critic.slow, "forward", lambda _: torch.full((4, 1), 8.0))
    # The returns are 4, 6 and 8, whose percentiles are 4.2 and 7.8.
    assert agent.behaviour_loss(random_starts(agent))[1]["actor"].item() == pytest.approx(-7 / (9.9 + 0.036))


@pytest.mark.parametrize(("flags", "discrete"), [("", False), ("--task-reward", True)])
def test_the_actors_gradient_comes_through_the_frozen_model(flags, discrete):
    agent = debug_agent(flags, discrete)
    agent.begin_behaviour()
    agent.behaviour_loss(random_starts(agent))[0].backward()
    assert reached_parts(agent) == {"actor", "critic"}
    assert all(weight.grad.any() for weight in agent.actor.parameters())


@pytest.mark.parametrize(("flags", "responds"), [("", False), ("--no-detach-actor-input", True)])
def test_the_gradient_of_an_action_reaches_its_state_only_if_asked(flags, responds):
    agent = debug_agent(flags)
    states = random_starts(agent).requires_grad_()
    agent.actor(states).sum().backward()
    assert (states.grad is not None) == responds


@pytest.mark.parametrize(("starts", "share"), [("uniform", 0), ("mix", 0.5), ("connector", 1)])
def test_data_free_starts_take_whole_latents_from_the_named_source(monkeypatch, starts, share):
    agent = debug_agent(f"--starts {starts} --warmup-steps 0 --num-starts 1000")
    monkeypatch.setattr(agent.connector, "generate", lambda inputs, _: [torch.full((*inputs.shape[:2], 16), 7.0)])
    h, z = agent.data_free_starts().split(16, -1)
    assert not h.any()
    assert set(z.sum(-1).tolist()) <= {4, 7 * 16}
    assert (z == 7).float().mean().item() == pytest.approx(share, abs=0.05)


def test_the_warm_up_splits_the_starts_between_the_policy_and_random_actions(monkeypatch):
    agent, taken = debug_agent("--starts uniform --warmup-steps 3 --warmup-random-share 0.25 --num-starts 1000"), []
    monkeypatch.setattr(agent.actor, "forward", lambda states: torch.full((len(states), 2), 7.0))
    monkeypatch.setattr(agent.world_model, "imagine", lambda state, action: taken.append(action) or state)
    agent.data_free_starts()
    by_policy = (torch.stack(taken) == 7).sum((0, 2))
    assert set(by_policy.tolist()) == {0, 6}
    assert (by_policy == 0).float().mean().item() == pytest.approx(0.25, abs=0.05)


# ---- Learning ----

PROBE = "--encoder thumbnail --image-size 8 --deter-dim 32 --hidden-dim 48 --latents 8 --classes 6 --mlp-layers 1"
PROBE += " --bins 63 --batch-length 8 --embed-every 1 --reconstruction-weight 30 --learning-rate 5e-3"
BEHAVIOUR = "--total-timesteps 40 --batch-length 8 --num-starts 32 --imagination-horizon 10 --num-eval-episodes 3"
# A picture has no gap to cross, and the aligner's noise drowns the shape in a thumbnail's 48 values.
BEHAVIOUR += " --behaviour-learning-rate 3e-3 --no-aligner"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    flags = f"{PROBE} --collect-episodes 100 --pretrain-updates 600 --device cpu --run-dir {folder}"
    genrl.train(settings(genrl, flags), stop_after="pretrain")
    return folder


def normalised_score(model, flags):
    args = settings(genrl, f"{BEHAVIOUR} --init-from {model} --device cpu --run-dir run {flags}")
    return genrl.train(args)["eval/normalized_return"]


@pytest.mark.parametrize("starts", ["data", "mix"])
@pytest.mark.parametrize("goal", ["red-triangle", "blue-circle"])
def test_opposite_prompts_give_opposite_real_behaviour_in_one_frozen_model(model, goal, starts):
    assert normalised_score(model, f"--env-id morph/{goal}-v0 --starts {starts}") > 0.7
    before, after = (checkpoint(folder)["agent"] for folder in (model, Path("run")))
    assert all(after[name].equal(before[name]) for name in before if name.startswith(genrl.MODEL_PARTS))


def test_the_task_reward_is_learned_without_a_prompt(model):
    assert normalised_score(model, "--task-reward") > 0.7


def test_a_prompt_teaches_nothing_without_a_trained_connector(model):
    flags = "--reset connector --pretrain-updates 0 --env-id morph/{0}-v0 --run-dir {0}"
    assert sum(normalised_score(model, flags.format(goal)) for goal in ("red-triangle", "blue-circle")) < 0.8


def test_the_aligner_restores_embeddings_that_are_far_from_the_data(model):
    saved = checkpoint(model)["agent"]
    agent = Agent(*genrl.saved_spaces(saved), genrl.make_args(run_dir=str(model)), torch.device("cpu"))
    agent.load_state_dict(saved)
    clean = agent.prompt.expand(100, -1)
    far = F.normalize(clean + genrl.random_directions(clean), dim=-1)
    assert (agent.aligned(far) @ agent.prompt).mean() > 0.95
    agent.args.aligner = False
    assert (agent.aligned(far) @ agent.prompt).mean() < 0.75


# ---- Devices ----


class OneBatch:
    def __init__(self, agent):
        self.sample = lambda _: random_batch(agent, length=8)


@pytest.mark.parametrize(("flags", "discrete"), [("", False), (f"{CONV} --starts mix --warmup-steps 1", True)])
def test_updates_never_read_the_device(flags, discrete, fused_on_meta):
    agent = debug_agent(flags, discrete, "meta")
    data, optimizers = OneBatch(agent), agent.make_optimizers()
    losses = agent.pretrain(data, optimizers)
    agent.begin_behaviour()
    assert {loss.is_meta for loss in (losses | agent.learn_behaviour(data, optimizers)).values()} == {True}


def test_each_loss_traces_as_one_graph_and_draws_fresh_noise():
    torch.compiler.reset()
    agent = debug_agent("--imagination-horizon 2 --alignment initial --score combo")
    agent.begin_behaviour()
    for loss, inputs in {
        agent.pretraining_loss: random_batch(agent, 8),
        agent.behaviour_loss: random_starts(agent),
    }.items():
        traced = torch.compile(loss, backend="eager", fullgraph=True)
        assert traced(inputs)[0] != traced(inputs)[0]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("flags", ["--device cuda", "--device cuda --compile"])
def test_a_run_moves_to_the_gpu_and_back(flags):
    torch.compiler.reset()
    for budget, mode in ((4, "--device cpu"), (20, flags), (24, "--device cpu")):
        genrl.train(settings(genrl, f"--preset debug --run-dir run --total-timesteps {budget} {mode}"))
    assert metrics("run")[-1]["step"] == 24
