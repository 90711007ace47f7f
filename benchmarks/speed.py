"""Race our loops against their peers.

python benchmarks/speed.py
python benchmarks/speed.py dreamer pearl --device cuda --compile
"""

import dataclasses
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import tyro

from common import UserError
from races import baselines, loops, peers, timing
from races.timing import Loop, ratios, spread


class Race(NamedTuple):
    script: str
    flags: str
    ours: Callable[[Any], Loop]
    others: dict[str, Callable[[Any], Loop]]


def updates(make_update: Callable[[Any], loops.Update]) -> Callable[[Any], Loop]:
    return partial(loops.repeated, make_update)


# fmt: off
PAPER, CATCH = "--preset paper", "--preset paper --env-id catch/0"
RACES = {
    "rad_sac-pixels": Race("rad_sac", f"{PAPER} --buffer-size 2000", updates(loops.rad_sac_update),
                           {"SB3 SAC": peers.sb3_pixel_updates}),
    "rad_sac-fast": Race("rad_sac", "--buffer-size 2000", updates(loops.rad_sac_update),
                         {"SB3 SAC": peers.sb3_pixel_updates}),
    "rad_sac-state": Race("rad_sac", "--encoder-type state --actor-update-freq 1", loops.rad_sac_steps,
                          {"SB3 SAC": peers.sb3_state_steps}),
    "c51_bsuite-one": Race("c51_bsuite", CATCH, loops.c51_bsuite_steps, {"SB3 DQN": peers.sb3_dqn_steps}),
    "c51_bsuite-dqn": Race("c51_bsuite", f"{CATCH} --agent dqn", loops.c51_bsuite_steps,
                           {"SB3 DQN": peers.sb3_dqn_steps}),
    "c51_sweep": Race("extras.c51_sweep", f"{CATCH}-19", loops.c51_sweep_steps, {"SB3 DQN": peers.sb3_dqn_steps}),
    "dreamer": Race("dreamer", f"{PAPER} --size 1M --buffer-size 2e4", updates(loops.dreamer_update),
                    {"TorchRL": peers.torchrl_updates, "SheepRL": peers.sheeprl_updates}),
    "pearl": Race("pearl", f"{PAPER} --env-id cheetah-vel --buffer-size 5000", updates(loops.pearl_update),
                  {"a loop over tasks": baselines.pearl_task_loop}),
    "bc_transformer": Race("bc_transformer", f"{PAPER} --transitions 2000", updates(loops.bc_transformer_update),
                           {"full padding": baselines.bc_transformer_full_padding}),
    "genrl": Race("genrl", PAPER, updates(loops.genrl_pretraining_update),
                  {"step by step": baselines.genrl_step_by_step}),
    "skewfit-sac": Race("skewfit", f"{PAPER} --buffer-size 1e4", updates(loops.skewfit_sac_update), {}),
    "skewfit-model": Race("skewfit", f"{PAPER} --buffer-size 1e4", updates(loops.skewfit_model_update), {}),
}
# fmt: on
MATRIX_SIDE = 1024


def matrix_products(device: str) -> Loop:
    left, right, product = torch.randn(3, MATRIX_SIDE, MATRIX_SIDE, device=device)
    while True:
        torch.mm(left, right, out=product)
        yield 1


def run_race(title: str, race: Race, args: Any, options: "Options") -> None:
    starts = {"ours": partial(race.ours, args)}
    if options.compile:
        starts["ours, compiled"] = partial(race.ours, dataclasses.replace(args, compile=True))
    starts |= {name: partial(start, args) for name, start in race.others.items() if options.peers}
    everyone: dict[str, Any] = starts | dict(matrices=partial(matrix_products, args.device))
    with timing.warmed_up(everyone, args.threads, options.seconds) as contenders:
        times = timing.alternate(contenders, options.rounds, options.seconds)
        peaks = {name: contenders[name].ask(timing.peak_gigabytes) for name in starts}
        flops, product = (contenders[name].ask(timing.flops_each) for name in ("ours", "matrices"))
    share = spread([flops / product * ratio for ratio in ratios(times["matrices"], times["ours"])], ".0%")
    rate = f"{share} of {product / statistics.median(times['matrices']) / 1e9:.0f} GFLOP/s"
    rate = rate if flops else ""  # a whole loop runs in another thread, whose arithmetic is not counted
    for name in starts:
        verdict = rate if name == "ours" else f"{spread(ratios(times[name], times['ours']))} times as long"
        milliseconds = 1000 * statistics.median(times[name])
        print(f"| {title} | {name} | {milliseconds:.4g} | {verdict} | {peaks[name]:.2f} |", flush=True)


@dataclasses.dataclass
class Options:
    """Race our loops against their peers, and print a Markdown table."""

    races: tyro.conf.Positional[tuple[str, ...]] = tuple(RACES)
    """which to run"""
    device: str = "cpu"
    """cpu or cuda"""
    threads: int = 1
    """torch's CPU threads, for every contender"""
    compile: bool = False
    """also race ours with --compile"""
    peers: bool = True
    """race the peers and the plain baselines"""
    rounds: int = 5
    """timings of each contender"""
    seconds: float = 1.0
    """the least length of a timing"""
    flags: str = ""
    """more flags for the scripts, as in --flags='--batch-size 128'"""


def main(options: Options) -> None:
    for title in (title for title in options.races if title not in RACES):
        sys.exit(f"error: no race {title}: choose from {', '.join(RACES)}")
    if options.rounds < 1 or options.threads < 1:
        sys.exit("error: --rounds and --threads must be positive")
    print("| race | contender | ms an update or agent step | rate, or time: median (range) | peak GB |\n|-|-|-|-|-|")
    for title in options.races:
        race, shared = RACES[title], f"--device {options.device} --threads {options.threads} {options.flags}"
        try:
            run_race(title, race, loops.settings(race.script, f"{race.flags} {shared}"), options)
        except ModuleNotFoundError as error:
            sys.exit(
                f'error: {title} needs {error.name}: pip install -e ".[peers]", or leave out that race or its peers'
            )
        except UserError as error:
            sys.exit(f"error: {title}: {error}")


if __name__ == "__main__":
    main(tyro.cli(Options))
