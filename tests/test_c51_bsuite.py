"""Plain C51: its update, spectral norms and probes, its environments, and which old runs are its own."""

import gzip
import json
import math
import shutil
import sys
from pathlib import Path
from urllib.error import URLError

import gymnasium as gym
import numpy as np
import pandas as pd
import probes  # noqa: F401 (registers the environments)
import pytest
import torch
import torch.nn.functional as F
from bsuite import bsuite, sweep
from bsuite.logging import csv_load, csv_logging
from bsuite.utils import datasets
from edits import load
from gymnasium.spaces import Box, MultiBinary, MultiDiscrete
from runs import ROOT, assert_same_run, checkpoint, metrics, settings, stopped_at

import c51_bsuite
from c51_bsuite import EVAL_STREAM, Agent, BsuiteEnv, effective_rank, epsilon, load_policy, make_env, project, shift
from common import UserError
from common.replay import Batch
from solorl_tasks.bsuite import mnist_checksum, read_mnist, requested_ids
from solorl_tasks.bsuite_scores import bsuite_scores, is_solved, settled_ids, write_csv
from solorl_tasks.one_task import Episodes
from solorl_tools.migrate import main as migrate
from solorl_tools.migrations.c51_bsuite import is_plain

BREAKOUT = "--env-id MinAtar/Breakout-v0"
EVERY_KIND = [
    "--double-q --spectral-norm full",
    f"{BREAKOUT} --agent dqn --random-shift 1 --spectral-norm 0,-2L --divide-by-norm learning_rate",
]
EXPERIMENTS = sorted({name.split("/")[0] for name in sweep.SWEEP})
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def refuse(*_):
        raise URLError("offline")

    monkeypatch.setattr(datasets, "urlretrieve", refuse)
    read_mnist.cache_clear()
    mnist_checksum.cache_clear()


@pytest.fixture
def short_ids(monkeypatch):
    """Every id ends after 20 episodes."""
    monkeypatch.setattr(sweep, "EPISODES", dict.fromkeys(sweep.SWEEP, 20))


def debug(flags=""):
    return settings(c51_bsuite, f"--preset debug --device cpu {flags}")


def train(flags, run_dir="run"):
    return c51_bsuite.train(debug(f"--learning-starts 20 --run-dir {run_dir} {flags}"))


def puck(**options):
    return "--env-id user_envs:Puck-v0 --env-kwargs " + json.dumps(dict(actions="axes") | options, separators=",:")


def agent_and_batch(flags="", device="cpu"):
    """The same weights and random batch each time."""
    with make_env(args := debug(flags)) as env:
        example = env.reset(seed=0)[0]
        torch.manual_seed(0)
        agent = Agent(example, env, args, torch.device(device))
    obs, next_obs = ({key: torch.rand(8, *part.shape[1:]).to(device) for key, part in example.items()} for _ in "12")
    action, reward, discount = torch.randint(2, (8, 1)).float(), torch.rand(8), torch.rand(8)
    agent.observe(1.0, True)
    return agent, Batch(obs, action.to(device), reward.to(device), discount.to(device), next_obs)


def replay_rows(run_dir="run"):
    chunks = [dict(np.load(path)) for path in sorted(Path(run_dir, "replay").glob("*.npz"))]
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def csv_files(run_dir):
    return {path.name: path.read_text() for path in Path(run_dir).glob("bsuite/*")}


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
    expected = (probabilities[:, :, None] * kernel).sum(1)
    torch.testing.assert_close(project(probabilities, values, -10, 10), expected, atol=2e-5, rtol=0)


def loss_with_outputs(flags, online, target, reward):
    """The loss of action 0, with a discount of a half, when the networks give these outputs in every state."""
    agent, batch = agent_and_batch(f"--env-id Echo-v0 {flags}")
    for network, outputs in ((agent.online, online), (agent.target, target)):
        network.mlp[-1].weight.data.zero_()
        network.mlp[-1].bias.data[:] = torch.as_tensor(outputs).flatten()
    agent.unit.fill_(2)
    ones = torch.ones(8)
    return agent.loss(batch._replace(action=torch.zeros(8, 1), reward=2 * reward * ones, discount=ones / 2)).item()


@pytest.mark.parametrize(("flags", "next_value"), [("", 6), ("--double-q", 4)])
def test_the_dqn_loss_by_hand(flags, next_value):
    loss = loss_with_outputs(f"--agent dqn {flags}", online=[1, 2], target=[6, 4], reward=3)
    assert loss == pytest.approx((3 + next_value / 2 - 1) ** 2)


@pytest.mark.parametrize(("flags", "target"), [("", [0.025, 0.375, 0.6]), ("--double-q", [0.2, 0.6875, 0.1125])])
def test_the_c51_loss_by_hand(flags, target):
    # The atoms -1, 0 and 1 move to -0.25, 0.25 and 0.75.
    online = torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.2, 0.7]])
    slow = torch.tensor([[0.1, 0.15, 0.75], [0.8, 0.075, 0.125]])
    loss = loss_with_outputs(f"--n-atoms 3 {flags}", online.log(), slow.log(), reward=0.25)
    assert loss == pytest.approx(-(torch.tensor(target) * online[0].log()).sum().item())


@pytest.mark.parametrize(("env_id", "terminal"), [("DiscreteTerminal-v0", True), ("DiscreteTimeLimit-v0", False)])
def test_time_limits_bootstrap_and_terminals_do_not(env_id, terminal):
    flags = "--gamma 0.5 --n-step 1 --learning-rate 0.01 --train-frequency 1 --end-e 1 --target-network-frequency 20"
    train(f"--env-id {env_id} --total-timesteps 400 {flags}")
    values = load_policy("run").network(torch.arange(4.0).view(4, 1, 1))[1].amax(1).tolist()
    assert values[2] == pytest.approx(1, abs=0.1) if terminal else values[2] > 1.4
    assert values[1] == pytest.approx(1 + values[2] / 2, abs=0.1)


@pytest.mark.parametrize(
    ("rewards", "terminal", "largest"), [([-1, 2, 2], False, 3), ([1, 1, 1], True, 1), ([-4, -4, 1], False, 6)]
)
def test_the_unit_is_the_largest_discounted_stretch_of_an_episode(rewards, terminal, largest):
    agent, batch = agent_and_batch("--gamma 0.5")
    for reward in rewards:
        agent.observe(reward, terminal)
    agent.update(batch, 0)
    assert agent.unit == largest


@pytest.mark.parametrize(("flags", "learns"), [("", True), ("--no-adaptive-support", False)])
def test_it_learns_at_the_extreme_reward_scales_only_with_an_adaptive_support(flags, learns):
    quick, rewards = "--total-timesteps 500 --end-e 0.5 --batch-size 32 --learning-rate 0.01", []
    for number in (0, 16, 19):
        train(f"--env-id bandit_scale/{number} {quick} {flags}", number)
        policy = load_policy(str(number))
        rewards.append(BsuiteEnv(policy.args.env_id, policy.args, 0).layers[-1]._rewards[policy(np.ones(1))])
    assert (min(rewards) == 1) == learns


@pytest.mark.parametrize(("flags", "learns"), [("--frame-stack 3", True), ("--frame-stack 1", False)])
def test_it_remembers_a_cue_only_with_a_frame_stack(flags, learns):
    quick = "--total-timesteps 900 --exploration-steps 500 --learning-rate 0.01 --batch-size 32 --num-eval-episodes 20"
    assert (train(f"--env-id DiscreteCue-v0 {quick} {flags}")["eval/episodic_return"] == 1) == learns


@pytest.mark.parametrize("flags", EVERY_KIND)
def test_an_update_moves_every_weight_reads_nothing_from_the_device_and_is_one_graph(flags, fused_on_meta):
    agent, batch = agent_and_batch(flags)
    agent.update(batch, 1)
    assert not any(map(torch.equal, agent.online.parameters(), agent.target.parameters()))
    agent.update(batch, 0)
    torch.testing.assert_close(agent.target.state_dict(), agent.online.state_dict(), rtol=0, atol=0)

    torch.compiler.reset()
    losses = []
    for loss in (agent.loss, torch.compile(agent.loss, backend="eager", fullgraph=True)):
        torch.manual_seed(0)
        losses.append(loss(batch))
    torch.testing.assert_close(*losses)

    agent, batch = agent_and_batch(flags, device="meta")
    assert agent.update(batch, 0)["losses/loss"].is_meta


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode",
    [
        pytest.param("--compile", marks=pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")),
        pytest.param("--device cuda", marks=needs_cuda),
        pytest.param("--device cuda --compile", marks=needs_cuda),
    ],
)
def test_a_run_moves_to_another_device_or_mode_and_back(mode):
    torch.compiler.reset()
    for budget, flags in ((40, ""), (80, mode), (120, "--no-compile")):
        train(f"--env-id CartPole-v1 --spectral-norm -2 --total-timesteps {budget} {flags}")
    assert checkpoint("run")["progress"]["updates"] == 50


def test_a_layer_that_a_copy_adds_is_trained_normalised_and_resumed():
    last = "        self.mlp.append(nn.Linear(size,"
    added = "        self.mlp.extend([nn.Linear(size, size), nn.LayerNorm(size), nn.ReLU()])\n"
    copy = load((ROOT / "c51_bsuite.py").read_text().replace(last, added + last))
    flags = ["--preset", "debug", "--env-id", "Echo-v0", "--total-timesteps", "260", "--spectral-norm", "-2"]
    copy.main([*flags, "--run-dir", "unbroken"])
    with stopped_at(copy, 230):
        copy.main([*flags, "--run-dir", "run"])
    halfway = checkpoint("run")["agent"]["online.mlp.4.layer.weight"]
    copy.main(["--run-dir", "run"])
    assert_same_run("run", "unbroken")
    assert not halfway.equal(checkpoint("run")["agent"]["online.mlp.4.layer.weight"])


@pytest.mark.parametrize(("decay", "halfway"), [("linear", 0.505), ("geometric", 0.1)])
def test_epsilon_holds_through_the_warm_up_and_arrives_at_its_step(decay, halfway):
    args = debug(f"--epsilon-decay {decay} --start-e 1 --end-e 0.01 --learning-starts 100 --exploration-steps 300")
    assert [epsilon(args, step) for step in (0, 100, 200, 300, 999)] == pytest.approx([1, 1, halfway, 0.01, 0.01])


def test_a_shift_moves_a_whole_stack_by_every_offset_in_range():
    images = torch.arange(2 * 5 * 6.0).view(1, 2, 1, 5, 6).expand(200, -1, -1, -1, -1)
    padded = F.pad(images[0], (1, 1, 1, 1), mode="replicate")
    windows = torch.stack([padded[..., top : top + 5, left : left + 6] for top in range(3) for left in range(3)])
    assert torch.equal(shift(images, 1).unique(dim=0), windows.unique(dim=0))


# ---- Spectral norm and probes ----


def exact_norm(tracked):
    """The top singular value of the layer's whole linear map."""
    shape = tracked.top_input.shape[1:]
    basis = torch.eye(math.prod(shape)).view(-1, *shape)
    return torch.linalg.matrix_norm((tracked(basis) - tracked(0 * basis)).flatten(1), 2).item()


@pytest.mark.parametrize("updates", [0, 40])
def test_tracked_norms_are_the_operators_from_the_start(updates):
    agent, batch = agent_and_batch(f"{BREAKOUT} --convs 4x3/2,3x2 --spectral-norm fullL")
    for number in range(updates):
        agent.update(batch, number)
    layers = list(agent.online.norms.values())
    assert [layer.norm.item() for layer in layers] == pytest.approx(list(map(exact_norm, layers)), rel=0.05)
    assert layers[0].norm > 1.05 * torch.linalg.matrix_norm(layers[0].layer.weight.flatten(1), 2)


@pytest.mark.parametrize(("flags", "k"), [("", 1), ("--lipschitz-k 9", 9), ("--lipschitz-k 9 --leave-smaller", None)])
def test_only_the_named_layers_are_normalised(flags, k):
    norms = agent_and_batch(f"{BREAKOUT} --spectral-norm 0,-2,-3L {flags}")[0].online.norms
    assert list(norms) == [-4, -3, -2]
    for place, layer in norms.items():
        assert exact_norm(layer) == pytest.approx(k if k and place != -3 else layer.norm.item(), rel=0.02)


def test_the_gradient_passes_through_a_dense_layers_norm():
    tracked = agent_and_batch("--spectral-norm -2")[0].online.norms[-2]
    for _ in range(1000):
        tracked.power_iteration()
    x, weight = torch.randn(5, 16), tracked.layer.weight
    exact = x @ weight.T / torch.linalg.matrix_norm(weight, 2)
    gradients = [torch.autograd.grad(y.square().sum(), weight)[0] for y in (tracked(x), exact)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("division", ["learning_rate", "gradient"])
def test_the_norm_divides_the_step_or_the_gradient_of_its_layer_alone(division):
    steps, moments = [], []
    for flags in ("", f"--divide-by-norm {division}"):
        agent, batch = agent_and_batch(f"--spectral-norm -2L --lipschitz-k 0.5 {flags}")
        excess = 2 * agent.online.norms[-2].norm
        agent.update(batch, 1)
        steps.append([a - b for a, b in zip(agent.online.parameters(), agent.target.parameters(), strict=True)])
        moments.append([agent.optimizer.state[weight]["exp_avg"] for weight in agent.online.parameters()])
    plain, divided = steps if division == "learning_rate" else moments
    plain[2] = plain[2] / excess
    torch.testing.assert_close(divided, plain, atol=1e-7, rtol=1e-4)


@pytest.mark.parametrize("task", ["", "--env-id MiniGrid-Empty-5x5-v0 --convs ,"])
def test_a_linear_networks_jacobian_norm_is_that_of_the_chosen_weights(task):
    agent, batch = agent_and_batch(f"{task} --agent dqn --hidden ,")
    agent.unit.fill_(3)
    norms = 3 * agent.online.mlp[0].weight.norm(dim=1)[agent(*batch.obs.values())[0]]
    probed = agent.probe(batch.obs)
    torch.testing.assert_close(probed["probes/jacobian_norm"], norms.mean())
    torch.testing.assert_close(probed["probes/jacobian_norm_max"], norms.max())


@pytest.mark.parametrize(("spectrum", "rank"), [([1, 1, 1, 1], 4), ([100, 5, 0.5, 0.1], 2), ([0, 0, 0, 0], 0)])
def test_the_effective_rank_counts_singular_values(spectrum, rank):
    assert effective_rank(torch.linalg.qr(torch.randn(40, 4)).Q * torch.tensor(spectrum)) == rank


def test_probes_are_logged_and_do_not_change_training():
    for every in (20, 100):
        train(f"--env-id CartPole-v1 --total-timesteps 100 --spectral-norm -2,-3L --log-every {every}", every)
    torch.testing.assert_close(checkpoint("20")["agent"], checkpoint("100")["agent"], rtol=0, atol=0)
    names = {tag.removeprefix("probes/") for tag in metrics("20")[0] if tag.startswith("probes/")}
    assert names == {"norm_-2", "norm_-3", "jacobian_norm", "jacobian_norm_max", "feature_rank"}


# ---- bsuite ----


@pytest.mark.parametrize(("env_id", "count"), [("catch", 20), ("deep_sea/0-5, catch,catch/3", 26), ("bsuite", 468)])
def test_an_env_id_names_ids_experiments_or_the_sweep(env_id, count):
    assert len(requested_ids(env_id)) == count


def test_the_csv_file_is_what_bsuites_recorder_writes_for_the_training_actions(short_ids):
    train("--env-id discounting_chain/3 --total-timesteps 9000 --buffer-size 3000 --train-frequency 50")
    rows = replay_rows()
    env = csv_logging.wrap_environment(bsuite.load_from_id("discounting_chain/3"), "discounting_chain/3", "own/bsuite")
    for episode in rows["action"][rows["age"] > 0].astype(int).reshape(20, 100):
        env.reset()
        for action in episode:
            env.step(action)
    assert csv_files("run") == csv_files("own")


@pytest.mark.parametrize("experiment", [name for name in EXPERIMENTS if "mnist" not in name])
def test_every_experiment_is_seeded_and_restored_in_mid_episode(experiment):
    def trajectory(env, steps):
        for step in range(steps):
            _, reward, over, *_ = env.step(step * step // 3 % env.action_space.n)
            yield (env.reset()[0] if over else env.obs)["vector"].tolist(), reward

    runs = [c51_bsuite.Args(env_id=f"{experiment}/7", seed=seed, frame_stack=3) for seed in (1, 1, 2)]
    first, twin, restored = (Episodes(make_env(args, 0), args) for args in runs)
    for env in (first, twin, restored):
        env.reset()
    assert list(trajectory(first, 151)) == list(trajectory(twin, 151))
    torch.save(first.save(Path()), "state.pt")
    restored.load(Path(), torch.load("state.pt", weights_only=True))
    assert restored.came_back(restored.obs, first.obs)
    assert list(trajectory(restored, 1100)) == list(trajectory(first, 1100))
    assert restored.unwrapped.rows == first.unwrapped.rows


@pytest.mark.parametrize(("budget", "partial"), [(1000, False), (14, True)])
def test_an_id_ends_after_its_episodes_with_a_score_that_a_smaller_budget_makes_partial(short_ids, budget, partial):
    score = train(f"--env-id bandit/0 --total-timesteps {budget}")
    last = csv_load.load_bsuite("run/bsuite")[0].iloc[-1]
    assert (score["bsuite/partial"], checkpoint("run")["step"]) == (partial, min(20, budget))
    assert score["bsuite/score"] == pytest.approx(max(0, 1 - last.total_regret / last.episode / 0.5))


@pytest.mark.parametrize(("bad", "expected"), [([400, 500], 1), ([400, 1000], 0.5), ([1000, 1000], 0)])
def test_deep_sea_is_scored_on_current_pandas(bad, expected):
    columns = dict(bsuite_id=["deep_sea/0", "deep_sea/1"], size=[10, 12], total_bad_episodes=bad)
    assert bsuite_scores(pd.DataFrame(dict(bsuite_env="deep_sea", episode=1000, **columns))).score.item() == expected
    assert not hasattr(pd.Series, "append")


@pytest.mark.parametrize("name", ["deep_sea", "deep_sea_stochastic"])
def test_a_solved_deep_seas_score_is_final(name):
    rng, env_id, scores = np.random.default_rng(0), f"{name}/0", set()
    episodes = np.array([1, 10, 50, 100, 500, 1000, 1200, 5000, 10_000])  # size 10 must be solved before 1,124
    for _ in range(20):
        bad = episodes * rng.choice([0.7, 0.8, 0.85, 0.9, 1], len(episodes), p=[0.08, 0.08, 0.08, 0.16, 0.6])
        whole = pd.DataFrame(dict(bsuite_env=name, bsuite_id=env_id, size=10, episode=episodes, total_bad_episodes=bad))
        solved = [is_solved(env_id, row) for row in whole.to_dict("records")]
        stopped = whole[: solved.index(True) + 1] if any(solved) else whole
        scores.add(score := bsuite_scores(stopped).score.item())
        assert score == bsuite_scores(whole).score.item()
        assert (settled_ids(stopped), settled_ids(stopped[:-1])) == ({env_id}, set())
    assert scores == {0, 1}


def write_mnist(name, pack):
    images, labels = np.arange(3 * 784).astype(np.uint8).tobytes(), bytes([4, 1, 7])
    for kind, dims, header, body in (("images", 3, [2051, 3, 28, 28], images), ("labels", 1, [2049, 3], labels)):
        for part in ("train", "t10k"):
            (path := Path("mnist", name.format(part, kind, dims))).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pack(np.array(header, ">u4").tobytes() + body))


def test_every_experiment_is_scored_after_two_episodes_or_left_out():
    write_mnist("{}-{}-idx{}-ubyte", bytes)
    for env in (BsuiteEnv(f"{name}/0", c51_bsuite.Args(mnist_dir="mnist"), 0) for name in EXPERIMENTS):
        for _ in range(2):
            env.reset()
            while not env.step(0)[2]:
                pass
        write_csv(Path("bsuite"), env.env_id, env.rows)
    scores = bsuite_scores(csv_load.load_bsuite("bsuite")[0]).set_index("bsuite_env").score
    assert scores.between(0, 1).all()
    assert set(EXPERIMENTS) - set(scores.index) == {"deep_sea_stochastic", "mnist", "mnist_noise", "mnist_scale"}


@pytest.mark.parametrize(("name", "pack"), [("{}-{}.idx{}-ubyte", bytes), ("raw/{}-{}-idx{}-ubyte.gz", gzip.compress)])
def test_a_local_mnist_reads_as_bsuites_download_does_and_a_cut_one_is_named(name, pack):
    write_mnist("{}-{}-idx{}-ubyte.gz", gzip.compress)
    expected = datasets.load_mnist(str(Path("mnist").rename("downloaded")))[0]
    write_mnist(name, lambda content: pack(content)[:-1])
    with pytest.raises(UserError, match="whole train-images"):
        read_mnist("mnist")
    write_mnist(name, pack)
    np.testing.assert_equal(read_mnist("mnist"), expected)


def test_moved_digits_resume_and_other_digits_are_refused():
    write_mnist("{}-{}-idx{}-ubyte", bytes)
    train("--env-id mnist_noise/0 --mnist-dir mnist --total-timesteps 12")
    train(f"--mnist-dir {Path('mnist').rename('moved')} --total-timesteps 14")
    assert checkpoint("run")["step"] == 14
    write_mnist("{}-{}-idx{}-ubyte", lambda content: content[:-1] + b"\2")
    with pytest.raises(UserError, match="other digits"):
        train(f"--mnist-dir {Path('mnist').rename('other')} --total-timesteps 16")


# ---- Gymnasium ----


def test_training_follows_the_sticky_schedule_and_evaluation_covers_all_of_it():
    flags = "--sticky-actions 5e2:1,0:0 --total-timesteps 1000 --eval-every 400 --eval-epsilon 0.5 --buffer-size 2000"
    train(f"--env-id Echo-v0 --train-frequency 100 {flags}")
    rows = replay_rows()
    assert not rows["terminated"].any()  # its episodes end at a time limit
    assert [len(np.unique(half)) for half in np.split(rows["reward"][rows["age"] > 0], 2)] == [2, 1]
    early, *_, late = (line for line in metrics("run") if "eval/episodic_return" in line)
    assert early["eval/episodic_return"] == early["eval/return_sticky_0"] != early["eval/return_sticky_1"]
    assert late["eval/episodic_return"] == late["eval/return_sticky_1"] in (1500, 2000)


def test_actions_stick_at_the_given_rate():
    env = c51_bsuite.user_env(debug("--env-id Echo-v0 --sticky-actions 0.3"))
    taken = [env.reset(seed=0)[0]]
    for _ in range(499):
        taken.append(env.step(7 - taken[-1])[0])  # the other of 3 and 4
    assert np.mean(np.diff(taken) == 0) == pytest.approx(0.3, abs=0.06)


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ("catch_noise/0 --spectral-norm -2", (2, 50)),
        ("MinAtar/Breakout-v0 --sticky-actions 0:0.1,50:0.5 --capture-video", (1, 4, 10, 10)),
        ("MiniGrid-Empty-5x5-v0 --frame-stack 2", (2, 3, 7, 7)),
        ("ALE/Breakout-v5 --convs 4x8/8 --random-shift 4 --train-frequency 16 --max-episode-steps 600", (4, 1, 84, 84)),
    ],
)
def test_each_suite_trains_and_resumes_exactly(flags, shape):
    train(flags := f"--env-id {flags} --total-timesteps 200", "unbroken")
    with stopped_at(c51_bsuite, 120):
        train(flags)
    train(flags)
    assert_same_run("run", "unbroken")
    assert csv_files("run") == csv_files("unbroken")
    assert load_policy("run").inputs[0].shape[1:] == shape
    assert any(Path("run").glob("videos/*.mp4")) == ("video" in flags)


def test_losing_an_atari_life_ends_the_value_but_not_the_episode():
    flags = "--convs 4x8/8 --end-e 1 --train-frequency 400 --total-timesteps 1600 --log-every 1600 --eval-every 0"
    train(f"--env-id ALE/Breakout-v5 --eval-epsilon 1 {flags}")
    rows, logged = replay_rows(), metrics("run")[0]
    ends = rows["terminated"].nonzero()[0]
    assert not rows["age"][ends + 1].any()
    assert logged["charts/episodic_length"] > 3 * 4 * np.diff(ends).mean()  # five lives, of four frames a step


@pytest.mark.parametrize("env_id", ["ale_py:ALE/Pong-v5", "minigrid:MiniGrid-Empty-5x5-v0"])
def test_naming_the_module_changes_nothing(env_id):
    named, plain = (debug(f"--env-id {name}") for name in (env_id, env_id.split(":")[1]))
    assert vars(named) | dict(env_id=plain.env_id) == vars(plain)
    torch.testing.assert_close(*(Episodes(make_env(args), args).reset()[0] for args in (named, plain)))


def test_a_camera_is_found_and_gets_convolutions():
    train(f"{puck(sees='camera')} --total-timesteps 30", "a")
    train(f"{puck(sees='camera', form='floats')} --total-timesteps 30", "b")
    assert_same_run("a", "b")
    policy = load_policy("a")
    assert (policy.inputs[0].shape, len(policy.network.online.convs)) == ((1, 1, 3, 48, 48), 6)


def with_spaces(observations, actions):
    env = gym.Env()
    env.observation_space, env.action_space = observations, actions
    return c51_bsuite.wrapped(env, c51_bsuite.Args(env_id="Mine-v0")).env


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2, 0)])
def test_a_board_has_its_channels_first_or_last(axes):
    board = np.random.default_rng(0).integers(-1, 2, (2, 6, 7), np.int8)
    given = board.transpose(axes)
    env = with_spaces(Box(-1, 1, given.shape, np.int8), MultiBinary(1))
    assert np.array_equal(env.observation(given)["image"], board)


def test_every_combination_of_actions_is_one_choice():
    env = with_spaces(Box(0, 1), MultiDiscrete([2, 3], start=[5, -1])).env
    actions = [env.action(number).tolist() for number in range(env.action_space.n)]
    assert actions == [[5, -1], [5, 0], [5, 1], [6, -1], [6, 0], [6, 1]]
    with pytest.raises(UserError, match="1,180,591,620,717,411,303,424 combinations"):
        with_spaces(Box(0, 1), MultiBinary(70))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--env-id cach", "try catch"),
        ("--env-id CartPole", "CartPole-v1"),
        ("--env-id catch/20", "unknown task"),
        ("--env-id mnist/0", "--mnist-dir"),
        ("--env-id mnist/0 --mnist-dir ../empty", "offline"),
        ("--env-id Pendulum-v1", "discrete"),
        ("--env-id MiniGrid-Empty-5x5-v0", r"\[minigrid\]"),
        (f"{BREAKOUT} --convs 4x11", "does not fit"),
        ("--env-id CartPole-v1 --sticky-actions 10:0.5", "step 0"),
        ("--sticky-actions 0.1", "bsuite"),
        ("--max-episode-steps 5", "bsuite"),
        ("--capture-video", "--capture-video"),
        ("--convs 4x3", "images"),
        ("--hidden 64x2", "--hidden"),
        ("--v-min 1 --v-max 1", "--v-min"),
        ("--spectral-norm -2 --divide-by-norm gradient", "-2L"),
        *((f"--spectral-norm={layers}", "from -3 to -1") for layers in ("-4", "3", "-2,1", "-2X", "-1,")),
        ("--buffer-size 1e12", "--buffer-size"),
        ("--end-e 0", "--epsilon-decay linear"),
        *((f"--env-id {ids}", "solorl-c51-sweep") for ids in ("catch", "bsuite", "deep_sea/0-5", "catch/0,bandit/0")),
        *((moved, "solorl-c51-sweep") for moved in ("--stop-when-solved", "--ensemble_size 3", "--priority=loss")),
    ],
)
def test_bad_input_is_named_and_leaves_no_run(monkeypatch, flags, cause):
    monkeypatch.setitem(sys.modules, "minigrid.wrappers", None)
    with pytest.raises(SystemExit, match=f"^error: .*{cause}"):
        c51_bsuite.main(flags.split())
    assert not list(Path().iterdir())


# ---- A trained policy ----


@pytest.mark.parametrize(
    "flags",
    ["MinAtar/Breakout-v0", "MiniGrid-Empty-5x5-v0", "ALE/Breakout-v5 --convs 4x8/8 --max-episode-steps 400"],
)
def test_a_policy_plays_a_game_as_evaluation_does(flags, monkeypatch):
    train(f"--total-timesteps 40 --eval-epsilon 0.5 --num-eval-episodes 3 --env-id {flags}")
    taken, step = [], c51_bsuite.Choices.step
    monkeypatch.setattr(c51_bsuite.Choices, "step", lambda env, action: taken.append(action) or step(env, action))
    c51_bsuite.main(["--run-dir", "run", "--eval-only"])
    policy, actions = load_policy("run"), []
    env = c51_bsuite.user_env(policy.args)
    for seed in (c51_bsuite.evaluation_seed(policy.args, number) for number in range(3)):
        obs, ends = env.reset(seed=seed)[0], []
        policy.reset(seed)
        while not any(ends):
            actions.append(policy(obs))
            obs, _, *ends, _ = env.step(actions[-1])
    assert actions == taken

    policy.args.eval_epsilon = 0
    policy.reset()
    assert len({policy(obs) for _ in range(20)}) == 1
    if "ALE" in flags:
        with pytest.raises(UserError, match="user_env"):
            policy(env.unwrapped.reset()[0])


@pytest.mark.parametrize("env_id", ["catch/0", "deep_sea/0"])
def test_a_policy_plays_a_bsuite_id(env_id):
    score = train(f"--env-id {env_id} --total-timesteps 40 --num-eval-episodes 20")
    policy, total = load_policy("run"), 0
    env = BsuiteEnv(env_id, policy.args, EVAL_STREAM).env
    for _ in range(20):
        timestep = env.reset()
        policy.reset()
        while not timestep.last():
            timestep = env.step(policy(timestep.observation))
            total += timestep.reward
    assert total / 20 == pytest.approx(score["eval/episodic_return"])


# ---- Earlier releases ----


@pytest.mark.parametrize(
    ("changes", "plain"),
    [
        ({}, False),
        (dict(novelty_bonus=0.0, slow_down_every=0, decay_updates=0), True),
        (dict(preset="debug"), True),
        (dict(preset="debug", novelty_bonus=3.0), False),
        (dict(preset="debug", ensemble_size=2), False),
        (dict(preset="debug", env_id="catch/0-1"), False),
        (dict(preset="debug", env_id="CartPole-v1"), False),
    ],
)
def test_only_a_debug_run_gives_up_a_part_of_its_algorithm(changes, plain):
    bare = dict(preset="fast", env_id="catch/0", n_atoms=31, ensemble_size=1)
    assert is_plain(bare | dict(novelty_bonus=10.0, slow_down_every=None, decay_updates=2000) | changes) == plain


def test_an_upgrade_says_what_a_run_loses_and_keeps_its_values_and_transitions(capsys):
    shutil.unpack_archive(ROOT / "tests/old_runs/c51_bsuite-2-catch.zip")
    weights = checkpoint("run")["agent"]
    old = dict(np.load(max(Path("run/replay/catch").iterdir())))
    shutil.copy("run/best.pt", "lone.pt")
    migrate(["run", "lone.pt"])
    assert "without --novelty-bonus, --slow-down-every, --decay-updates" in capsys.readouterr().out
    assert checkpoint(".", "lone.pt")["agent"].keys() == checkpoint("run")["agent"].keys()

    frames = torch.rand(5, 2, 50)
    hidden = (frames.mT.flatten(1) @ weights["online.layers.0.weight"] + weights["online.layers.0.bias"]).relu()
    logits = hidden @ weights["online.layers.1.weight"] + weights["online.layers.1.bias"]
    torch.testing.assert_close(load_policy("run").network.online(dict(vector=frames)), logits.view(5, 3, 5))

    new = replay_rows()
    assert new["age"].tolist() == [row % 10 for row in range(len(new["age"]))]
    for name in ("action", "reward", "terminated"):
        assert np.array_equal(new[name][new["age"] > 0].ravel(), old[name].ravel())


def test_a_run_of_the_sweep_is_sent_there():
    train("--env-id Echo-v0 --total-timesteps 1")
    state = checkpoint("run")
    torch.save(state | dict(args=state["args"] | dict(ensemble_size=1)), "run/checkpoint.pt")
    for opening in (lambda: load_policy("run"), lambda: train("")):
        with pytest.raises(UserError, match="solorl-c51-sweep"):
            opening()
