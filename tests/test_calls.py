"""Training from Python: what docs/python.md promises."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from runs import ROOT, SCRIPTS, Debug, assert_same_run, checkpoint, metrics

import c51_bsuite
import rad_sac
from common import UserError

SMALL = dict(preset="debug", encoder_type="state", total_timesteps=480, eval_every=240)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_callback_in_another_thread_sees_each_evaluation_and_stops_a_run_that_then_resumes_exactly(name, tmp_path):
    script, seen = Debug(name, tmp_path), []
    args = script.module.make_args(**script.module.parse_flags(script.flags), run_dir=Path("run"))

    def callback(step, scores):
        torch.rand(1)
        seen.append({"step": step} | scores)
        return len(seen) == 1

    with ThreadPoolExecutor(1) as thread:
        scores = thread.submit(script.module.train, args, callback).result()
    assert seen == [{"step": checkpoint("run")["step"]} | scores]
    assert seen[0]["step"] < args.total_timesteps
    scores = script.module.train(args, callback)
    assert_same_run("run", script.unbroken)
    assert seen == [line for line in metrics("run") if "eval/episodic_return" in line]
    assert scores.items() < seen[-1].items()
    for wrong in (script.module.Args(preset="paper"), replace(args, preset="paper", run_dir=None)):
        with pytest.raises(UserError, match="make the settings with make_args"):
            script.module.train(wrong)
    with pytest.raises(UserError, match="as in the fast preset"):
        script.module.make_args(**vars(script.module.Args(preset="paper")))
    assert script.module.make_args(**vars(args)) == args
    assert not Path("runs").exists()


def test_threads_take_turns_and_give_the_runs_of_a_shell():
    rad_sac.train(args := rad_sac.make_args(**SMALL, run_dir="alone"))
    with ThreadPoolExecutor(2) as threads:
        list(
            threads.map(rad_sac.train, [replace(args, run_dir=Path("a")), replace(args, run_dir="b", seed=np.int8(2))])
        )
    assert_same_run("a", "alone")
    assert json.loads(Path("a/chosen.json").read_text()) == SMALL
    with pytest.raises(UserError, match="cannot start another run"):
        rad_sac.train(replace(args, run_dir="outer"), lambda *_: rad_sac.train(args))


def test_an_evaluation_returns_its_scores_waits_its_turn_and_is_not_mistaken_for_training():
    scores = rad_sac.train(training := rad_sac.make_args(**SMALL, run_dir="run"))
    args, waiting = rad_sac.make_args(run_dir="run", eval_only=True), []

    def start_an_evaluation(*_):
        waiting.append(thread.submit(rad_sac.evaluate_saved, args))
        assert not wait(waiting, timeout=0.5).done

    with ThreadPoolExecutor(1) as thread:
        rad_sac.train(replace(training, run_dir="disturbed"), start_an_evaluation)
    assert [each.result() for each in waiting] == [scores, scores]
    assert_same_run("disturbed", "run")
    for call, wrong in ((rad_sac.train, args), (rad_sac.evaluate_saved, training)):
        with pytest.raises(UserError, match="go to evaluate_saved"):
            call(wrong)
    with pytest.raises(UserError, match="make_args"):
        rad_sac.evaluate_saved(replace(args, env_kwargs='{"time_limit": 1}'))


def test_a_callback_evaluates_a_named_snapshot_but_not_a_checkpoint_that_lags():
    def evaluate(**flags):
        return rad_sac.evaluate_saved(rad_sac.make_args(run_dir="run", eval_only=True, **flags))

    def callback(_, scores):
        assert evaluate(snapshot="best.pt") == scores
        evaluate()

    with pytest.raises(UserError, match="older weights"):
        rad_sac.train(rad_sac.make_args(**SMALL, run_dir="run"), callback)


def test_a_run_gives_back_torchs_threads():
    threads = torch.get_num_threads()
    rad_sac.train(rad_sac.make_args(**SMALL, threads=threads + 1), lambda *_: True)
    assert torch.get_num_threads() == threads


def test_the_callers_random_numbers_go_on_as_if_there_were_no_run():
    def draw(*_):
        draws.append((random.random(), np.random.rand(), torch.rand(()).item()))

    draws = []
    rad_sac.seed_generators(5, torch.device("cpu"))
    for _ in range(3):
        draw()
    rad_sac.seed_generators(5, torch.device("cpu"))
    rad_sac.train(rad_sac.make_args(**SMALL), draw)
    draw()
    assert draws[3:] == draws[:3]


@pytest.mark.parametrize(("callback", "error"), [(lambda *_: 1 / 0, ZeroDivisionError), (lambda *_: 7, UserError)])
def test_a_run_is_saved_before_its_callbacks_mistake_is_raised(callback, error):
    for step in (240, 480):
        with pytest.raises(error):
            rad_sac.train(rad_sac.make_args(**SMALL, run_dir="run"), callback)
        assert checkpoint("run")["step"] == step


def test_python_values_give_the_settings_of_the_command_line():
    typed = rad_sac.parse_flags(
        ["--total-timesteps=1e4", "--gamma=1", "--seed=3", f"--run-dir={Path.home()}/a", '--env-kwargs={"a": "b"}']
    )
    given = dict(total_timesteps=1e4, gamma=1, seed=np.int64(3), run_dir="~/a", env_kwargs=dict(a=Path("b")))
    assert repr(rad_sac.make_args(**given)) == repr(rad_sac.make_args(**typed))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (dict(agent="DQN"), "one of 'c51', 'dqn'"),
        (dict(compile="False"), "True or False"),
        (dict(batch_size=2.5), "a whole number"),
        (dict(batch_size=True), "a whole number"),
        (dict(gamma=None), "a number"),
        (dict(gamma=2), r"--gamma must lie in \[0, 1\]"),
        (dict(gama=0.9), "try gamma"),
    ],
)
def test_a_value_that_the_command_line_would_refuse_is_refused(flags, cause):
    with pytest.raises(UserError, match=cause):
        c51_bsuite.make_args(**flags)


def test_the_optuna_page_prunes_poor_trials_and_finds_the_best(monkeypatch):
    (code,) = re.findall(r"`tune.py`:\s+```python\n((?s:.*?))```", (ROOT / "docs/python.md").read_text())
    flags = "--preset debug --encoder-type state --total-timesteps 600 --eval-every 200 --max-episode-steps 200"
    monkeypatch.setattr("sys.argv", ["tune.py", *flags.split(), "--learning-starts", "80"])
    exec(code, names := {})
    study, runs = names["study"], sorted(Path("runs/tuning").iterdir())
    assert any(trial.state.name == "PRUNED" and trial.last_step < 600 for trial in study.trials)
    assert [metrics(run)[-1]["step"] for run in runs] == [trial.last_step for trial in study.trials]
    best = runs[study.best_trial.number]
    assert study.best_params.items() < checkpoint(best)["args"].items()
    assert metrics(best)[-1]["eval/episodic_return"] == study.best_value
