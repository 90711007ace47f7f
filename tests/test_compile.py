"""What --compile promises, and the benchmark's loops that show it."""

from functools import partial

import pytest
import torch
from runs import ROOT, checkpoint, finish

import bc_transformer
import dreamer
import genrl
import pearl
import skewfit
from races import loops

UPDATES = {
    loops.rad_sac_update: ("rad_sac", "--no-quiet-start"),
    loops.c51_bsuite_update: ("c51_bsuite", "--spectral-norm -2"),
    loops.c51_sweep_update: ("extras.c51_sweep", "--dropout 0.1"),
    loops.dreamer_update: ("dreamer", "--batch-length 2 --imagination-horizon 1 --precision float32"),
    loops.pearl_update: ("pearl", "--buffer-size 50"),
    loops.bc_transformer_update: ("bc_transformer", "--transitions 5"),
    loops.genrl_pretraining_update: ("genrl", ""),
    loops.genrl_behaviour_update: ("genrl", "--imagination-horizon 2 --alignment initial"),
    loops.skewfit_sac_update: ("skewfit", ""),
    loops.skewfit_model_update: ("skewfit", ""),
}
pytestmark = pytest.mark.slow
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request, monkeypatch):
    """On a CPU the traced graphs run without generated kernels, unless --inductor is given."""
    original = torch.compile
    if request.param == "cpu" and not request.config.getoption("--inductor"):
        monkeypatch.setattr(torch, "compile", lambda f, mode=None, **rest: original(f, backend="aot_eager", **rest))
    torch.compiler.reset()
    with torch._inductor.config.patch(fallback_random=True):  # the same random numbers as eager mode
        yield request.param


@pytest.mark.parametrize("make_update", UPDATES, ids=lambda function: function.__name__)
def test_compiled_updates_agree_with_eager_ones_call_after_call(make_update, device):
    """A graph that kept its first noise, or its first weights, would part from eager mode at the second call."""
    (script, flags), histories = UPDATES[make_update], []
    for mode in ("--no-compile", "--compile"):
        update = make_update(loops.settings(script, f"--preset debug --device {device} {flags} {mode}"))
        histories.append([])
        for call in range(5):
            with torch._dynamo.config.patch(error_on_recompile=call >= 2):
                histories[-1].append({tag: value.item() for tag, value in update().items()})
    assert histories[0][-1] != histories[0][-2]
    tolerance = 1e-3 if device == "cpu" else 3e-2  # TF32
    assert histories[1] == [pytest.approx(losses, rel=tolerance, abs=tolerance / 10) for losses in histories[0]]


@pytest.mark.parametrize(
    ("script", "budgets"),
    [
        (dreamer, (440, 520, 560)),
        (pearl, (300, 500, 700)),
        (bc_transformer, (2, 6, 8)),
        (genrl, (2, 6, 8)),
        (skewfit, (200, 300, 400)),
    ],
)
def test_a_run_moves_to_the_compiled_mode_and_back(script, budgets, device):
    """rad_sac.py does this with real kernels, in its own tests."""
    weights = []
    for budget, mode in zip(budgets, ("cpu", f"{device} --compile", "cpu --no-compile"), strict=True):
        script.main(f"--preset debug --run-dir run --total-timesteps {budget} --device {mode}".split())
        weights.append(torch.cat([tensor.flatten().float() for tensor in checkpoint("run")["agent"].values()]))
    assert not weights[0].equal(weights[1])
    assert not weights[1].equal(weights[2])


def test_the_benchmark_races_a_baseline_and_names_an_unknown_race():
    race = partial(finish, ROOT / "benchmarks/speed.py", "--rounds", 1, "--seconds", 0, "--flags=--preset debug")
    status, output = race("bc_transformer", "pearl", "genrl")
    assert status == 0, output
    assert "| bc_transformer | full padding |" in output
    status, output = race("c51_bsuite-one", "--no-peers")
    assert (status, "| c51_bsuite-one | ours |" in output) == (0, True), output
    assert "no race nothing" in race("nothing")[1]
