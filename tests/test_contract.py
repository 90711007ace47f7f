"""What docs/runs.md promises, for every script."""

import errno
import os
import shutil
import signal
import sys
import tomllib
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
from moviepy import VideoFileClip
from runs import (
    ROOT,
    SCRIPTS,
    Debug,
    Killed,
    assert_same_run,
    assert_same_weights,
    checkpoint,
    contents,
    fail_at_call,
    finish,
    launch,
    metrics,
    stopped_at,
    wait_for_lines,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

# Faults hit the shared text, which is the same in every script, so one script takes them all.
one_script = pytest.mark.parametrize("script", ["rad_sac"], indirect=True)


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    return Debug.on_demand(tmp_path_factory)


@pytest.fixture(params=SCRIPTS)
def script(request, scripts):
    return scripts(request.param)


@pytest.fixture
def finished(script):
    return shutil.copytree(script.unbroken, Path("finished"))


def test_every_script_of_the_package_is_under_contract():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert set(project["tool"]["setuptools"]["py-modules"]) == {name for name in SCRIPTS if "." not in name}
    assert {f"{name}:main" for name in SCRIPTS} <= set(project["project"]["scripts"].values())


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_shared_text_is_the_same_in_every_script_and_one_command_copies_it(name):
    text = (ROOT / f"{name.replace('.', '/')}.py").read_text()
    assert text.index("\nclass Agent") < text.index("\ndef train(") < text.index("\nclass Run(")
    Path("stale.py").write_text(text.replace("class Run(", "class Stale("))
    assert finish(ROOT / ".ci/share.py", "stale.py") == (0, "updated stale.py\n")
    assert Path("stale.py").read_text() == text


@pytest.mark.parametrize("name", SCRIPTS)
def test_importing_a_script_loads_no_simulator_and_no_other_script(name):
    unwanted = {"mujoco", "dm_control", "shimmy", "bsuite", *SCRIPTS} - {name}
    assert finish("-c", f"import sys, {name}; print(sys.modules.keys() & {unwanted})") == (0, "set()\n")


def test_the_run_directory_holds_settings_logs_and_weights(script):
    lines = metrics(script.unbroken)
    assert "env_id" in script.settings
    assert lines[-1]["step"] == script.settings["total_timesteps"]
    assert {"eval/episodic_return", "eval/episodic_return_std", "eval/episodic_return_max"} <= lines[-1].keys()
    events = EventAccumulator(str(script.unbroken)).Reload()
    assert {"charts/SPS", "time/update", "time/evaluate"} <= set(events.Tags()["scalars"])
    assert "hyperparameters/text_summary" in events.Tags()["tensors"]
    for tag in {tag for line in lines for tag in line} - {"step"}:
        logged = {line["step"]: line[tag] for line in lines if tag in line}
        assert {event.step: event.value for event in events.Scalars(tag)} == pytest.approx(logged)
    best = max(lines, key=lambda line: line.get("eval/episodic_return", -float("inf")))
    assert checkpoint(script.unbroken, "best.pt")["step"] == best["step"]
    assert checkpoint(script.unbroken)["format"] == script.module.FORMAT


def test_video_and_evaluation_do_not_change_training(script):
    script.run("--run-dir", "run", "--capture-video", "--eval-every", script.settings["total_timesteps"])
    assert_same_weights("run", script.unbroken)
    assert metrics("run")[-1] == metrics(script.unbroken)[-1]
    videos = list(Path("run/videos").iterdir())
    assert videos
    for video in videos:
        with VideoFileClip(video) as clip:
            frames = list(clip.iter_frames())
        assert frames[0].std() > 10
        assert (frames[0] != frames[-1]).any()


@one_script
def test_a_drawn_seed_gives_another_run_and_is_kept_on_resume(script, capsys):
    for _ in range(2):
        script.run("--run-dir", "run", "--seed", -1)
    assert "already finished" in capsys.readouterr().out
    assert metrics("run") != metrics(script.unbroken)


def test_a_renamed_copy_runs_anywhere_names_its_run_and_resumes_exactly_after_sigterm(script):
    with launch(shutil.copy(script.path, "my_idea.py"), *script.flags, "--checkpoint-seconds", 1000) as process:
        run_dir = next(Path(line.split(": ")[1].strip()) for line in process.stdout if "run directory: " in line)
        wait_for_lines(process, run_dir, 1)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 128 + signal.SIGTERM
    assert run_dir.match("runs/*__my_idea__1__*")
    assert len(metrics(run_dir)) < len(metrics(script.unbroken))
    script.run("--run-dir", run_dir)
    assert_same_run(run_dir, script.unbroken)


@one_script
@pytest.mark.parametrize(("name", "lines"), [("SIGINT", 1), ("SIGUSR1", 3), ("SIGKILL", 1), ("SIGKILL", 4)])
def test_other_signals_resume_exactly(script, name, lines):
    stop = signal.Signals[name]
    with script.launch("--run-dir", "run", "--checkpoint-seconds", 0 if stop == signal.SIGKILL else 1000) as process:
        wait_for_lines(process, "run", lines)
        process.send_signal(stop)
        assert process.wait(30) == (-stop if stop == signal.SIGKILL else 128 + stop)
    assert len(metrics("run")) < len(metrics(script.unbroken))
    if stop != signal.SIGKILL:
        assert checkpoint("run")["step"] >= metrics("run")[-1]["step"]
    script.run("--run-dir", "run")
    assert_same_run("run", script.unbroken)


@one_script
@pytest.mark.parametrize(
    ("owner", "name", "number"),
    # Consecutive calls hit each step of a save: the log, the replay chunk, the checkpoint, and its two renames.
    [(os, "fsync", n) for n in (1, 200, 201, 202)] + [(Path, "replace", n) for n in (2, 140, 141)],
)
def test_dying_at_any_point_of_a_save_loses_nothing(script, monkeypatch, owner, name, number):
    fail_at_call(monkeypatch, owner, name, number, Killed())
    with pytest.raises(Killed):
        script.run("--run-dir", "run", "--checkpoint-seconds", 0)
    script.run("--run-dir", "run")
    assert_same_run("run", script.unbroken)


@one_script
def test_a_full_disk_stops_the_run_and_leaves_a_checkpoint(script, monkeypatch, capsys):
    fail_at_call(monkeypatch, os, "fsync", 200, OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    with pytest.raises(SystemExit, match="No space left"):
        script.run("--run-dir", "run", "--checkpoint-seconds", 0)
    step = checkpoint("run")["step"]
    script.run("--run-dir", "run")
    assert f"resuming at step {step}" in capsys.readouterr().out
    assert_same_run("run", script.unbroken)


@one_script
def test_a_non_finite_loss_stops_the_run_and_leaves_a_finite_checkpoint(script):
    with pytest.raises(SystemExit, match="not finite"):
        script.run("--run-dir", "run", "--checkpoint-seconds", 0, "--critic-lr", 1e30)
    assert all(tensor.isfinite().all() for tensor in checkpoint("run")["agent"].values())


def flip_middle_byte(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 255]) + content[middle + 1 :]


@one_script
@pytest.mark.parametrize("damage", [lambda _: b"", lambda content: content[:-100], flip_middle_byte])
@pytest.mark.parametrize("pattern", ["checkpoint.pt", "replay/*"])
def test_the_previous_checkpoint_replaces_a_damaged_one(script, monkeypatch, damage, pattern, capsys):
    fail_at_call(monkeypatch, script.module.Run, "safe_point", 130, Killed())
    with pytest.raises(Killed):
        script.run("--run-dir", "run", "--checkpoint-seconds", 0)
    path = max(Path("run").glob(pattern))
    path.write_bytes(damage(path.read_bytes()))
    script.run("--run-dir", "run")
    assert str(path) in capsys.readouterr().out
    assert_same_run("run", script.unbroken)


@one_script
@pytest.mark.parametrize(("edit", "lost"), [(lambda log: log[:-9], 1), (lambda log: log.replace(b"\n", b"\r\n"), 0)])
def test_a_log_that_was_cut_short_or_saved_on_windows_goes_on_in_whole_lines(script, edit, lost):
    with stopped_at(script.module, 900):
        script.run("--run-dir", "run")
    log, count, expected = Path("run/metrics.jsonl"), len(metrics("run")), metrics(script.unbroken)
    log.write_bytes(edit(log.read_bytes()))
    script.run("--run-dir", "run")
    assert metrics("run") == expected[: count - lost] + expected[count:]


@one_script
def test_results_that_cannot_resume_are_not_overwritten(script, finished):
    for path in finished.glob("checkpoint*.pt"):
        path.unlink()
    before = contents(finished)
    with pytest.raises(SystemExit, match="no usable checkpoint"):
        script.run("--run-dir", finished)
    assert contents(finished) == before


@one_script
def test_the_run_directory_alone_brings_back_every_setting(script, finished):
    stored = script.settings | dict(track=True, run_dir="finished", wandb_entity="a", critic_lr=0.5)
    torch.save(checkpoint(finished) | dict(args=stored), finished / "checkpoint.pt")
    assert vars(script.module.make_args(run_dir="finished")) == stored
    assert not script.module.make_args(run_dir="finished", eval_only=True).track
    assert script.module.make_args(run_dir="finished", wandb_entity=None).wandb_entity is None


class Payload:
    def __reduce__(self):
        return os.mkdir, ("payload_ran",)


@one_script
def test_a_checkpoint_runs_no_code_and_unusable_ones_are_kept(script, finished):
    for path in finished.glob("checkpoint*.pt"):
        torch.save({"format": 1, "agent": Payload()}, path)
    before = contents(finished)
    with pytest.raises(SystemExit, match="no usable"):
        script.run("--run-dir", finished)
    assert not Path("payload_ran").exists()
    assert contents(finished) == before


@one_script
def test_a_newer_format_is_refused(script, finished):
    torch.save(checkpoint(finished) | {"format": script.module.FORMAT + 1}, finished / "checkpoint.pt")
    with pytest.raises(SystemExit, match="update this script"):
        script.run("--run-dir", finished)


@one_script
def test_a_second_process_is_refused(script):
    flags = ["--run-dir", "run", "--total-timesteps", "1e7"]
    with script.launch(*flags) as process:
        wait_for_lines(process, "run", 1)
        with pytest.raises(SystemExit, match="another process"):
            script.run(*flags)
        assert process.poll() is None


def test_a_finished_run_is_left_alone_and_a_larger_budget_extends_it(script, finished):
    budget, slim = script.settings["total_timesteps"] + 200, shutil.copytree(finished, "slim")
    shutil.rmtree(Path(slim, "replay"), ignore_errors=True)
    for run_dir in (finished, slim):
        before = contents(run_dir)
        script.run("--run-dir", run_dir)
        assert contents(run_dir) == before
    script.module.main(["--run-dir", str(finished), "--total_timesteps", f"{budget:e}"])
    earlier = metrics(script.unbroken)
    assert metrics(finished)[: len(earlier)] == earlier
    script.run("--run-dir", "longer", "--total-timesteps", budget)
    assert_same_weights(finished, "longer")


@one_script
def test_extending_needs_the_replay_and_does_not_start_again_without_it(script, finished):
    shutil.rmtree(finished / "replay")
    before = contents(finished)
    with pytest.raises(SystemExit, match=r"No such file.*replay"):
        script.run("--run-dir", finished, "--total-timesteps", "2e3")
    assert contents(finished) == before


@one_script
@pytest.mark.parametrize("change", [("--seed", 2), ("--batch-size", 3), ("--total-timesteps", 8)])
def test_changed_settings_are_refused_by_name(script, finished, change):
    before = contents(finished)
    with pytest.raises(SystemExit, match=f"{change[0]} was"):
        script.run("--run-dir", finished, *change)
    assert contents(finished) == before


def test_eval_only_repeats_the_last_score_and_changes_nothing(script, finished, capsys):
    before = contents(finished)
    script.module.main(["--eval-only", "--run-dir", str(finished)])
    assert f"return {metrics(finished)[-1]['eval/episodic_return']:.1f}" in capsys.readouterr().out
    assert contents(finished) == before


@one_script
def test_snapshots_can_be_evaluated(script, capsys):
    step = script.settings["eval_every"]
    script.run("--run-dir", "run", "--keep-every", step)
    score = next(line["eval/episodic_return"] for line in metrics("run") if "eval/episodic_return" in line)
    capsys.readouterr()
    script.run("--eval-only", "--run-dir", "run", "--snapshot", f"snapshots/{step}.pt", "--total-timesteps", "1e4")
    assert f"step {step}: return {score:.1f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--env-id Nowhere-v0", "Nowhere"),
        ("--device cuda:99", "cuda:99"),
        ("--device toaster", "toaster"),
        ("--batch-size 0", "--batch-size"),
        ("--total-timesteps -5", "--total-timesteps"),
        (f"--seed {2**70}", "--seed"),
        (f"--threads {2**70}", "--threads"),
        ("--eval-only", "--run-dir"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(script, flags, cause):
    with pytest.raises(SystemExit, match=f"^error: .*{cause}") as error:
        script.run(*flags.split())
    assert len(str(error.value).splitlines()) <= 2
    assert not list(Path().iterdir())


@one_script
def test_a_missing_extra_is_named(script, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(SystemExit, match="pip install wandb"):
        script.run("--track")
    assert not list(Path().iterdir())


@pytest.mark.slow
@one_script
def test_tracking_may_start_on_resume_and_keeps_its_id(script, finished):
    for extra in (8, 16):
        flags = ["--run-dir", finished, "--track", "--total-timesteps", script.settings["total_timesteps"] + extra]
        status, output = finish(script.path, *flags, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
        assert status == 0, output
    logs = list(finished.glob("wandb/offline-run-*/*.wandb"))
    assert len(logs) == 2
    assert len({log.name for log in logs}) == 1
    assert b"eval/episodic_return" in logs[0].read_bytes()


@one_script
@pytest.mark.parametrize(("ending", "status"), [(SystemExit(143), 0), (Killed(), 1)])
def test_a_stop_that_was_asked_for_is_no_failure_to_the_tracker(script, monkeypatch, ending, status):
    monkeypatch.setattr("wandb.init", init := MagicMock(**{"return_value.finish.return_value": None}))
    fail_at_call(monkeypatch, script.module.Run, "safe_point", 1, ending)
    with pytest.raises(type(ending)):
        script.run("--track")
    init.return_value.finish.assert_called_once_with(exit_code=status)
