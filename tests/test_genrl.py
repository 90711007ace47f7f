"""genrl.py's networks, losses, learning and stages. test_genrl_data.py covers its episodes, encoders and prompts."""

import json
import math
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import probes  # noqa: F401 (registers its environments)
import pytest
import torch
import torch.nn.functional as F
import user_envs  # noqa: F401 (likewise)
from edits import load as load_copy
from moviepy import VideoFileClip
from runs import ROOT, assert_same_run, checkpoint, metrics, settings, stopped_at
from torch.distributions import Categorical, kl_divergence

import genrl
from genrl import Actions, Agent, Batch, Episode, Latents, Space
from solorl_tasks.shapes import Morph

BRIEF = "--pretrain-updates 2 --total-timesteps 4"
LN2, LN3 = math.log(2), math.log(3)


def run(flags="", run_dir="run"):
    genrl.main(f"--preset debug --device cpu --run-dir {run_dir} {flags}".split())


def changed_parts(run_dir, other):
    weights, others = checkpoint(run_dir)["agent"], checkpoint(other)["agent"]
    return {
        name.split(".")[0] for name in weights.keys() - {"connector.prompt"} if not weights[name].equal(others[name])
    }


@pytest.fixture(autouse=True)
def no_prompt_videos(request, monkeypatch):
    """Starting ffmpeg would take most of these runs' time."""
    if "videos" not in request.node.name:
        monkeypatch.setattr(genrl, "write_video", lambda *_, **__: None)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    run(run_dir=(folder := tmp_path_factory.mktemp("source")))
    return folder


def debug_agent(flags="", discrete=False, device="cpu"):
    args = settings(genrl, f"--preset debug {flags}")
    agent = Agent(Actions(2, discrete), Space(0, 6), args, torch.device(device))
    with torch.no_grad():
        for weight in agent.parameters():  # or the layers that start at zero would hide what lies behind them
            weight.add_(0.3 * torch.randn_like(weight))
        agent.connector.prompt.fill_(6**-0.5)
    return agent


def random_batch(agent, length=16):
    side = agent.args.image_size
    frames = torch.randint(256, (length, 3, 3, side, side), dtype=torch.uint8)
    embeddings = F.normalize(torch.randn(length // 8, 3, 6), dim=-1)
    return Batch(*(x.to(agent.device) for x in (frames, torch.rand(length, 3, 2), torch.rand(length, 3), embeddings)))


def random_starts(agent):
    return torch.rand(agent.args.num_starts, sum(agent.world_model.sizes), device=agent.device)


# ---- Networks and losses ----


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
    monkeypatch.setattr(genrl, "sample", lambda probs, _: genrl.mode(probs))
    agent = debug_agent()
    episode, model = Episode(genrl.make_env(agent.args), 0), agent.world_model
    states, action = [torch.zeros(1, agent.state_dim)], torch.zeros(1, 2)
    for _ in range(5):
        action, state = agent(episode.frames[-1][None, None], states[-1], action, None)
        states.append(state)
        episode.step(action[0].detach())
    frames, actions = (torch.stack(column[:5])[:, None] for column in (episode.frames, episode.actions))
    actions[0] = 1  # a window's first action led to it from a state that it does not have
    torch.testing.assert_close(model.observe(genrl.mode(model.encode(frames)), actions), torch.stack(states[1:]))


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
    gradients = []
    for scale in (1, -1000):
        torch.manual_seed(0)
        batch = random_batch(agent := debug_agent())
        agent.descend(agent.pretraining_loss, batch._replace(rewards=scale * batch.rewards), ["world_model"], 1e-3)
        gradients.append(agent.world_model_optimizer.state[agent.world_model.project.weight]["exp_avg"])
    assert 0 < gradients[0].norm() < 1e-3
    assert gradients[0].equal(gradients[1])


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
def test_the_behaviour_gets_a_clipped_gradient_through_the_frozen_model(flags, discrete):
    agent = debug_agent(f"--behaviour-grad-clip 1e-3 {flags}", discrete)
    agent.begin_behaviour()
    agent.update_behaviour(random_starts(agent), 1)
    assert all(weight.grad is None for weight in agent.parameters())
    for optimizer in (agent.actor_optimizer, agent.critic_optimizer):
        moments = [state["exp_avg"].flatten() for state in optimizer.state.values()]
        assert all(moment.any() for moment in moments)
        assert torch.cat(moments).norm().item() == pytest.approx(1e-4, rel=1e-2)  # a tenth of the gradient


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


@pytest.mark.parametrize(("flags", "discrete"), [("", False), ("--conv-depth 2 --image-size 64 --starts mix", True)])
def test_updates_never_read_the_device(flags, discrete, fused_on_meta):
    agent = debug_agent(f"--imagination-horizon 2 --alignment initial --warmup-steps 1 {flags}", discrete, "meta")
    data = SimpleNamespace(sample=lambda _: random_batch(agent, length=8))
    losses = agent.update_model(data.sample(3))
    agent.begin_behaviour()
    losses |= agent.update_behaviour(agent.data_free_starts() if flags else agent.starts_from_data(data), 0)
    assert {loss.is_meta for loss in losses.values()} == {True}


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
    genrl.main([*flags.split(), "--stop-after", "pretrain"])
    return folder


def normalised_score(model, flags):
    args = settings(genrl, f"{BEHAVIOUR} --init-from {model} --device cpu --run-dir run {flags}")
    return genrl.train(args)["eval/normalized_return"]


@pytest.mark.parametrize(("goal", "starts"), [("red-triangle", "data"), ("blue-circle", "mix")])
def test_opposite_prompts_give_opposite_real_behaviour_in_one_frozen_model(model, goal, starts):
    assert normalised_score(model, f"--env-id morph/{goal}-v0 --starts {starts}") > 0.7
    assert changed_parts("run", model) == {"actor", "critic"}


def test_the_task_reward_is_learned_without_a_prompt(model):
    assert normalised_score(model, "--task-reward") > 0.7


def test_a_prompt_teaches_nothing_without_a_trained_connector(model):
    flags = "--reset connector --pretrain-updates 0 --env-id morph/{0}-v0 --run-dir {0}"
    assert sum(normalised_score(model, flags.format(goal)) for goal in ("red-triangle", "blue-circle")) < 0.8


def test_the_aligner_restores_embeddings_that_are_far_from_the_data(model):
    agent = genrl.load_policy(model).network
    prompt = agent.connector.prompt
    far = F.normalize(prompt + genrl.random_directions(prompt.expand(100, -1)), dim=-1)
    assert (far @ prompt).mean() < 0.75 < 0.95 < (agent.aligned(far) @ prompt).mean()


# ---- Stages, and starting from another run ----


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--prompt up --task-reward", "only one"),
        ("--encoder none", "no connector"),
        ("--task-reward --starts mix", "no connector"),
        ("--encoder stored", "--data-dir"),
        ("--env-id none", "--data-dir"),
        ("--env-id Dot-v0", "no prompt of its own"),
        ("--env-id Cue-v0", "draws no frames: GenRL needs a camera"),
        ('--env-id Puck-v0 --env-kwargs {"sees":"robot"}', "cannot see arm.*--obs-keys head,wrist$"),
        ('--env-id Puck-v0 --env-kwargs {"sees":"robot"} --obs-keys arm', "no image to see: GenRL needs a camera"),
        ("--expert-return 1", "larger --expert-return"),
        ("--imagination-horizon 8", "--imagination-horizon must be at least 9"),
        ("--conv-depth 2", "--image-size 64"),
        ("--bins 4", "odd"),
        ("--pretrain-updates 0", "--init-from"),
        ("--init-from SOURCE --reset wings", "wings"),
        ("--init-from SOURCE --freeze actor,critic", "nothing to learn"),
        ("--init-from SOURCE --hidden-dim 8", "does not fit"),
    ],
)
def test_bad_input_is_named_before_a_run_exists(flags, cause, source):
    with pytest.raises(SystemExit, match=f"^error: .*{cause}"):
        run(flags.replace("SOURCE", str(source)))
    assert not Path("run").exists()


def test_stage_by_stage_is_one_run_and_shows_videos_of_the_prompt_before_training_on_it(source):
    for stage, made in dict(data="*.npz", embed="*.npy", pretrain="prompt.mp4").items():
        assert not list(Path().rglob(made))
        run(f"--stop-after {stage}")
        assert list(Path().rglob(made))
    assert checkpoint("run")["step"] == 10
    with VideoFileClip("run/prompt.mp4") as clip:
        frames = np.stack(list(clip.iter_frames()))
    assert len(frames) == pytest.approx(11, abs=1)  # moviepy rounds the duration
    assert frames[:, :8, :8].min() > 200 > frames[:, 140, 128].min()  # a figure on white
    genrl.main(["--run-dir", "run"])
    assert_same_run("run", source)


@pytest.mark.parametrize(("step", "after"), [(0, 1), (0, 5), (10, 0)], ids=["data", "embed", "pretrained"])
def test_each_stage_resumes_exactly_with_any_random_numbers(source, monkeypatch, step, after):
    env_step, descend = Morph.step, genrl.Agent.descend

    def draw():
        return np.random.rand() + random.random()

    def noisy_descend(agent, *args, **kwargs):
        agent.actor.net[-1].bias.data += 0.01 * draw()
        return descend(agent, *args, **kwargs)

    monkeypatch.setattr(Morph, "step", lambda env, action: env_step(env, action + draw() - 1))
    monkeypatch.setattr(genrl.Agent, "descend", noisy_descend)
    run(run_dir="unbroken")
    with stopped_at(genrl, step, after):
        run()
    draw()
    run()
    assert_same_run("run", "unbroken")
    assert metrics("run") != metrics(source)


def test_a_part_that_a_copy_names_is_trained(source):
    text = (ROOT / "genrl.py").read_text().replace('"aligner")\nBEHAVIOUR', '"aligner", "probe")\nBEHAVIOUR')
    text = text.replace("self.state_dim = sum", "self.probe = nn.Linear(1, 1); self.state_dim = sum")
    text = text.replace("weights = LOSS_", 'terms["probe"] = self.probe(torch.ones(1)).square().sum(); weights = LOSS_')
    load_copy(text).main(f"--init-from {source} --reset probe --total-timesteps 9 --device cpu --run-dir copy".split())
    losses = [line["losses/probe"] for line in metrics("copy") if "losses/probe" in line]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("part", [*genrl.MODEL_PARTS, *genrl.BEHAVIOUR_PARTS])
def test_each_part_can_be_frozen_or_reset(source, part):
    run(f"--init-from {source} --freeze {part} {BRIEF}", "frozen")
    assert changed_parts("frozen", source) == {*genrl.MODEL_PARTS, *genrl.BEHAVIOUR_PARTS} - {part}
    run(f"--init-from {source} --reset {part} --stop-after data", "reset")
    assert changed_parts("reset", source) == {part}
    pretrains = json.loads(Path("reset/args.json").read_text())["pretrain_updates"] > 0
    assert pretrains == (part in genrl.MODEL_PARTS)


def test_a_source_passes_on_its_settings_but_no_goal_and_its_data_only_to_the_same_dynamics(source):
    run(f"--init-from {source} --task-reward --score cosine --total-timesteps 1")
    same = settings(genrl, "--init-from run --env-id morph/blue-circle-v0")
    assert (same.score, same.task_reward, same.data_dir) == ("cosine", False, str(source / "episodes/train"))
    assert (same.pretrain_updates, same.total_timesteps) == (0, 20)
    other = settings(genrl, f"--init-from {source} --env-id dm_control/reacher-easy-v0")
    assert (other.data_dir, other.action_repeat) == (None, 8)


def test_a_data_free_run_reads_no_episodes_and_outlives_its_source(source):
    shutil.copytree(source, "source", ignore=shutil.ignore_patterns("episodes"))
    run(flags := "--init-from source/best.pt --starts mix --env-id morph/blue-circle-v0 --total-timesteps 2")
    shutil.rmtree("source")
    run(f"{flags}0")
    assert checkpoint("run")["step"] == 20
    assert not list(Path().rglob("*.npz"))


def test_the_three_returns_are_logged_side_by_side(source):
    run(f"--init-from {source} --total-timesteps 1 --random-return -10 --expert-return 30")
    last = metrics("run")[-1]
    assert last["eval/normalized_return"] == (last["eval/episodic_return"] + 10) / 40
    assert 0 < last["eval/imagined_return"] <= 10  # a horizon of scores that are at most 1


@pytest.mark.parametrize("options", [{}, dict(sees="camera", actions="axes")])
def test_a_loaded_policy_scores_what_an_evaluation_does_and_exports(options):
    flags = f"--env-id Puck-v0 --env-kwargs {json.dumps(options).replace(' ', '')} --task-reward {BRIEF}"
    run(f"{flags} --action-repeat 2 --max-episode-steps 17 --num-eval-episodes 4 --behaviour-learning-rate 0.1")
    env = gym.make("Puck-v0", 17, render_mode="rgb_array", disable_env_checker=True, **options)
    generator, policy = torch.get_rng_state(), genrl.load_policy("run/best.pt")
    returns, actions = np.zeros(4), set()
    for number in range(4):
        obs, done = env.reset(seed=(seed := genrl.evaluation_seed(policy.args, number)))[0], False
        policy.reset(seed)
        while not done:
            obs, reward, _, done, _ = env.step(action := policy(obs if options else env.render()))
            returns[number] += reward
            actions.add(str(action))
    assert returns.mean() == pytest.approx(metrics("run")[-1]["eval/episodic_return"])
    assert len(actions) > 1
    assert torch.get_rng_state().equal(generator)
    program = torch.export.export(policy.network, policy.inputs)
    assert "aten.rand" not in str(program.graph)
    torch.testing.assert_close(program.module()(*policy.inputs), policy.network(*policy.inputs))


@pytest.mark.parametrize(("sizes", "discrete"), [({}, False), (dict(conv_depth=2, image_size=64), True)])
def test_the_exported_network_takes_any_batch(sizes, discrete):
    args = genrl.make_args(preset="debug", **sizes)
    agent = genrl.Agent(genrl.Actions(3, discrete), genrl.Space(0, 8), args, torch.device("cpu"))
    for weight in agent.parameters():  # or every first action would be zero
        weight.data.normal_(0, 0.3)
    frames = torch.randint(256, (5, 1, 3, args.image_size, args.image_size), dtype=torch.uint8)
    rows = (frames, torch.randn(5, agent.state_dim), torch.rand(5, 3), torch.rand(5, 1, args.latents))
    shapes = [{0: torch.export.Dim("batch")}] * len(rows)
    network = torch.export.export(agent, tuple(part[:2].clone() for part in rows), dynamic_shapes=shapes).module()
    singly = [agent(*(part[[row]] for part in rows)) for row in range(5)]
    for count in (1, 5):
        expected = tuple(map(torch.cat, zip(*singly[:count], strict=True)))
        torch.testing.assert_close(network(*(part[:count] for part in rows)), expected, atol=1e-4, rtol=1e-4)
