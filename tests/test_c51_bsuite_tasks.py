"""c51_bsuite.py's environments: stacks of bsuite ids with their files and scores, and the Gymnasium suites."""

import gzip
import sys
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pandas as pd
import probes  # noqa: F401 (registers the environments)
import pytest
import torch
from bsuite import bsuite, sweep
from bsuite.logging import csv_load, csv_logging
from bsuite.utils import datasets
from runs import assert_same_run, c51, checkpoint, metrics

import c51_bsuite
from benchmarks import bsuite_report, collect
from c51_bsuite import BsuiteEnv, Envs, GymEnv, UserError, bsuite_scores, plan_stacks, read_mnist, train


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def refuse(*_):
        raise URLError("offline")

    monkeypatch.setattr(datasets, "urlretrieve", refuse)
    read_mnist.cache_clear()


@pytest.fixture
def short_ids(monkeypatch):
    """Every id ends after 20 episodes."""
    monkeypatch.setattr(sweep, "EPISODES", dict.fromkeys(sweep.SWEEP, 20))


def debug(flags, run_dir="run"):
    return train(c51(f"--preset debug --learning-starts 10 --run-dir {run_dir} {flags}"))


def csv_files(run_dir):
    return {path.name: path.read_text() for path in Path(run_dir, "bsuite").iterdir()}


def interrupt(monkeypatch, flags, step):
    """Run until this step, at which a checkpoint is written."""
    original = c51_bsuite.train_step

    def stopping(learner, run):
        original(learner, run)
        run.stop_signal = 15 * (learner.step == step)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(c51_bsuite, "train_step", stopping)
        debug(flags)


# ---- bsuite ----


@pytest.mark.parametrize(
    ("env_id", "experiments", "ids"),
    [("catch/0", 1, 1), ("catch", 1, 20), ("deep_sea/0-5, catch,catch/3", 2, 26), ("bsuite", 20, 408)],
)
def test_an_env_id_names_ids_experiments_or_the_sweep(env_id, experiments, ids, capsys):
    plan = plan_stacks(c51_bsuite.make_args(env_id=env_id))
    assert (len(plan), sum(map(len, plan.values()))) == (experiments, ids)
    assert ("skipping 60 MNIST ids" in capsys.readouterr().out) == (env_id == "bsuite")


@pytest.mark.parametrize(
    ("experiment", "flags"),
    [
        ("deep_sea_stochastic", "--ensemble-size 2 --prior-scale 2 --mask-probability 0.5 --priority variance"),
        ("deep_sea", ""),
        ("umbrella_distract", "--spectral-norm full --frame-stack 2 --dropout 0.1 --priority loss"),
        ("memory_len", "--agent dqn --double-q --spectral-norm -2L --divide-by-norm learning_rate"),
    ],
)
def test_an_agent_in_a_stack_matches_its_solo_run(short_ids, experiment, flags):
    debug(f"--env-id {experiment}/0-2 {flags}", "stack")
    for place in range(3):
        debug(f"--env-id {experiment}/{place} {flags}", place)
        assert csv_files(str(place)).items() <= csv_files("stack").items()
        stacked = checkpoint("stack")["agent"]
        for name, alone in checkpoint(str(place))["agent"].items():
            unpadded = stacked[name].chunk(3)[place][tuple(map(slice, alone.shape))]
            torch.testing.assert_close(unpadded, alone, atol=1e-4, rtol=1e-3, msg=name)


def test_the_csv_file_is_what_bsuites_recorder_writes_for_the_training_actions(short_ids):
    debug("--env-id discounting_chain/3 --total-timesteps 2000 --buffer-size 3000")
    with np.load(max(Path("run/replay/discounting_chain").iterdir())) as rows:
        actions = rows["action"][:, 0]
    env = csv_logging.wrap_environment(bsuite.load_from_id("discounting_chain/3"), "discounting_chain/3", "own/bsuite")
    for episode in actions.reshape(20, 100):
        env.reset()
        for action in episode:
            env.step(action)
    assert csv_files("run") == csv_files("own")


def test_an_index_stands_for_deep_seas_grid():
    args = c51("--env-id deep_sea/1 --frame-stack 2")
    envs = Envs([args.env_id], args, 0, 0.0)
    network, grids = c51_bsuite.Network(envs, [np.random.default_rng(0)], args), []
    for _ in range(5):
        envs.step(np.array([0]), np.array([1]))
        grids.append(envs.each[0].layers[-1]._get_observation().ravel())
    by_index, by_grid = (network.prepare(torch.tensor(obs)[None]) for obs in (envs.frames, np.array([grids[-2:]])))
    torch.testing.assert_close(network(by_index, []), network(by_grid, []))


@pytest.mark.parametrize("experiment", sorted({name.split("/")[0] for name in sweep.SWEEP if "mnist" not in name}))
def test_every_experiment_is_seeded_and_restored_in_mid_episode(experiment):
    def trajectory(env, steps):
        for step in range(steps):
            obs, reward, _, over = env.step(step * step // 3 % env.num_actions)
            yield (env.reset(0) if over else obs).tolist(), reward

    first, twin, restored = (BsuiteEnv(f"{experiment}/7", c51(f"--seed {seed}"), 0) for seed in (1, 1, 2))
    for env in (first, twin, restored):
        env.reset(0)
    assert list(trajectory(first, 151)) == list(trajectory(twin, 151))
    torch.save(first.state_dict(), "state.pt")
    restored.load_state_dict(torch.load("state.pt", weights_only=True))
    assert list(trajectory(restored, 1100)) == list(trajectory(first, 1100))
    assert restored.rows == first.rows


# In the first stack, at its end, and once an agent has left the second.
@pytest.mark.parametrize("step", [70, 180, 235])
def test_a_sweep_resumes_exactly(short_ids, monkeypatch, step):
    flags = "--env-id catch_noise/0-1,memory_len/0-3 --ensemble-size 2 --priority loss --spectral-norm -2"
    debug(f"{flags} --log-every 30", "unbroken")
    interrupt(monkeypatch, f"{flags} --log-every 30", step)
    train(c51("--run-dir run"))
    assert_same_run("run", "unbroken")
    assert csv_files("run") == csv_files("unbroken")
    with pytest.raises(UserError, match="--total-timesteps was"):
        train(c51("--run-dir run --total-timesteps 5000"))


def test_a_sweep_ends_with_scores_that_the_tools_read(short_ids, capsys):
    score = debug("--env-id bandit/0-1,deep_sea/0,mnist")
    results, _ = csv_load.load_bsuite("run/bsuite")
    regret = results[(results.bsuite_env == "bandit") & (results.episode == 20)].total_regret.mean()
    assert score["score/bandit"] == pytest.approx(max(0, 1 - regret / 20 / 0.5))
    assert (
        f"bsuite score {(score['score/bandit'] + score['score/deep_sea']) / 2:.3f} (partial)" in capsys.readouterr().out
    )

    bsuite_report.main([Path("run")], Path("radar.png"))
    assert "partial: 3 of 468" in capsys.readouterr().out
    assert Path("radar.png").read_bytes().startswith(b"\x89PNG")
    rows = collect.read_run(c51_bsuite, Path("run"))
    assert [(row.env_id, row.step, row.metric) for row in rows] == [("bandit", 20, "score"), ("deep_sea", 200, "score")]
    c51_bsuite.main(["--run-dir", "run", "--eval-only"])
    assert "weights/bandit.pt" in capsys.readouterr().out


@pytest.mark.parametrize(("budget", "partial"), [(1000, False), (100, True)])
def test_a_budget_that_cuts_an_id_short_makes_the_score_partial(short_ids, budget, partial):
    assert debug(f"--env-id catch/0 --total-timesteps {budget}")["bsuite/partial"] == partial


def test_an_extended_run_is_collected_with_its_last_score(short_ids, monkeypatch, capsys):
    debug("--env-id catch/0-1 --total-timesteps 50")
    interrupt(monkeypatch, "--env-id catch/0-1 --total-timesteps 1200", 60)
    assert not collect.read_run(c51_bsuite, Path("run"))
    score = debug("--env-id catch/0-1")["score/catch"]
    assert [(row.step, row.value) for row in collect.read_run(c51_bsuite, Path("run"))] == [(180, round(score, 3))]
    assert "on 2 ids of catch" in capsys.readouterr().out


def test_compiling_survives_a_sweep_whose_stacks_shrink(short_ids, monkeypatch):
    graphs, compile = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda f, mode=None, **options: compile(f, backend=backend, **options))
    with torch._dynamo.config.patch(recompile_limit=1):  # undoing a monkeypatch would delete the setting
        assert not debug("--env-id bandit/0,memory_len/0-2 --compile")["bsuite/partial"]
    assert sum("softmax" in graph.code for graph in graphs) == 2


@pytest.mark.parametrize(("bad", "expected"), [([400, 500], 1), ([400, 1000], 0.5), ([1000, 1000], 0)])
def test_deep_sea_is_scored_on_current_pandas(bad, expected):
    columns = dict(bsuite_id=["deep_sea/0", "deep_sea/1"], size=[10, 12], total_bad_episodes=bad)
    results = pd.DataFrame(dict(bsuite_env="deep_sea", episode=1000, **columns))
    assert bsuite_scores(results).score.item() == expected
    assert not hasattr(pd.Series, "append")


@pytest.mark.parametrize("name", ["deep_sea", "deep_sea_stochastic"])
def test_stopping_a_solved_deep_sea_never_changes_its_score(name):
    rng, env_id, scores, cut_short = np.random.default_rng(0), f"{name}/0", set(), 0
    episodes = np.array([1, 10, 50, 100, 500, 1000, 1200, 5000, 10_000])  # size 10 must be solved before 1,124
    for _ in range(20):
        bad = episodes * rng.choice([0.7, 0.8, 0.85, 0.9, 1], len(episodes), p=[0.08, 0.08, 0.08, 0.16, 0.6])
        whole = pd.DataFrame(dict(bsuite_env=name, bsuite_id=env_id, size=10, episode=episodes, total_bad_episodes=bad))
        solved = [c51_bsuite.is_solved(env_id, row) for row in whole.to_dict("records")]
        stopped = whole[: solved.index(True) + 1] if any(solved) else whole
        score = bsuite_scores(stopped).score.item()
        assert score == bsuite_scores(whole).score.item()
        assert c51_bsuite.settled_ids(stopped) == {env_id}
        assert not c51_bsuite.settled_ids(stopped[:-1])
        scores, cut_short = scores | {score}, cut_short + any(solved)
    assert scores == {0, 1}
    assert 0 < cut_short < 20


@pytest.mark.parametrize(("flag", "episodes"), [("--stop-when-solved", 3), ("", 20)])
def test_a_solved_deep_sea_leaves_its_stack_if_asked(short_ids, monkeypatch, flag, episodes):
    monkeypatch.setattr(c51_bsuite, "is_solved", lambda env_id, row: (env_id, row["episode"]) == ("deep_sea/0", 3))
    assert not debug(f"--env-id deep_sea/0-1 {flag}")["bsuite/partial"]
    assert csv_load.load_bsuite("run/bsuite")[0].groupby("bsuite_id").episode.max().tolist() == [episodes, 20]


@pytest.mark.parametrize(
    ("flags", "updates"),
    [("", 50 + 25), ("--slow-down-every 0", 100), ("--slow-down-every 250", 25 + 12.5 + 8.3 + 6.2)],
)
def test_updates_slow_down_after_25_steps_for_each_of_an_ids_episodes(short_ids, flags, updates):
    debug(f"--env-id discounting_chain/0 --total-timesteps 1000 --train-frequency 10 {flags}")
    logged = [record["charts/updates"] for record in metrics("run") if "charts/updates" in record]
    assert logged[-1] == pytest.approx(updates, abs=2)


@pytest.mark.parametrize(
    ("flags", "bonus"),
    [
        ("--ensemble-size 1", 10),
        ("--ensemble-size 2", 0),
        ("--dropout 0.1", 0),
        ("--prior-scale 5", 0),
        ("--ensemble-size 2 --novelty-bonus 3", 3),
        ("--preset paper", 0),
        *((f"--env-id {name}-v0", 0) for name in ("CartPole", "MinAtar/Breakout", "MiniGrid-Empty-5x5", "ALE/Pong")),
    ],
)
def test_the_bonus_is_on_only_for_bsuite_when_nothing_else_explores(flags, bonus):
    assert c51(flags).novelty_bonus == bonus


def test_every_experiment_is_scored_after_two_episodes_or_left_out():
    write_mnist("{}-{}-idx{}-ubyte", bytes)
    args = c51("--env-id bsuite --mnist-dir mnist")
    for env_id in (ids[0] for ids in plan_stacks(args).values()):
        env = BsuiteEnv(env_id, args, 0)
        for _ in range(2):
            env.reset(0)
            while not env.step(0)[3]:
                pass
        c51_bsuite.write_bsuite_csv(Path("bsuite"), env_id, env.rows)
    scores = bsuite_scores(csv_load.load_bsuite("bsuite")[0]).set_index("bsuite_env").score
    assert scores.between(0, 1).all()
    assert set(plan_stacks(args)) - set(scores.index) == {"deep_sea_stochastic", "mnist", "mnist_noise", "mnist_scale"}


def write_mnist(name, pack, cut=0):
    images, labels = np.arange(3 * 784).astype(np.uint8).tobytes(), bytes([4, 1, 7])
    for kind, dims, header, body in (("images", 3, [2051, 3, 28, 28], images), ("labels", 1, [2049, 3], labels)):
        content = pack(np.array(header, ">u4").tobytes() + body)
        for part in ("train", "t10k"):
            (path := Path("mnist", name.format(part, kind, dims))).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content[: len(content) - cut])


@pytest.mark.parametrize(
    ("name", "pack"), [("{}-{}.idx{}-ubyte", bytes), ("MNIST/raw/{}-{}-idx{}-ubyte.gz", gzip.compress)]
)
def test_a_local_mnist_reads_as_bsuites_download_does(short_ids, name, pack):
    write_mnist("{}-{}-idx{}-ubyte.gz", gzip.compress)
    expected = datasets.load_mnist(str(Path("mnist").rename("downloaded")))[0]
    write_mnist(name, pack)
    np.testing.assert_equal(read_mnist("mnist"), expected)
    assert "eval/episodic_return" in debug("--env-id mnist_noise/0 --mnist-dir mnist")
    assert "mnist_noise-0" in "".join(csv_files("run"))


def test_moved_digits_resume_and_other_digits_are_refused(short_ids):
    write_mnist("{}-{}-idx{}-ubyte", bytes)
    debug("--env-id mnist/0 --mnist-dir mnist --total-timesteps 12")
    debug(f"--mnist-dir {Path('mnist').rename('moved')} --total-timesteps 14")
    assert checkpoint("run")["step"] == 14
    write_mnist("{}-{}-idx{}-ubyte", lambda content: content[:-1] + b"\2")
    read_mnist.cache_clear()
    with pytest.raises(UserError, match="other digits"):
        debug("--mnist-dir mnist --total-timesteps 16")


def test_mnist_is_not_fetched_for_other_ids():
    assert plan_stacks(c51("--env-id catch/0 --mnist-dir empty")) == {"catch": ["catch/0"]}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_mnist_file_is_named(pack):
    write_mnist("{}-{}-idx{}-ubyte", pack, cut=1)
    with pytest.raises(UserError, match="whole train-images"):
        debug("--env-id bsuite --mnist-dir mnist")


# ---- Gymnasium ----


def test_time_limits_are_logged_and_no_transition_spans_a_reset():
    debug("--env-id MountainCar-v0 --total-timesteps 450 --log-every 50")
    assert [line["step"] for line in metrics("run") if line.get("charts/episodic_length") == 200] == [200, 400]
    with np.load(max(Path("run/replay/gymnasium").iterdir())) as rows:
        assert not rows["terminated"].any()
        assert (
            (rows["obs"][:, 0, 1] == 0).nonzero()[0].tolist() == (rows["age"] == 0).nonzero()[0].tolist() == [200, 401]
        )


@pytest.mark.parametrize("chance", [0, 0.5])
def test_actions_stick_at_the_given_rate(chance):
    env = GymEnv("Echo-v0", c51("--env-id Echo-v0"), 0)
    taken, repeats = env.reset(chance).argmax(), 0
    for _ in range(499):
        before, taken = taken, env.step(1 - int(taken))[0].argmax()
        repeats += taken == before
    assert repeats / 499 == pytest.approx(chance, abs=0.06 * bool(chance))


def test_training_follows_the_sticky_schedule_and_evaluation_covers_all_of_it():
    debug("--env-id Echo-v0 --sticky-actions 5e2:1,0:0 --total-timesteps 1000 --eval-every 400 --eval-epsilon 0.5")
    with np.load(max(Path("run/replay/gymnasium").iterdir())) as rows:
        rewards = rows["reward"][rows["age"] > 0]
    assert [len(np.unique(half)) for half in np.split(rewards, 2)] == [2, 1]
    early, *_, late = (line for line in metrics("run") if "eval/episodic_return" in line)
    assert early["eval/episodic_return"] == early["eval/return_sticky_0"] != early["eval/return_sticky_1"]
    assert late["eval/episodic_return"] == late["eval/return_sticky_1"] in (1500, 2000)


@pytest.mark.parametrize(
    ("flags", "frames"),
    [
        ("--env-id MinAtar/Breakout-v0 --sticky-actions 0:0.1,50:0.5 --capture-video", (1, 4, 10, 10)),
        ("--env-id MiniGrid-Empty-5x5-v0 --frame-stack 2 --capture-video", (2, 3, 7, 7)),
        (
            "--env-id ALE/Breakout-v5 --convs 4x8/8 --random-shift 4 --train-frequency 16 --eval-epsilon 1",
            (4, 1, 84, 84),
        ),
    ],
)
def test_image_games_train_and_resume_exactly(monkeypatch, flags, frames):
    debug(flags := f"{flags} --total-timesteps 200", "unbroken")
    interrupt(monkeypatch, flags, 120)
    debug(flags)
    assert_same_run("run", "unbroken")
    assert c51_bsuite.load_policy("run").inputs[0].shape[1:] == frames
    assert any(Path("run").glob("videos/*.mp4")) == ("video" in flags)


def test_losing_an_atari_life_ends_the_value_but_not_the_episode():
    env, ends = GymEnv("ALE/Breakout-v5", c51("--env-id ALE/Breakout-v5"), 0), []
    env.reset(0)
    while (True, True) not in ends:
        ends.append(env.step(1)[2:])
    assert ends.count((True, False)) == 4


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--env-id cach", "try catch"),
        ("--env-id CartPole", "CartPole-v1"),
        ("--env-id catch/20", "unknown task"),
        ("--env-id catch/3-1", "unknown task"),
        ("--env-id mnist", "--mnist-dir"),
        ("--env-id mnist --mnist-dir ../empty", "offline"),
        ("--env-id Pendulum-v1", "discrete"),
        ("--env-id MiniGrid-Empty-5x5-v0", r"\[minigrid\]"),
        ("--env-id MinAtar/Breakout-v0 --convs 4x11", "does not fit"),
        ("--env-id CartPole-v1 --sticky-actions 10:0.5", "step 0"),
        ("--env-id bandit,catch --keep-every 10", "--keep-every"),
        ("--sticky-actions 0.1", "bsuite"),
        ("--capture-video", "--capture-video"),
        ("--env-id CartPole-v1 --stop-when-solved", "--stop-when-solved"),
        ("--convs 4x3", "images"),
        ("--hidden 64x2", "--hidden"),
        ("--v-min 1 --v-max 1", "--v-min"),
        ("--priority variance", "--ensemble-size"),
        ("--spectral-norm -2 --divide-by-norm gradient", "-2L"),
        ("--buffer-size 1e12", "--buffer-size"),
        ("--env-id bandit/0,umbrella_distract --buffer-size 5e7", "--buffer-size"),
        ("--frame-stack 100000000000", "--frame-stack"),
        ("--n-atoms 100000000000000000000", "--n-atoms"),
        ("--end-e 0", "--epsilon-decay linear"),
    ],
)
def test_bad_input_is_named_and_leaves_no_run(monkeypatch, flags, cause):
    monkeypatch.setitem(sys.modules, "minigrid.wrappers", None)
    with pytest.raises(SystemExit, match=f"^error: .*{cause}"):
        c51_bsuite.main(flags.split())
    assert not list(Path().iterdir())
