"""extras/c51_sweep.py: its replay, losses and ways to explore, and its stacks of agents and sweeps."""

import gzip
import json
import math
import shutil
import tempfile
from pathlib import Path

import numpy as np
import probes  # noqa: F401 (registers the environments)
import pytest
import torch
import torch.nn.functional as F
from bsuite import bsuite, sweep
from bsuite.logging import csv_load, csv_logging
from edits import edited_copy
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from runs import ROOT, assert_same_run, checkpoint, metrics, settings, stopped_at

from common import UserError
from extras import c51_sweep
from extras.c51_sweep import EVAL_STREAM, Args, BsuiteEnv, Novelty, StackReplay, bald, load_policy, vote
from solorl_tasks import env_stack
from solorl_tools import bsuite_report
from solorl_tools.migrate import main as migrate

CPU = torch.device("cpu")
STACK = "--env-id memory_len/0-2"  # whose agents leave at steps 40, 60 and 80 of 20 episodes
ROBOT = "--env-id user_envs:Puck-v0 --env-kwargs " + json.dumps(dict(sees="robot", actions="axes"), separators=",:")
EVERY_KIND = [
    "--env-id catch/0-1 --double-q --spectral-norm full --priority loss",
    "--env-id deep_sea/0-1 --ensemble-size 3 --prior-scale 2 --mask-probability 0.5 --priority bald --novelty-bonus 1",
    f"{ROBOT} --image-size 24 --agent dqn --dropout 0.1 --priority variance --random-shift 1 --spectral-norm 0,-2L "
    "--divide-by-norm learning_rate --novelty-bonus 1",
]


@pytest.fixture
def short_ids(monkeypatch):
    monkeypatch.setattr(sweep, "EPISODES", dict.fromkeys(sweep.SWEEP, 20))


def debug(flags, run_dir="run", script=c51_sweep):
    return script.train(settings(script, f"--preset debug --learning-starts 10 --run-dir {run_dir} {flags}"))


def new_stack(flags, device=CPU):
    """Its environments, agent and replay, after ten steps without an update."""
    args = settings(c51_sweep, f"--preset debug {flags}")
    envs, agent, replay = c51_sweep.make_stack(env_stack.named_ids(args.env_id), args, device)
    ones = np.ones(agent.count, np.int32)
    for step in range(10):
        row = dict(action=step % 2 * ones, reward=ones, terminated=ones < 0, history=ones)
        replay.add_steps(envs.newest, mask=np.ones((agent.count, args.ensemble_size), bool), **row)
    return envs, agent, replay


def batch_of(agent, replay):
    return replay.sample_each(agent.live, agent.draw(8))


def stored_rows(column):
    return np.concatenate([np.load(path)[column] for path in sorted(Path("run/replay").rglob("*.npz"))])


def csv_files(run_dir):
    return {path.name: path.read_text() for path in Path(run_dir, "bsuite").iterdir()}


# ---- Replay ----

GAMMA = 0.5
ticks = st.lists(st.tuples(st.booleans(), st.booleans()) | st.sampled_from([(False, False), "time limit"]), max_size=60)


def evenly(count, agents=2):
    return ((torch.arange(count) + 0.5) / count).expand(agents, -1)


class Model:
    """Feeds a replay of two agents, and keeps their episodes whole. Agent i's observation in row r is 1000 i + r."""

    def __init__(self, **options):
        self.args = Args(gamma=GAMMA, ensemble_size=2, **dict(buffer_size=50, frame_stack=1, n_step=1) | options)
        self.row = 0
        self.replay = self.new_replay()
        self.episodes = [[dict(frames=[frame], terminated=False)] for frame in (0, 1000)]

    def new_replay(self):
        return StackReplay(dict(vector=np.float32([[0], [1000]])), self.args, CPU)

    def next_obs(self):
        self.row += 1
        return np.float32([[self.row], [1000 + self.row]])

    def play(self, ticks):
        for tick in ticks:
            obs, terminated = self.next_obs(), np.array((False, False) if tick == "time limit" else tick)
            for episodes, frame, terminal in zip(self.episodes, obs[:, 0].tolist(), terminated, strict=True):
                episodes[-1]["frames"].append(frame)
                episodes[-1]["terminated"] = terminal
                episodes += [dict(frames=[frame], terminated=False)] if terminal else []
            history = np.int32([len(episodes[-1]["frames"]) - 1 for episodes in self.episodes])
            row = dict(action=obs[:, 0].astype(int), reward=2 * obs[:, 0], mask=obs % 2 == [0, 1])
            self.replay.add_steps(dict(vector=obs), terminated=terminated, history=history, **row)
            if tick == "time limit":
                self.replay.start_episodes(dict(vector=(obs := self.next_obs())))
                for episodes, frame in zip(self.episodes, obs[:, 0].tolist(), strict=True):
                    episodes.append(dict(frames=[frame], terminated=False))
        return self.replay

    def transitions(self, agent):
        capacity, stack = self.args.buffer_size, self.args.frame_stack
        first_kept = self.row + 1 - capacity + stack if self.row >= capacity else 0
        for episode in self.episodes[agent]:
            frames = episode["frames"]
            padded = frames[:1] * (stack - 1) + frames
            for t in (t for t in range(len(frames) - 1) if frames[t + 1] % 1000 >= first_kept):
                future = frames[t + 1 : t + 1 + self.args.n_step]
                reward = sum(GAMMA**k * 2 * frame for k, frame in enumerate(future))
                discount = 0 if episode["terminated"] and future[-1] == frames[-1] else GAMMA ** len(future)
                obs, next_obs = (padded[start : start + stack] for start in (t, t + len(future)))
                mask = [1 - future[0] % 2, future[0] % 2]
                yield obs, future[0], reward, discount, next_obs if discount else None, mask


def everything(replay, agent, one_step=None):
    batch = replay.sample_each([agent], evenly(len(replay), 1), one_step=one_step)
    obs, next_obs = (each["vector"][..., 0] for each in (batch.obs, batch.next_obs))
    columns = (obs, batch.action, batch.reward, batch.discount, next_obs, batch.weight.mT)
    for obs, action, reward, discount, next_obs, mask in zip(*(column[0].tolist() for column in columns), strict=True):
        yield obs, action, reward, discount, next_obs if discount else None, mask


@hypothesis_settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(ticks, st.integers(7, 40), st.integers(1, 4), st.integers(1, 4))
def test_each_agent_samples_its_own_transitions_before_and_after_a_save(ticks, capacity, stack, n_step):
    model, short = (Model(buffer_size=capacity, frame_stack=stack, n_step=steps) for steps in (n_step, 1))
    for each in (model, short):
        each.play([*ticks, (False, True)])
    with tempfile.TemporaryDirectory() as folder:
        (loaded := model.new_replay()).load(Path(folder), model.replay.save(Path(folder)))
    for agent in range(2):
        assert list(everything(model.replay, agent)) == list(model.transitions(agent))
        assert list(everything(loaded, agent, torch.tensor([False]))) == list(model.transitions(agent))
        assert list(everything(loaded, agent, torch.tensor([True]))) == list(short.transitions(agent))


def test_priorities_set_the_odds_and_the_weights_undo_them():
    model = Model(priority="loss", priority_exponent=0.5)
    replay = model.play([(False, False)] * 2)
    replay.prioritise([0, 1], torch.tensor([[1, 2, 2]] * 2), torch.tensor([[1.0, 9, 0], [4, 1, 1]]))
    model.play([(False, False)])  # which enters at its agent's highest priority
    batch = replay.sample_each([0, 1], torch.full((2, 350), 0.5), beta=1.0)
    assert [rows.bincount().tolist() for rows in batch.rows] == [[0, 50, 150, 150], [0, 140, 70, 140]]
    assert batch.weight.sum(1)[:, [0, 150, -1]].flatten().tolist() == pytest.approx([1, 1 / 3, 1 / 3, 0.5, 1, 0.5])


def test_extreme_priorities_never_give_an_empty_row_or_a_bad_weight():
    replay = Model(buffer_size=500, priority="loss", priority_exponent=1.0).play([(False, True), "time limit"] * 40)
    draws = torch.rand(2, 64).index_fill(1, torch.tensor([63]), 1 - 2**-24)
    for _ in range(300):
        batch = replay.sample_each([0, 1], draws, beta=1.0)
        assert torch.equal(batch.action % 1000, batch.rows)
        assert ((batch.weight.sum(1) > 0) & (batch.weight.sum(1) <= 1)).all()
        replay.prioritise([0, 1], batch.rows, 10 ** (12 * torch.rand(2, 64) - 8))


# ---- The update ----


def with_outputs(flags, online, target, reward):
    """The loss of action 0, with a discount of a half, when the networks give these outputs in every state."""
    _, agent, replay = new_stack(f"--env-id Echo-v0 {flags}")
    for network, outputs in ((agent.online, online), (agent.target, target)):
        network.layers[-1].weight.data.zero_()
        network.layers[-1].bias.data[:] = torch.as_tensor(outputs).flatten()
    agent.unit.fill_(2)
    ones = torch.ones(1, 8)
    batch = batch_of(agent, replay)._replace(action=0 * ones.long(), reward=2 * reward * ones, discount=ones / 2)
    return agent.loss(batch, [])[0].item()


@pytest.mark.parametrize(("flags", "next_value"), [("", 6), ("--double-q", 4), ("--novelty-bonus 10", 4 + 9)])
def test_the_dqn_loss_by_hand(flags, next_value, monkeypatch):
    monkeypatch.setattr(Novelty, "forward", lambda _, x: torch.tensor([0.1, 0.9]).expand(1, 1, x.shape[1], 2))
    loss = with_outputs(f"--agent dqn {flags}", online=[1, 2], target=[6, 4], reward=3)
    assert loss == pytest.approx((3 + next_value / 2 - 1) ** 2)


@pytest.mark.parametrize(("flags", "target"), [("", [0.025, 0.375, 0.6]), ("--double-q", [0.2, 0.6875, 0.1125])])
def test_the_c51_loss_by_hand(flags, target):
    online = torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.2, 0.7]])
    slow = torch.tensor([[0.1, 0.15, 0.75], [0.8, 0.075, 0.125]])
    loss = with_outputs(f"--n-atoms 3 {flags}", online.log(), slow.log(), reward=0.25)  # atoms at -0.25, 0.25, 0.75
    assert loss == pytest.approx(-(torch.tensor(target) * online[0].log()).sum().item())


@pytest.mark.parametrize(("env_id", "terminal"), [("DiscreteTerminal-v0", True), ("DiscreteTimeLimit-v0", False)])
def test_time_limits_bootstrap_and_terminals_do_not(env_id, terminal):
    flags = "--gamma 0.5 --n-step 1 --learning-rate 0.01 --train-frequency 1 --end-e 1 --target-network-frequency 20"
    debug(f"--env-id {env_id} {flags} --total-timesteps 400")
    network = load_policy("run").network
    before_last, last = (network(torch.tensor([[[count]]]))[1].max().item() for count in (1.0, 2.0))
    assert last == pytest.approx(1, abs=0.1) if terminal else last > 1.4
    assert before_last == pytest.approx(1 + last / 2, abs=0.1)


@pytest.mark.parametrize(("flags", "learns"), [("", True), ("--no-adaptive-support", False)])
def test_it_learns_at_the_extreme_reward_scales_only_with_an_adaptive_support(flags, learns):
    ids = "bandit_scale/0-3,bandit_scale/16-19"
    debug(f"--env-id {ids} --total-timesteps 600 --end-e 0.5 --batch-size 32 --learning-rate 0.01 {flags}")
    policies = [load_policy("run", env_id) for env_id in env_stack.named_ids(ids)]
    arms = [BsuiteEnv(each.args.env_id, each.args, 0).layers[-1]._rewards[each(np.ones(1))] for each in policies]
    assert (min(arms) == 1) == learns


@pytest.mark.parametrize("flags", EVERY_KIND)
def test_an_update_moves_every_weight_but_the_priors_and_reads_nothing_from_the_device(flags, fused_on_meta):
    _, agent, replay = new_stack(flags)
    before = {name: weight.clone() for name, weight in agent.named_parameters()}
    agent.update(replay, 0, 0)
    for name, weight in agent.named_parameters():
        assert weight.equal(before[name]) == name.startswith("prior"), name
    _, agent, replay = new_stack(flags, torch.device("meta"))
    assert agent.update(replay, 0, 0)["losses/loss"].is_meta


@pytest.mark.slow
@pytest.mark.parametrize("flags", [*EVERY_KIND, "--env-id bandit/0,memory_len/0-2"])
def test_the_loss_is_one_graph_that_is_compiled_once_for_each_stack(flags, short_ids, monkeypatch):
    graphs, compile = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda f, mode=None, **options: compile(f, backend=backend, **options))
    for run_dir in ("compile", "no-compile"):
        debug(f"{flags} --total-timesteps 80 --{run_dir}", run_dir)
    assert len(graphs) == 1 + ("bandit" in flags)
    assert_same_run("compile", "no-compile")


def test_the_rate_falls_with_the_root_of_the_updates_which_slow_down(short_ids):
    debug("--env-id discounting_chain/0 --total-timesteps 1000 --train-frequency 10 --decay-updates 25")
    updates = checkpoint("run")["progress"]["updates"]
    assert updates == pytest.approx(50 + 25, abs=2)  # half as many after 25 steps for each episode
    rate = checkpoint("run")["attributes"]["optimizer"]["param_groups"][0]["lr"]
    assert rate == pytest.approx(Args.learning_rate / math.sqrt(1 + updates / 25))


def test_each_network_tracks_or_is_divided_by_its_operators_norm():
    flags = f"{ROBOT} --image-size 8 --convs 4x3/2,3x2 --ensemble-size 2 --spectral-norm 0L,1,-2,-1L --lipschitz-k 2"
    for layer in (layer for layer in new_stack(flags)[1].online.layers if layer.tracked):
        basis = torch.eye(math.prod(layer.input_shape)).view(1, -1, *layer.input_shape).repeat_interleave(2, 0)
        exact = torch.linalg.matrix_norm((layer(basis) - layer.bias).detach().flatten(2), 2)
        torch.testing.assert_close(exact, torch.full((2,), 2.0) if layer.normalised else layer.norm, rtol=0.03, atol=0)


# ---- Exploration ----


@pytest.mark.parametrize("encode", [lambda places: places[..., None], lambda places: 5.0 * F.one_hot(places, 4)])
def test_novelty_counts_each_agents_tries_of_an_action_whatever_the_inputs_scale(encode):
    novelty = Novelty(count=2, inputs=4, num_actions=2)
    for places, actions in (([0, 1], [0, 1]), ([0, 1], [0, 0]), ([3, 1], [1, 1])):
        novelty.record(encode(torch.tensor(places)[:, None]), torch.tensor(actions))
    tries = torch.tensor([[[2, 0], [0, 0], [0, 0], [0, 1]], [[0, 0], [1, 2], [0, 0], [0, 0]]])
    torch.testing.assert_close(novelty(encode(torch.arange(4).expand(2, 4)))[:, 0], 1 / (1 + tries) ** 2)


@pytest.mark.parametrize("flags", ["--novelty-bonus 10", "--dropout 0.5"])
def test_the_bonus_and_dropout_vary_the_actions_only_while_exploring(flags):
    envs, agent, _ = new_stack(f"--env-id bandit/0 {flags}")
    greedy, curious = ({agent.act(envs.frames, explore, 0).item() for _ in range(11)} for explore in (False, True))
    assert len(greedy) == 1
    assert len(curious) == 11 if "bonus" in flags else len(curious) > 1


@pytest.mark.parametrize("bonus", [10, 0])
def test_only_the_bonus_finds_deep_seas_treasure(bonus):
    flags = "--total-timesteps 5000 --exploration-steps 100 --learning-starts 20 --log-every 500 --eval-every 0"
    sizes = "--hidden 64,64 --batch-size 32 --train-frequency 4 --buffer-size 5000"
    debug(f"--env-id deep_sea/0 --novelty-bonus {bonus} {flags} {sizes}")
    assert (metrics("run")[-2]["charts/episodic_return"] > 0.5) == bool(bonus)  # random actions get 0.001


@pytest.mark.parametrize("flags", ["--ensemble-size 2", "--dropout 0.1", "--prior-scale 5", "--env-id CartPole-v1"])
def test_the_bonus_is_off_outside_bsuite_and_when_something_else_explores(flags):
    assert [settings(c51_sweep, each).novelty_bonus for each in ("", flags, f"{flags} --novelty-bonus 3")] == [10, 0, 3]


def test_the_majority_wins_a_vote_and_the_mean_breaks_a_tie():
    values = [[[1.0, 0, 0], [1, 0, 0], [0, 9, 0], [0, 0, 1]], [[1, 0, 0], [1, 0, 0.9], [0, 2, 0], [9, 10, 0]]]
    assert vote(torch.tensor(values)).tolist() == [0, 1]


def test_bald_is_zero_for_shared_doubt_and_high_for_disagreement():
    probabilities = torch.tensor([[[[0.5, 0.5], [1, 0]], [[0.5, 0.5], [0, 1]]]])
    assert bald(probabilities)[0].tolist() == pytest.approx([0, math.log(2)])


def test_one_member_leads_each_episode_and_each_has_its_own_share_of_the_transitions(monkeypatch):
    leaders, choose = [], c51_sweep.Agent.choose

    def watched(agent, x, explore):
        best, values = choose(agent, x, explore)
        if explore:
            leaders.append(agent.leader.item())
            assert best == values[0, leaders[-1]].argmax()
        return best, values

    monkeypatch.setattr(c51_sweep.Agent, "choose", watched)
    debug("--ensemble-size 5 --prior-scale 3 --mask-probability 0.25 --total-timesteps 180")
    assert {len(set(episode)) for episode in np.reshape(leaders, (20, 9))} == {1}
    assert len(set(leaders)) > 2
    assert stored_rows("mask").mean() == pytest.approx(0.25, abs=0.05)
    weights = [checkpoint("run")["agent"][f"{name}.layers.0.weight"] for name in ("online", "prior")]
    assert len(torch.cat(weights).unique(dim=0)) == 10


def test_a_member_learns_nothing_from_masked_transitions():
    _, agent, replay = new_stack("--ensemble-size 2")
    batch = batch_of(agent, replay)
    agent.loss(batch._replace(weight=batch.weight * torch.tensor([[1], [0]])), [])[0].backward()
    assert agent.online.layers[0].weight.grad.flatten(1).any(1).tolist() == [True, False]


# ---- Stacks and sweeps ----


@pytest.mark.parametrize(
    ("experiment", "flags"),
    [
        ("deep_sea_stochastic", "--ensemble-size 2 --prior-scale 2 --mask-probability 0.5 --priority variance"),
        ("deep_sea", ""),
        ("umbrella_distract", "--spectral-norm full --dropout 0.1 --priority loss"),
        ("memory_len", "--agent dqn --double-q --spectral-norm -2L --divide-by-norm learning_rate"),
    ],
)
def test_an_agent_in_a_stack_matches_its_solo_run(short_ids, experiment, flags):
    debug(f"--env-id {experiment}/0-1 {flags}", "stack")
    for place in range(2):
        debug(f"--env-id {experiment}/{place} {flags}", place)
        assert csv_files(str(place)).items() <= csv_files("stack").items()
        from_stack = load_policy("stack", f"{experiment}/{place}").network.state_dict()
        torch.testing.assert_close(from_stack, checkpoint(str(place))["agent"], atol=1e-4, rtol=1e-3)


def test_the_csv_file_is_what_bsuites_recorder_writes_for_the_training_actions(short_ids):
    debug("--env-id discounting_chain/3 --total-timesteps 300 --learning-starts 1e3")
    env = csv_logging.wrap_environment(bsuite.load_from_id("discounting_chain/3"), "discounting_chain/3", "own/bsuite")
    for episode in stored_rows("action")[1:].reshape(3, 100):
        env.reset()
        for action in episode:
            env.step(action)
    assert csv_files("run") == csv_files("own")


def test_a_sweep_resumes_exactly_and_ends_with_scores_that_the_report_reads(short_ids, capsys):
    flags = "--env-id bandit_noise/0-1,memory_len/0-2,mnist --ensemble-size 2 --priority loss --spectral-norm -2"
    score = debug(f"{flags} --log-every 15", "unbroken")
    for step in (15, 20, 21, 70, 90):  # in the first stack, at its end, in the second, and as its agents leave
        with stopped_at(c51_sweep, step):
            debug(f"{flags} --log-every 15")
    debug("")
    assert_same_run("run", "unbroken")
    assert csv_files("run") == csv_files("unbroken")
    assert [path.name for path in Path("run/replay").iterdir()] == ["memory_len"]
    assert not Path("run/best.pt").exists()
    assert f"{(score['score/bandit_noise'] + score['score/memory_len']) / 2:.3f} (partial)" in capsys.readouterr().out

    bsuite_report.main(["run", "--plot", "radar.png"])
    assert "partial: 5 of 468" in capsys.readouterr().out
    assert Path("radar.png").read_bytes().startswith(b"\x89PNG")
    for snapshot in ([], ["--snapshot", "weights/bandit_noise.pt"]):
        c51_sweep.main(["--run-dir", "run", "--eval-only", *snapshot])
    whole, one = map(json.loads, Path("run/evaluations.jsonl").read_text().splitlines())
    first, last = (line["eval/episodic_return"] for line in metrics("run") if "bsuite/score" in line)
    assert (one["eval/episodic_return"], whole["eval/return_bandit_noise"]) == (first, first)
    assert whole["eval/episodic_return"] == last
    for change in ("--total-timesteps 5000", "--mnist-dir digits", "--env-id bandit_noise/1-2 --eval-only"):
        with pytest.raises(UserError, match=f"{change.split()[0]} was"):
            debug(change)


def test_a_damaged_first_checkpoint_of_an_experiment_has_a_fallback(short_ids):
    debug(flags := f"{STACK},bandit/0", "unbroken")
    with stopped_at(c51_sweep, 21):
        debug(flags)
    Path("run/checkpoint.pt").write_bytes(b"")
    debug("")
    assert_same_run("run", "unbroken")


def test_a_sweep_that_an_earlier_release_stopped_before_an_evaluation_gets_its_score_and_weights():
    shutil.unpack_archive(ROOT / "tests/old_runs/c51_sweep-2-experiments.zip")
    old = checkpoint("run")
    torch.save(old | {"eval_due": True, "live_agents": []}, "run/checkpoint.pt")
    migrate(["run"])
    assert {"score/bandit", "score/catch"} <= metrics("run")[-1].keys()
    torch.testing.assert_close(checkpoint("run", "weights/catch.pt")["agent"], dict(old["agent"]), rtol=0, atol=0)


@pytest.mark.parametrize(("flag", "episodes"), [("--stop-when-solved", 3), ("", 20)])
def test_a_solved_deep_sea_leaves_its_stack_if_asked(short_ids, monkeypatch, flag, episodes):
    monkeypatch.setattr(env_stack, "is_solved", lambda env_id, row: (env_id, row["episode"]) == ("deep_sea/0", 3))
    debug(f"--env-id deep_sea/0-1 {flag}")
    assert csv_load.load_bsuite("run/bsuite")[0].groupby("bsuite_id").episode.max().tolist() == [episodes, 20]


def test_a_stack_of_mnist_ids_trains(short_ids):
    Path("digits").mkdir()
    for kind, header, size in (("images", [2051, 3, 28, 28], 3 * 784), ("labels", [2049, 3], 3)):
        content = np.array(header, ">u4").tobytes() + np.arange(size).astype(np.uint8).tobytes()
        Path("digits", f"train-{kind}-idx.gz").write_bytes(gzip.compress(content))
    debug("--env-id mnist/0-1 --mnist-dir digits --total-timesteps 12")
    debug(f"--mnist-dir {Path('digits').rename('moved')} --total-timesteps 20")
    assert len(csv_files("run")) == 2
    assert checkpoint("run")["progress"]["all_left"]


def test_what_a_copy_adds_with_a_row_for_each_agent_learns_as_it_would_alone_and_resumes(short_ids):
    setup = """
        agent.my_head = Dense(xavier(agent.rngs, 1, [3] * len(ids), 2), (3,), (2,), args)
        agent.my_optimizer = torch.optim.RMSprop(agent.my_head.parameters(), 0.01, momentum=0.5)
    """
    update = """
        agent.my_optimizer.zero_grad()
        agent.my_head(agent.draw(4, 3)).square().sum().backward()
        agent.my_optimizer.step()
    """
    copy = edited_copy("extras.c51_sweep", setup=setup, update=update)
    with stopped_at(copy, 50):
        debug(STACK, "run", copy)
    debug(STACK, "run", copy)
    for place in range(3):
        debug(f"--env-id memory_len/{place}", place, copy)
        alone = checkpoint(str(place))["agent"]["my_head.weight"][0]
        torch.testing.assert_close(checkpoint("run")["agent"]["my_head.weight"][place], alone)


def test_a_layer_that_agents_would_share_is_refused():
    copy = edited_copy("extras.c51_sweep", setup="agent.mine = nn.Linear(3, 3)")  # as if a row for each of the three
    with pytest.raises(UserError, match=r"would share mine\.weight"):
        debug(f"{STACK},bandit/0", "run", copy)
    assert not Path("run").exists()


# ---- Gymnasium, and trained policies ----


@pytest.mark.parametrize(
    "flags",
    [
        f"{ROBOT} --image-size 24 --frame-stack 2 --random-shift 2 --num-eval-episodes 3",
        "--env-id MinAtar/Breakout-v0 --sticky-actions 0:0.1,20:0.5 --num-eval-episodes 3",
        pytest.param("--env-id ALE/Breakout-v5 --convs 4x8/8 --max-episode-steps 600", marks=pytest.mark.slow),
    ],
)
def test_an_ensemble_resumes_exactly_and_its_policy_plays_as_evaluation_does(flags):
    debug(flags := f"{flags} --ensemble-size 3 --prior-scale 1 --eval-epsilon 0.5 --total-timesteps 48", "unbroken")
    with stopped_at(c51_sweep, 28):
        debug(flags)
    score = debug(flags)
    assert_same_run("run", "unbroken")
    policy, total = load_policy("run"), 0
    env = c51_sweep.user_env(policy.args)
    for number in range(policy.args.num_eval_episodes):
        obs, ends = env.reset(seed=(seed := c51_sweep.evaluation_seed(policy.args, number)))[0], []
        policy.reset(seed)
        while not any(ends):
            obs, reward, *ends, _ = env.step(policy(obs))
            total += reward
    assert total / policy.args.num_eval_episodes == pytest.approx(score["eval/episodic_return"])
    exported = torch.export.export(policy.network, policy.inputs).module()
    torch.testing.assert_close(exported(*policy.inputs), policy.network(*policy.inputs))


def test_a_resume_that_is_not_exact_says_so_and_starts_a_new_episode(capsys):
    flags = '--env-id user_envs:Puck-v0 --env-kwargs {"actions":"discrete","quirk":"unseeded"}'
    for step in (15, 16):
        with stopped_at(c51_sweep, step):
            debug(flags)
    assert "not exact" in capsys.readouterr().out
    assert stored_rows("age")[-2:].tolist() == [0, 1]


def test_a_policy_takes_deep_seas_grid_where_training_took_an_index(short_ids):
    score = debug("--env-id deep_sea/0")
    policy, total = load_policy("run"), 0
    env = BsuiteEnv("deep_sea/0", policy.args, EVAL_STREAM).env
    timestep = env.reset()
    while not timestep.last():
        timestep = env.step(policy(timestep.observation))
        total += timestep.reward
    assert total == pytest.approx(score["eval/episodic_return"])
    assert total != 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--env-id cach", "try catch"),
        ("--env-id mnist", "--mnist-dir"),
        ("--env-id bandit,catch --keep-every 10", "--keep-every"),
        ("--sticky-actions 0.1", "bsuite"),
        ("--env-id CartPole-v1 --stop-when-solved", "--stop-when-solved"),
        ("--convs 4x3", "images"),
        ("--hidden 64x2", "--hidden"),
        ("--v-min 1 --v-max 1", "--v-min"),
        ("--priority variance", "--ensemble-size"),
        ("--spectral-norm -4", "from -3 to -1"),
        ("--spectral-norm -2 --divide-by-norm gradient", "-2L"),
        ("--env-id bandit/0,umbrella_distract --buffer-size 1e9", "--buffer-size"),
        ("--end-e 0", "--epsilon-decay linear"),
    ],
)
def test_bad_input_is_named_and_leaves_no_run(flags, cause):
    with pytest.raises(SystemExit, match=f"^error: .*{cause}"):
        c51_sweep.main(flags.split())
    assert not list(Path().iterdir())
