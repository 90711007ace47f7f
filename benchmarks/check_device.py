"""Check every script on a device: its updates against the CPU's, resuming, compiling, and its speed.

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
from collections import defaultdict
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any, Literal, NamedTuple

import torch
import torch._inductor.config
import tyro
from torch import Tensor
from torch._dynamo.utils import counters
from torch._inductor.cudagraph_trees import get_manager
from torch.overrides import TorchFunctionMode

from common import UserError
from races import loops

TOLERANCE = 0.03  # TF32 keeps ten bits, and a few updates add to the difference
# Adam gives a gradient that is all rounding a whole step, so weights differ more. One that stands still has a gap of 1.
WEIGHT_TOLERANCE = 0.5
LOSS_UPDATES = 3
UPDATES = 8  # a CUDA graph is warmed up and recorded before it is replayed, and RAD's actor learns at every second one
CAUSES = f"an error, skipped CUDA graphs, or a gap above {TOLERANCE} in the losses or {WEIGHT_TOLERANCE} in the weights"
DRAWS = (torch.rand, torch.randn, torch.randint, torch.rand_like, torch.randn_like, torch.multinomial)


class Check(NamedTuple):
    script: str
    make_update: Callable[[Any], loops.Learner]
    flags: str  # which keep the random data small, and the first steps of the optimiser large enough to compare
    run_flags: str | None  # of a debug run that needs no renderer; None if another check resumes this script


BEACON = "--env-id solorl_tasks.beacon:Beacon-v0 --total-timesteps 450"
FEW_EPISODES = "--buffer-size 2000 --initial-episodes 1 --episodes-per-iteration 1"
CHECKS = {
    "rad_sac": Check("rad_sac", loops.rad_sac_update, "--buffer-size 1000", BEACON),
    "dreamer": Check("dreamer", loops.dreamer_update, "--buffer-size 1000 --encoder-type pixel --warmup 0", BEACON),
    "c51_bsuite": Check("c51_bsuite", loops.c51_bsuite_update, "", "--env-id CartPole-v1"),
    "c51_sweep": Check("extras.c51_sweep", loops.c51_sweep_update, "", "--env-id catch/0-1"),
    "pearl": Check("pearl", loops.pearl_update, "--buffer-size 500", ""),
    "bc_transformer": Check("bc_transformer", loops.bc_transformer_update, "--transitions 100 --warmup 0", ""),
    "genrl-model": Check("genrl", loops.genrl_pretraining_update, "", ""),
    "genrl-behaviour": Check("genrl", loops.genrl_behaviour_update, "--alignment initial", None),
    "skewfit-sac": Check("skewfit", loops.skewfit_sac_update, FEW_EPISODES, ""),
    "skewfit-model": Check("skewfit", loops.skewfit_model_update, FEW_EPISODES, None),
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


class History(NamedTuple):
    """What the first updates did."""

    losses: list[float]
    changes: dict[str, Tensor]  # of each network's weights, flat and on the CPU


class Gaps(NamedTuple):
    losses: float
    weights: float

    @property
    def are_small(self) -> bool:
        return self.losses <= TOLERANCE and self.weights <= WEIGHT_TOLERANCE

    @property
    def cells(self) -> list[str]:
        return [f"{gap:.2g}" for gap in self]


def weights_of(agent: torch.nn.Module) -> dict[str, Tensor]:
    """By network, so that a large one that learns cannot hide a small one that does not."""
    networks = defaultdict(list)
    for name, weight in agent.named_parameters():
        networks[name.split(".")[0]].append(weight.detach().cpu().flatten())
    return {name: torch.cat(weights) for name, weights in networks.items()}


def start(check: Check, flags: str) -> tuple[loops.Learner, History]:
    update = check.make_update(loops.settings(check.script, f"{check.flags} {flags}"))
    before = weights_of(update.agent)
    losses = [[loss.item() for loss in update().values()] for _ in range(UPDATES)]
    changes = {name: after - before[name] for name, after in weights_of(update.agent).items()}
    return update, History([loss for each in losses[:LOSS_UPDATES] for loss in each], changes)


def largest(gaps: list[float]) -> float:
    return max(gaps) if all(map(math.isfinite, gaps)) else math.inf


def compare(found: History, expected: History) -> Gaps:
    """The largest relative differences. Losses near zero are compared with 0.1 instead."""
    pairs = zip(found.losses, expected.losses, strict=True)
    loss_gap = largest([abs(loss - other) / max(abs(other), 0.1) for loss, other in pairs])
    if not any(change.any() for change in expected.changes.values()):  # two that learn nothing would agree
        return Gaps(loss_gap, math.inf)
    weight_gaps = []
    for name, change in expected.changes.items():
        weight_gaps.append(float((found.changes[name] - change).norm() / change.norm().clamp(min=1e-12)))
    return Gaps(loss_gap, largest(weight_gaps))


def gaps_to_cpu(check: Check, device: str) -> Gaps:
    flags = "--preset debug" + " --precision float32" * (check.script == "dreamer")
    with DrawOnCpu():
        return compare(start(check, f"{flags} --device {device}")[1], start(check, f"{flags} --device cpu")[1])


def cuda_graphs(device: torch.device) -> str:
    """Whether the compiled updates ran as CUDA graphs. torch only logs it when it falls back on plain kernels."""
    if device.type != "cuda":
        return ""
    manager = get_manager(device.index or 0, create_if_none_exists=False)
    has_recorded = manager is not None and any(manager.roots.values())
    return "yes" if has_recorded and not counters["inductor"]["cudagraph_skips"] else "skipped"


def resume(check: Check, device: str) -> str:
    """A debug run is extended from its checkpoint, and then evaluated on the CPU."""
    if check.run_flags is None:
        return ""
    script = importlib.import_module(check.script)
    with tempfile.TemporaryDirectory() as folder:
        flags = script.parse_flags(f"--preset debug --device {device} {check.run_flags}".split())
        script.train(args := script.make_args(**flags, run_dir=folder))
        script.train(script.make_args(run_dir=folder, total_timesteps=args.total_timesteps * 6 // 5))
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
    """A row's cells, and whether the check has passed."""
    flags = f"--preset {options.preset} --device {options.device}"
    to_cpu = gaps_to_cpu(check, options.device)
    cells = [*to_cpu.cells, resume(check, options.device)]
    update, eager = start(check, flags)
    cells.append(f"{rate(update, options.seconds):.3g}")
    if not options.compile:
        return cells, to_cpu.are_small
    del update
    torch.compiler.reset()
    counters.clear()
    began = time.perf_counter()
    with torch._inductor.config.patch(fallback_random=True):  # the same random numbers as eager mode
        update, compiled = start(check, f"{flags} --compile")
        waited = time.perf_counter() - began
        cells.append(f"{rate(update, options.seconds):.3g}")
    to_eager = compare(compiled, eager)
    graphs = cuda_graphs(next(update.agent.parameters()).device)
    cells += [*to_eager.cells, graphs, f"{waited:.0f}"]
    return cells, to_cpu.are_small and to_eager.are_small and graphs != "skipped"


def main(argv: list[str] | None = None) -> None:
    options, failed = tyro.cli(Options, args=argv, description=__doc__), []
    if unknown := set(options.names) - CHECKS.keys():
        sys.exit(f"error: there is no check {min(unknown)}: choose from {', '.join(CHECKS)}")
    try:
        loops.rad_sac.set_up_torch(loops.rad_sac.Args(device=options.device))
    except UserError as error:
        sys.exit(f"error: {error}")
    columns = ["check", "losses to the CPU", "weights to the CPU", "resumes", "updates a second"]
    if options.compile:
        columns += ["compiled", "losses to eager", "weights to eager", "CUDA graphs", "seconds to compile"]
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for name in options.names:
        try:
            with redirect_stdout(io.StringIO()):
                cells, has_passed = measure(CHECKS[name], options)
        except (Exception, SystemExit):  # time on a GPU is scarce, so one run should find every fault
            traceback.print_exc()
            cells, has_passed = ["raised an error"], False
        print("| " + " | ".join([name, *cells]) + " |", flush=True)
        failed += [] if has_passed else [name]
    if failed:
        sys.exit(f"{CAUSES}. These failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
