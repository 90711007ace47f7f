"""Check every script on a device: its losses against the CPU's, resuming, compiling, and its updates a second.

python benchmarks/check_device.py
python benchmarks/check_device.py rad_sac dreamer --device mps --no-compile
"""

import dataclasses
import importlib
import io
import math
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any, Literal, NamedTuple

import torch
import torch._inductor.config
import tyro
from torch.overrides import TorchFunctionMode

from common import UserError
from races import loops

TOLERANCE = 0.03  # TF32 keeps ten bits, and a few updates add to the difference
UPDATES = 3
DRAWS = (torch.rand, torch.randn, torch.randint, torch.rand_like, torch.randn_like, torch.multinomial)


class Check(NamedTuple):
    script: str
    make_update: Callable[[Any], loops.Update]
    flags: str  # which keep the random data small
    run_flags: str | None  # of a debug run that needs no renderer; None if another check resumes this script


BEACON = "--env-id solorl_tasks.beacon:Beacon-v0 --total-timesteps 450"
CHECKS = {
    "rad_sac": Check("rad_sac", loops.rad_sac_update, "--buffer-size 1000", BEACON),
    "dreamer": Check("dreamer", loops.dreamer_update, "--buffer-size 1000 --encoder-type pixel", BEACON),
    "c51_bsuite": Check("c51_bsuite", loops.c51_bsuite_update, "", "--env-id CartPole-v1"),
    "c51_sweep": Check("extras.c51_sweep", loops.c51_sweep_update, "", "--env-id catch/0-1"),
    "pearl": Check("pearl", loops.pearl_update, "--buffer-size 500", ""),
    "bc_transformer": Check("bc_transformer", loops.bc_transformer_update, "--transitions 100", ""),
    "genrl-model": Check("genrl", loops.genrl_pretraining_update, "", ""),
    "genrl-behaviour": Check("genrl", loops.genrl_behaviour_update, "--alignment initial", None),
    "skewfit-sac": Check("skewfit", loops.skewfit_sac_update, "--buffer-size 2000", ""),
    "skewfit-model": Check("skewfit", loops.skewfit_model_update, "--buffer-size 2000", None),
}


@dataclasses.dataclass
class Options:
    names: tyro.conf.Positional[tuple[str, ...]] = tuple(CHECKS)  # the checks to make
    device: str = "cuda"  # cuda:N, mps or cpu
    preset: Literal["paper", "fast", "debug"] = "paper"  # the size at which updates are compiled and timed
    compile: bool = True  # also check and time compiled updates
    seconds: float = 2.0  # of updates for each timing


class DrawOnCpu(TorchFunctionMode):
    """Gives every device the CPU's random numbers, without which their losses could not be compared."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in DRAWS:
            return function(*args, **kwargs or {})
        options = dict(kwargs or {})
        device = options.pop("device", None) or getattr(args[0], "device", "cpu")
        return function(*(x.cpu() if isinstance(x, torch.Tensor) else x for x in args), **options).to(device)


def start(check: Check, flags: str) -> tuple[loops.Update, list[float]]:
    """An update, and the losses of its first calls."""
    update = check.make_update(loops.settings(check.script, f"{check.flags} {flags}"))
    return update, [loss.item() for _ in range(UPDATES) for loss in update().values()]


def gap(losses: list[float], expected: list[float]) -> float:
    """The largest relative difference. Losses near zero are compared with 0.1 instead."""
    gaps = [abs(loss - other) / max(abs(other), 0.1) for loss, other in zip(losses, expected, strict=True)]
    return max(gaps) if all(map(math.isfinite, gaps)) else math.inf


def gap_to_cpu(check: Check, device: str) -> float:
    flags = "--preset debug" + " --precision float32" * (check.script == "dreamer")
    with DrawOnCpu():
        return gap(start(check, f"{flags} --device {device}")[1], start(check, f"{flags} --device cpu")[1])


def resume(check: Check, device: str) -> str:
    """A debug run is extended from its checkpoint, and then evaluated on the CPU."""
    if check.run_flags is None:
        return ""
    script = importlib.import_module(check.script)
    with tempfile.TemporaryDirectory() as folder:
        args = loops.settings(check.script, f"--preset debug --device {device} {check.run_flags}")
        script.train(dataclasses.replace(args, run_dir=folder))
        script.train(dataclasses.replace(args, run_dir=folder, total_timesteps=args.total_timesteps * 6 // 5))
        script.main(["--run-dir", folder, "--eval-only", "--device", "cpu"])
    return "yes"


def rate(update: loops.Update, seconds: float) -> float:
    """Updates a second. Reading a loss waits for the device, as training does."""
    began, count = time.perf_counter(), 0
    while not count or time.perf_counter() - began < seconds:
        for _ in range(2):  # RAD's actor learns at every second one
            next(iter(update().values())).item()
        count += 2
    return count / (time.perf_counter() - began)


def measure(check: Check, options: Options) -> tuple[list[str], bool]:
    """A row's cells, and whether the losses agree."""
    flags, worst = f"--preset {options.preset} --device {options.device}", gap_to_cpu(check, options.device)
    cells = [f"{worst:.2g}", resume(check, options.device)]
    update, eager = start(check, flags)
    cells.append(f"{rate(update, options.seconds):.3g}")
    if options.compile:
        del update
        torch.compiler.reset()
        began = time.perf_counter()
        with torch._inductor.config.patch(fallback_random=True):  # the same random numbers as eager mode
            update, compiled = start(check, f"{flags} --compile")
            waited, worst = time.perf_counter() - began, max(worst, gap(compiled, eager))
            cells += [f"{rate(update, options.seconds):.3g}", f"{gap(compiled, eager):.2g}", f"{waited:.0f}"]
    return cells, worst <= TOLERANCE


def main(argv: list[str] | None = None) -> None:
    options, failed = tyro.cli(Options, args=argv, description=__doc__), []
    if unknown := set(options.names) - CHECKS.keys():
        sys.exit(f"error: there is no check {min(unknown)}: choose from {', '.join(CHECKS)}")
    try:
        loops.rad_sac.set_up_torch(loops.rad_sac.Args(device=options.device))
    except UserError as error:
        sys.exit(f"error: {error}")
    columns = ["check", "gap to the CPU", "resumes", "updates a second"]
    columns += ["compiled", "gap to eager", "seconds to compile"] * options.compile
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for name in options.names:
        try:
            with redirect_stdout(io.StringIO()):
                cells, agrees = measure(CHECKS[name], options)
        except (Exception, SystemExit):  # time on a GPU is scarce, so one run should find every fault
            traceback.print_exc()
            cells, agrees = ["raised an error"], False
        print("| " + " | ".join([name, *cells]) + " |", flush=True)
        failed += [] if agrees else [name]
    if failed:
        sys.exit(f"an error, or a gap above {TOLERANCE}. These failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
