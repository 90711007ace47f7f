"""Whether a step costs more, in time or in memory, once a run and its replay are ten times their usual length.

python benchmarks/endurance.py rad_sac pearl

Each script runs twice, and is suspended at its usual length and at ten times that. The two then take turns.
"""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from subprocess import DEVNULL

import psutil
import tyro

from races.timing import ratios, spread

PENDULUM = "--env-id Pendulum-v1 --encoder-type state --action-repeat 8 --eval-every 1e9"
# The default preset's steps and replay, then flags that make the run cheap: quick environments, and few updates.
RUNS = {
    "rad_sac": (160_000, 100_000, f"{PENDULUM} --updates-per-step 0.02"),
    "dreamer": (100_000, 100_000, f"{PENDULUM} --train-ratio 0.5"),
    "c51_bsuite": (100_000, 10_000, "--env-id CartPole-v1 --eval-every 0 --train-frequency 256 --log-every 1e3"),
    "pearl": (480_000, 1_000_000, "--eval-every 0 --updates-per-iteration 1"),
    "bc_transformer": (3_000, 4_000, "--preset debug --eval-every 0"),
    "genrl": (1_700, 128, "--preset debug --pretrain-updates 1e6"),
    "skewfit": (80_000, 100_000, "--eval-every 0 --encoder-type state --model-updates 4 --updates-per-iteration 16"),
}
REPLAY_FLAGS = {"bc_transformer": "--transitions", "genrl": "--collect-episodes"}


class Run:
    def __init__(self, process: psutil.Popen, log: Path) -> None:
        self.process, self.log = process, log

    def step(self) -> int:
        """That of the last whole line of the log."""
        if self.process.poll() is not None:
            sys.exit(f"error: {' '.join(self.process.args)} ended early, with status {self.process.returncode}")
        if not self.log.exists():
            return 0
        with self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - 20_000))
            lines = file.read().split(b"\n")
        return json.loads(lines[-2])["step"] if len(lines) > 2 else 0

    def pass_step(self, step: int, poll_seconds: float = 0.01) -> tuple[int, float]:
        """The first logged step beyond this one, and the CPU seconds until then."""
        while (reached := self.step()) <= step:
            time.sleep(poll_seconds)
        return reached, sum(self.process.cpu_times()[:2])

    def seconds_each(self, steps: int) -> float:
        self.process.resume()
        first, start = self.pass_step(self.step())
        last, end = self.pass_step(first + steps)
        self.process.suspend()
        return (end - start) / (last - first)


@contextmanager
def suspended_run(script: str, scale: int) -> Iterator[Run]:
    steps, replay, flags = RUNS[script]
    flags += f" {REPLAY_FLAGS.get(script, '--buffer-size')} {scale * replay}"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(__file__).parent.parent / f"{script}.py"
        words = [*flags.split(), "--total-timesteps", str(20 * steps), "--device", "cpu", "--run-dir", folder]
        with psutil.Popen([sys.executable, str(path), *words], stdout=DEVNULL) as process:
            try:
                (run := Run(process, Path(folder, "metrics.jsonl"))).pass_step(scale * steps, poll_seconds=0.2)
                process.suspend()
                yield run
            finally:
                if process.poll() is None:
                    process.kill()


def main(scripts: tuple[str, ...] = tuple(RUNS), /, rounds: int = 5) -> None:
    """Compare the usual run with one of ten times its length, and print a Markdown table."""
    for script in (script for script in scripts if script not in RUNS):
        sys.exit(f"error: no run for {script}: choose from {', '.join(RUNS)}")
    print("| script | steps | a step's time at ten times that: median (range) | GB, usual and long |\n|-|-|-|-|")
    for script in scripts:
        steps = RUNS[script][0]
        with suspended_run(script, 1) as usual, suspended_run(script, 10) as long:
            times = [[run.seconds_each(steps // 16) for run in (long, usual)] for _ in range(rounds)]
            memory = ", ".join(f"{run.process.memory_info().rss / 1e9:.2f}" for run in (usual, long))
        ratio = spread(ratios(*map(list, zip(*times, strict=True))))
        print(f"| {script} | {steps:,} | {ratio} | {memory} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
