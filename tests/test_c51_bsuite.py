"""The agent: its update, spectral norms, exploration and probes."""

import math
import shutil

import numpy as np
import probes  # noqa: F401 (registers the environments)
import pytest
import torch
import torch.nn.functional as F
from runs import c51, checkpoint, metrics

from c51_bsuite import (
    Novelty,
    QuickAdam,
    ReturnRange,
    Stack,
    UserError,
    bald,
    collect,
    effective_rank,
    epsilon,
    learn,
    plan_stacks,
    project,
    shift,
    train,
    vote,
)

BREAKOUT = "--env-id MinAtar/Breakout-v0"
EVERY_KIND = [
    "--env-id catch/0-1 --double-q --spectral-norm full --priority loss --frame-stack 2",
    "--env-id deep_sea/0-1 --ensemble-size 3 --prior-scale 2 --mask-probability 0.5 --priority bald --frame-stack 2 "
    "--novelty-bonus 1",
    f"{BREAKOUT} --agent dqn --dropout 0.1 --priority variance --random-shift 1 --spectral-norm 0,-2L "
    "--divide-by-norm learning_rate --novelty-bonus 1",
]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def stack_after(steps, flags="", device="cpu"):
    args = c51(f"--preset debug --learning-starts 20 {flags}")
    stack = Stack(*next(iter(plan_stacks(args).items())), args, torch.device(device))
    for _ in range(steps):
        collect(stack)
        learn(stack)
    return stack


def batch_of(stack, size=8):
    return stack.replay.sample_each(torch.from_numpy(stack.agents), stack.live.draw(size))


def q_values(agent, obs):
    """In the environment's units, [N, M, B, A]."""
    outputs = agent.outputs(agent.online, agent.online.prepare(obs), [])
    return agent.values(outputs).detach() * agent.unit[:, None, None, None]


# ---- The update ----


@pytest.mark.parametrize(("reward", "atom"), [(-1, 0), (-0.75, 1), (0, 4), (1, 8), (5, 8), (-5, 0)])
def test_a_terminal_reward_on_an_atom_or_past_an_edge_is_one_hot(reward, atom):
    projected = project(torch.randn(32, 9).softmax(-1), torch.full((32, 9), float(reward)), -1, 1)
    torch.testing.assert_close(projected, F.one_hot(torch.full((32,), atom), 9).float())


@pytest.mark.parametrize("discount", [0, 0.99, 1])
def test_the_projection_is_the_triangular_kernel(discount):
    atoms, probabilities = torch.linspace(-10, 10, 51), torch.randn(64, 51).softmax(-1)
    values = torch.cat([4 * torch.randn(63, 1), torch.zeros(1, 1)]) + discount * atoms
    kernel = (1 - (values.clamp(-10, 10)[:, :, None] - atoms).abs() / 0.4).clamp(min=0)
    projected = project(probabilities, values, -10, 10)
    torch.testing.assert_close(projected, (probabilities[:, :, None] * kernel).sum(1), atol=2e-5, rtol=0)
    torch.testing.assert_close(projected.sum(1), torch.ones(64))


@pytest.mark.parametrize(("flags", "share"), [("--decay-updates 10", 0.5), ("--decay-updates 0", 1)])
def test_the_learning_rate_falls_with_the_square_root_of_the_updates(flags, share):
    stack = stack_after(49, f"--train-frequency 1 --learning-rate 0.01 {flags}")
    assert stack.updates == 30
    assert stack.live.optimizer.param_groups[0]["lr"] == pytest.approx(0.01 * share)


def with_outputs(flags, online, target, reward):
    """The loss of action 0, with a discount of a half, when the networks give these outputs in every state."""
    stack = stack_after(5, f"--env-id Echo-v0 {flags}")
    for network, outputs in ((stack.live.online, online), (stack.live.target, target)):
        network.layers[-1].weight.data.zero_()
        network.layers[-1].bias.data[:] = torch.as_tensor(outputs).flatten()
    stack.live.unit.fill_(2)
    ones = torch.ones(1, 8)
    batch = batch_of(stack)._replace(action=0 * ones.long(), reward=2 * reward * ones, discount=ones / 2)
    return stack.live.loss(batch, [])[0].item()


@pytest.mark.parametrize(("flags", "next_value"), [("", 6), ("--double-q", 4)])
def test_the_dqn_loss_by_hand(flags, next_value):
    loss = with_outputs(f"--agent dqn {flags}", online=[1, 2], target=[6, 4], reward=3)
    assert loss == pytest.approx((3 + next_value / 2 - 1) ** 2)


@pytest.mark.parametrize(("flags", "target"), [("", [0.025, 0.375, 0.6]), ("--double-q", [0.2, 0.6875, 0.1125])])
def test_the_c51_loss_by_hand(flags, target):
    # The atoms -1, 0 and 1 move to -0.25, 0.25 and 0.75.
    online, slow = (
        torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.2, 0.7]]),
        torch.tensor([[0.1, 0.15, 0.75], [0.8, 0.075, 0.125]]),
    )
    loss = with_outputs(f"--n-atoms 3 {flags}", online.log(), slow.log(), reward=0.25)
    assert loss == pytest.approx(-(torch.tensor(target) * online[0].log()).sum().item())


@pytest.mark.parametrize("agent", ["c51", "dqn"])
@pytest.mark.parametrize(("env_id", "terminal"), [("DiscreteTerminal-v0", True), ("DiscreteTimeLimit-v0", False)])
def test_time_limits_bootstrap_and_terminals_do_not(agent, env_id, terminal):
    flags = f"--env-id {env_id} --agent {agent} --gamma 0.5 --n-step 1 --learning-rate 0.01 --train-frequency 1"
    stack = stack_after(400, f"{flags} --end-e 1 --target-network-frequency 20")
    values = q_values(stack.live, torch.arange(4.0).view(1, 4, 1, 1))[0, 0].amax(1).tolist()
    assert values[2] == pytest.approx(1, abs=0.1) if terminal else values[2] > 1.4
    assert values[1] == pytest.approx(1 + values[2] / 2, abs=0.1)


def test_the_quick_adam_is_torchs_under_a_schedule_and_with_a_weight_that_joins_late():
    ours, theirs = ([torch.ones(3, requires_grad=True) for _ in range(2)] for _ in range(2))
    optimizers = QuickAdam(ours, 0.1, 0.01), torch.optim.Adam(theirs, 0.1, eps=0.01, fused=True)
    for weights, optimizer in zip((ours, theirs), optimizers, strict=True):
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for step in range(6):
            optimizer.zero_grad()
            sum(weight.square().sum() for weight in weights[: 1 + step // 3]).backward()
            optimizer.step()
            schedule.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert (ours[0] < ours[1]).all()


def test_the_range_is_the_largest_discounted_stretch_of_an_episode():
    tracker = ReturnRange(3, gamma=0.5)
    for rewards in ([-1, 1, -4], [2, 1, -4], [2, 1, 1]):
        tracker.observe(np.array(rewards), ended=np.array([False, True, False]))
    assert tracker.largest.tolist() == [3, 1, 6]


@pytest.mark.parametrize(("flags", "learns"), [("", True), ("--no-adaptive-support", False)])
def test_it_learns_at_the_extreme_reward_scales_only_with_an_adaptive_support(flags, learns):
    ids = "bandit_scale/0-3,bandit_scale/16-19"
    stack = stack_after(600, f"--env-id {ids} --end-e 0.5 --batch-size 32 --learning-rate 0.01 {flags}")
    actions = stack.live.act(stack.envs.frames, False, 0, []).tolist()
    rewards = [env.layers[-1]._rewards[action] for env, action in zip(stack.envs.each, actions, strict=True)]
    assert (min(rewards) == 1) == learns


@pytest.mark.parametrize("flags", EVERY_KIND)
def test_an_update_moves_every_weight_and_no_prior(flags):
    first, last = (stack_after(steps, flags).live for steps in (0, 60))
    for (name, before), after in zip(first.named_parameters(), last.parameters(), strict=True):
        assert name.startswith("target") or torch.equal(before, after) == name.startswith("prior"), name


@pytest.mark.parametrize("flags", EVERY_KIND)
def test_an_update_reads_nothing_from_the_device_and_its_loss_is_one_graph(flags, fused_on_meta):
    stack = stack_after(10, flags)
    torch.compiler.reset()
    traced = torch.compile(stack.live.loss, backend="aot_eager", fullgraph=True)
    inputs = batch_of(stack), stack.live.dropout_masks(8)
    torch.testing.assert_close(traced(*inputs), stack.live.loss(*inputs))

    meta = stack_after(0, flags, device="meta")
    meta.replay.num_rows = meta.replay.num_ends = 10
    assert meta.live.update(meta.replay, torch.from_numpy(meta.agents).to("meta"), 0, 0)["losses/loss"].is_meta


@pytest.mark.parametrize(
    "mode",
    [
        pytest.param("--device cpu --compile", marks=pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")),
        pytest.param("--device cuda", marks=needs_cuda),
        pytest.param("--device cuda --compile", marks=needs_cuda),
    ],
)
def test_a_run_moves_to_another_device_or_mode_and_back(mode):
    torch.compiler.reset()
    for budget, flags in ((220, "--device cpu"), (260, mode), (300, "--device cpu --no-compile")):
        train(c51(f"--preset debug --env-id CartPole-v1 --run-dir run --total-timesteps {budget} {flags}"))
    assert checkpoint("run")["current.updates"] == 50


# ---- Spectral norm ----


def exact_norms(layer):
    """The top singular value of each network's whole linear map."""
    size = math.prod(layer.input_shape)
    basis = torch.eye(size).view(1, size, *layer.input_shape).expand(len(layer.weight), -1, *layer.input_shape)
    return torch.linalg.matrix_norm((layer(basis) - layer.bias).detach().flatten(2), 2)


@pytest.mark.parametrize("steps", [0, 100])
def test_tracked_norms_are_the_operators_from_the_start(steps):
    stack = stack_after(steps, f"{BREAKOUT} --convs 4x3/2,3x2 --ensemble-size 2 --spectral-norm fullL")
    for layer in stack.live.online.layers:
        torch.testing.assert_close(layer.norm, exact_norms(layer), rtol=0.03, atol=0)
    kernels = (first := stack.live.online.layers[0]).weight.flatten(2)
    assert (first.norm > 1.05 * torch.linalg.matrix_norm(kernels, 2)).all()


@pytest.mark.parametrize(
    ("flags", "norm"), [("", 1), ("--lipschitz-k 9", 9), ("--lipschitz-k 9 --leave-smaller", None)]
)
def test_only_the_named_layers_are_normalised(flags, norm):
    plain, named = (stack_after(0, f"{BREAKOUT} {spec}").live for spec in ("", f"--spectral-norm 0,-2,-3L {flags}"))
    for number, (before, after) in enumerate(zip(plain.online.layers, named.online.layers, strict=True)):
        expected = norm if norm and number in (0, 2) else exact_norms(before).item()
        assert exact_norms(after).item() == pytest.approx(expected, rel=0.01)


def test_the_gradient_passes_through_a_dense_layers_norm():
    layer = stack_after(0, "--spectral-norm -2").live.online.layers[-2]
    for _ in range(1000):
        layer.power_iteration()
    x = torch.randn(1, 5, 16)
    exact = x @ layer.weight / torch.linalg.matrix_norm(layer.weight, 2)
    gradients = [torch.autograd.grad(y.square().sum(), layer.weight)[0] for y in ((layer(x) + layer(x)) / 2, exact)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("division", ["learning_rate", "gradient"])
def test_the_norm_divides_the_step_or_the_gradient_of_its_layer_alone(division):
    steps, moments = [], []
    for flags in ("", f"--divide-by-norm {division}"):
        stack = stack_after(10, f"--env-id catch/0-1 --spectral-norm -2L --lipschitz-k 0.5 {flags}")
        agent, excess = stack.live, 2 * stack.live.online.layers[-2].norm[:, None, None]
        agent.descend(agent.loss(batch_of(stack), [])[0])
        steps.append([a - b for a, b in zip(agent.online.parameters(), agent.target.parameters(), strict=True)])
        moments.append([agent.optimizer.state[weight]["exp_avg"] for weight in agent.online.parameters()])
    plain, divided = steps if division == "learning_rate" else moments
    plain[2] = plain[2] / excess
    torch.testing.assert_close(divided, plain, atol=1e-7, rtol=1e-4)


@pytest.mark.parametrize("spec", ["-4", "3", "-2,1", "-2X", "-1,"])
def test_a_wrong_layer_is_refused(spec):
    with pytest.raises(UserError, match="from -3 to -1"):
        stack_after(0, f"--spectral-norm={spec}")


# ---- Probes ----


@pytest.mark.parametrize("env_id", ["catch/0", "deep_sea/0"])
def test_a_linear_networks_jacobian_norm_is_that_of_the_chosen_weights(env_id):
    stack = stack_after(30, f"--env-id {env_id} --agent dqn --hidden ,")
    obs, agent = batch_of(stack).obs, stack.live
    norms = agent.unit * agent.online.layers[0].weight[0].norm(dim=0)[q_values(agent, obs).argmax(-1)]
    probed = agent.probe(obs)
    torch.testing.assert_close(
        [probed["probes/jacobian_norm"], probed["probes/jacobian_norm_max"]], [norms.mean(), norms.max()]
    )


def test_the_effective_rank_counts_singular_values():
    spectra = torch.tensor([[1, 1, 1, 1], [100, 5, 0.5, 0.1], [0, 0, 0, 0]])
    assert effective_rank(torch.linalg.qr(torch.randn(40, 4)).Q @ spectra.diag_embed()).tolist() == [4, 2, 0]


def test_probes_are_logged_and_do_not_change_training():
    for every in (100, 600):
        train(c51(f"--preset debug --env-id CartPole-v1 --spectral-norm -2,-3L --log-every {every} --run-dir {every}"))
    torch.testing.assert_close(checkpoint("100")["agent"], checkpoint("600")["agent"], rtol=0, atol=0)
    tags = {tag for tag in metrics("100")[0] if tag.startswith("probes/")}
    assert tags == {
        f"probes/{name}" for name in ("norm_-2", "norm_-3", "jacobian_norm", "jacobian_norm_max", "feature_rank")
    }


# ---- Exploration ----


@pytest.mark.parametrize(("decay", "halfway"), [("linear", 0.505), ("geometric", 0.1)])
def test_epsilon_holds_through_the_warm_up_and_arrives_at_its_step(decay, halfway):
    args = c51(f"--epsilon-decay {decay} --start-e 1 --end-e 0.01 --learning-starts 100 --exploration-steps 300")
    assert [epsilon(args, step) for step in (0, 100, 200, 300, 999)] == pytest.approx([1, 1, halfway, 0.01, 0.01])


@pytest.mark.parametrize("encode", [lambda places: places[..., None], lambda places: 5.0 * F.one_hot(places, 4)])
def test_novelty_counts_each_agents_tries_of_an_action_whatever_the_inputs_scale(encode):
    novelty = Novelty(count=2, inputs=4, num_actions=2)
    for places, actions in (([0, 1], [0, 1]), ([0, 1], [0, 0]), ([3, 1], [1, 1])):
        novelty.record(encode(torch.tensor(places)[:, None]), torch.tensor(actions))
    tries = torch.tensor([[[2, 0], [0, 0], [0, 0], [0, 1]], [[0, 0], [1, 2], [0, 0], [0, 0]]])
    torch.testing.assert_close(novelty(encode(torch.arange(4).expand(2, 4)))[:, 0], 1 / (1 + tries) ** 2)


def test_novelty_fades_as_fast_on_a_picture_as_on_one_input():
    novelty, picture = Novelty(count=1, inputs=3 * 8 * 8, num_actions=2), torch.rand(1, 1, 3, 8, 8) + 0.1
    for _ in range(9):
        novelty.record(picture, torch.tensor([0]))
    assert novelty(picture).flatten().tolist() == pytest.approx([0.01, 1], rel=1e-3)


def test_the_bonus_chooses_the_next_action_and_adds_to_its_value(monkeypatch):
    monkeypatch.setattr(Novelty, "forward", lambda _, x: torch.tensor([0.1, 0.9]).expand(1, 1, x.shape[1], 2))
    loss = with_outputs("--agent dqn --novelty-bonus 10", online=[1, 2], target=[6, 4], reward=3)
    assert loss == pytest.approx((3 + (4 + 9) / 2 - 1) ** 2)


def test_only_exploring_sees_the_bonus_and_counts_a_try():
    stack = stack_after(0, "--env-id bandit/0")
    greedy, curious = (
        [stack.live.act(stack.envs.frames, explore, 0, []).item() for _ in range(11)] for explore in (False, True)
    )
    assert len(set(greedy)) == 1
    assert sorted(curious) == list(range(11))


def test_the_bonus_finds_deep_seas_treasure_and_keeps_to_it():
    flags = "--hidden 64,64 --batch-size 32 --train-frequency 4 --buffer-size 5000 --exploration-steps 100"
    stack = stack_after(5000, f"--env-id deep_sea/0 {flags}")
    assert np.mean([total for total, _ in stack.envs.completed[-50:]]) > 0.5  # random actions get 0.001


def test_the_majority_wins_a_vote_and_the_mean_breaks_a_tie():
    values = torch.tensor(
        [[[1.0, 0, 0], [1, 0, 0], [0, 9, 0], [0, 0, 1]], [[1, 0, 0], [1, 0, 0.9], [0, 2, 0], [9, 10, 0]]]
    )
    assert vote(values).tolist() == [0, 1]


def test_bald_is_zero_for_shared_doubt_and_high_for_disagreement():
    probabilities = torch.tensor([[[[0.5, 0.5], [1, 0]], [[0.5, 0.5], [0, 1]]]])
    assert bald(probabilities)[0].tolist() == pytest.approx([0, math.log(2)])


def test_members_and_priors_differ_and_one_member_leads_each_episode():
    stack = stack_after(0, "--ensemble-size 5 --prior-scale 3 --start-e 0 --end-e 0 --learning-starts 1000")
    weights = torch.cat([network.layers[0].weight for network in (stack.live.online, stack.live.prior)])
    assert len(weights.unique(dim=0)) == 10
    leaders = []
    for _ in range(90):
        leaders.append(leader := stack.live.leader.item())
        wanted = q_values(stack.live, torch.tensor(stack.envs.frames)[None])[0, leader, 0].argmax()
        collect(stack)
        assert stack.replay.columns["action"][stack.step] == wanted
    assert {len(set(episode)) for episode in np.reshape(leaders, (10, 9))} == {1}
    assert len(set(leaders)) > 2


def test_a_member_learns_nothing_from_masked_transitions():
    stack = stack_after(400, "--ensemble-size 2 --mask-probability 0.25 --learning-starts 1000")
    assert stack.replay.columns["mask"][1:401].float().mean() == pytest.approx(0.25, abs=0.05)
    batch = batch_of(stack, 64)
    stack.live.loss(batch._replace(weight=batch.weight * torch.tensor([[1], [0]])), [])[0].backward()
    assert stack.live.online.layers[0].weight.grad.flatten(1).any(1).tolist() == [True, False]


@pytest.mark.parametrize("explore", [True, False])
def test_dropout_varies_the_actions_only_while_exploring(explore):
    stack = stack_after(0, "--dropout 0.5")
    assert (len({stack.live.act(stack.envs.frames, explore, 0, []).item() for _ in range(30)}) > 1) == explore


def test_a_shift_moves_a_whole_stack_by_every_offset_in_range():
    images = torch.arange(2 * 5 * 6.0).view(1, 1, 2, 1, 5, 6).expand(1, 200, -1, -1, -1, -1)
    padded = F.pad(images[0, 0], (1, 1, 1, 1), mode="replicate")
    windows = torch.stack([padded[..., top : top + 5, left : left + 6] for top in range(3) for left in range(3)])
    assert torch.equal(shift(images, torch.rand(1, 200, 2), 1)[0].unique(dim=0), windows.unique(dim=0))
