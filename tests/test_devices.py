"""Every script on stand-ins for CUDA and mps, and the benchmark that checks a real device."""

import importlib
import itertools
import json
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from runs import assert_same_run, checkpoint, settings, stopped_at
from stand_in import StandIn

import bc_transformer
import c51_bsuite
import check_device
import dreamer
import genrl
import pearl
import rad_sac
import skewfit
from extras import c51_sweep

BEACON = "--env-id solorl_tasks.beacon:Beacon-v0 --max-episode-steps 6"
PENDULUM = "--env-id Pendulum-v1 --max-episode-steps 6 --encoder-type pixel"
FEW_STEPS = "--total-timesteps 20 --learning-starts 14 --log-every 4"
CARTPOLE = "--env-id CartPole-v1 --max-episode-steps 9 --spectral-norm -2"
# A short run, and a step after its first update at which to stop it.
RUNS = {
    rad_sac: (f"{BEACON} {FEW_STEPS} --data-augs crop-cutout-color_jitter-rand_conv", 17),
    dreamer: (f"{PENDULUM} {FEW_STEPS} --random-shift 1 --capture-video", 18),
    c51_bsuite: (f"{CARTPOLE} {FEW_STEPS}", 17),
    c51_sweep: (f"{CARTPOLE} {FEW_STEPS} --priority bald --ensemble-size 2 --dropout 0.1", 17),
    pearl: ("--total-timesteps 500", 300),
    bc_transformer: ("--total-timesteps 4", 2),
    genrl: ("--pretrain-updates 2 --total-timesteps 4", 1),
    skewfit: ("--total-timesteps 300", 200),
}
ON_A_CPU = ["--device=cpu", "--preset=debug", "--no-compile", "--seconds=0"]
ON_HOST = (rad_sac, dreamer, c51_bsuite, c51_sweep, genrl)
pytestmark = pytest.mark.slow
CASES = [(script, kind, "") for script in RUNS for kind in ("cuda", "mps")]
CASES += [(script, "cuda", "--replay-device cpu") for script in ON_HOST]


def run(script, flags):
    script.main(f"--preset debug {RUNS[script][0]} {flags}".split())


@pytest.mark.parametrize(("script", "kind", "flags"), CASES, ids=lambda value: getattr(value, "__name__", value))
def test_a_run_trains_resumes_exactly_and_evaluates(script, kind, flags):
    flags += f" --device {kind} --run-dir"
    with StandIn(kind) as gpu:
        run(script, f"{flags} unbroken")
        with stopped_at(script, RUNS[script][1]):
            run(script, f"{flags} stopped")
        early = checkpoint("stopped")["agent"]
        run(script, f"{flags} stopped")
        script.main(f"--eval-only --device {kind} --run-dir stopped".split())
    assert gpu.waits  # or it never used the device
    assert_same_run("stopped", "unbroken")
    assert any(not weight.equal(checkpoint("stopped")["agent"][name]) for name, weight in early.items())
    assert "eval/episodic_return" in json.loads(Path("stopped/evaluations.jsonl").read_text())


@pytest.mark.parametrize("script", ON_HOST)
def test_a_replay_that_does_not_fit_names_the_flag_that_mends_it(script):
    with StandIn("cuda", free_bytes=100):
        with pytest.raises(SystemExit, match="--replay-device cpu"):
            run(script, "--device cuda --run-dir run")
        run(script, "--device cuda --run-dir run --replay-device cpu")
    assert checkpoint("run")["step"]


@pytest.mark.parametrize("name", [name for name in check_device.CHECKS if not name.startswith("genrl")])
def test_an_update_never_waits_for_the_device(name):
    """torch's clipping of gradients asks C++ for their device, which a stand-in cannot fool. GenRL is tried on meta."""
    with StandIn("cuda") as gpu:
        update, _ = check_device.start(check_device.CHECKS[name], "--preset debug --device cuda")
        gpu.waits.clear()
        update()
    assert not gpu.waits


@pytest.mark.parametrize("name", check_device.CHECKS)
def test_the_benchmark_finds_the_updates_of_the_cpu_on_a_device(name):
    with StandIn("cuda"):
        gaps = check_device.gaps_to_cpu(check_device.CHECKS[name], "cuda")
    assert gaps.losses < 1e-4
    assert gaps.weights < 0.05


def test_the_benchmark_notices_other_losses(monkeypatch):
    monkeypatch.setattr(check_device, "DRAWS", ())
    with StandIn("cuda"):
        assert check_device.gaps_to_cpu(check_device.CHECKS["dreamer"], "cuda").losses > check_device.TOLERANCE


def test_the_benchmark_passes_on_a_cpu(capsys):
    check_device.main(ON_A_CPU)
    rows = capsys.readouterr().out.splitlines()[2:]
    assert [row.split(" | ")[:3] for row in rows] == [[f"| {name}", "0", "0"] for name in check_device.CHECKS]


@pytest.mark.parametrize("preset", ["paper", "fast"])
@pytest.mark.parametrize("name", check_device.CHECKS)
def test_the_benchmark_has_settings_that_every_preset_accepts(name, preset):
    check = check_device.CHECKS[name]
    assert settings(importlib.import_module(check.script), f"{check.flags} --preset {preset}").preset == preset


def switched_off(check, calls, count=None):
    """The check, in which the optimisers of the agents with these numbers, or the first `count` of each, do nothing."""
    numbers = itertools.count()

    def make_update(args):
        update = check.make_update(args)
        optimizers = [value for value in vars(update.agent).values() if isinstance(value, torch.optim.Optimizer)]
        assert optimizers
        for optimizer in optimizers[:count] if next(numbers) in calls else ():
            optimizer.step = lambda: torch.zeros(())
        return update

    return check._replace(make_update=make_update, run_flags=None)


@pytest.mark.parametrize("calls", [{0}, {0, 1}], ids=["on the device", "everywhere"])
def test_the_benchmark_fails_every_check_with_the_optimisers_off(monkeypatch, capsys, calls):
    checks = {name: switched_off(check, calls) for name, check in check_device.CHECKS.items()}
    monkeypatch.setattr(check_device, "CHECKS", checks)
    with pytest.raises(SystemExit, match=f"failed: {', '.join(checks)}$"):
        check_device.main(ON_A_CPU)
    for row in capsys.readouterr().out.splitlines()[2:]:
        assert float(row.split(" | ")[2]) >= 1


def test_the_benchmark_notices_one_optimiser_of_several():
    assert check_device.gaps_to_cpu(switched_off(check_device.CHECKS["pearl"], {0}, count=1), "cpu").weights >= 1


@pytest.mark.parametrize(
    ("recorded", "skips", "cell"), [([1], 0, "yes"), ([1], 1, "skipped"), ([], 0, "skipped"), (None, 0, "skipped")]
)
def test_the_benchmark_fails_if_cuda_graphs_were_skipped(monkeypatch, capsys, recorded, skips, cell):
    """torch's count of skips and its list of graphs are stood in for, as is compiling."""

    def compiled(function, **_):
        check_device.counters["inductor"]["cudagraph_skips"] += skips
        return function

    manager = None if recorded is None else SimpleNamespace(roots={0: recorded})
    monkeypatch.setattr(check_device, "get_manager", lambda *_, **__: manager)
    monkeypatch.setattr(check_device, "resume", lambda *_: "")
    monkeypatch.setattr(torch, "compile", compiled)
    with StandIn("cuda"), nullcontext() if cell == "yes" else pytest.raises(SystemExit, match=r"failed: pearl$"):
        check_device.main(["pearl", "--preset=debug", "--seconds=0"])
    assert capsys.readouterr().out.splitlines()[-1].split(" | ")[-4:-1] == ["0", "0", cell]


def test_the_benchmark_reports_a_failure_and_goes_on(monkeypatch, capsys):
    monkeypatch.setattr(pearl.Agent, "update", lambda *_: 1 / 0)
    with pytest.raises(SystemExit, match=r"failed: pearl$"):
        check_device.main(["pearl", "c51_bsuite", *ON_A_CPU])
    assert "| c51_bsuite | 0 | 0 | yes |" in capsys.readouterr().out
