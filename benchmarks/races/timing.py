"""Times loops against each other. Each lives in a process of its own, so none gains from another's set-up."""

import io
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

Loop = Generator[int, None, None]  # it yields the number of updates or steps that it has just taken
loop: Loop  # this process's


def begin(start: Callable[[], Loop], threads: int, calls: int) -> None:
    global loop
    torch.set_num_threads(threads)
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # start-up lines and progress bars
        loop = start()
        for _ in range(calls):
            next(loop)


def end() -> None:
    loop.close()


def seconds_each(duration: float) -> float:
    """For one update or step, over at least this long."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start, count = time.perf_counter(), next(loop)
    while time.perf_counter() - start < duration:
        count += next(loop)
    wait()
    return (time.perf_counter() - start) / count


def flops_each() -> float:
    """In matrix products and convolutions."""
    with FlopCounterMode(display=False) as counter:
        count = next(loop)
    return counter.get_total_flops() / count


def peak_gigabytes() -> float:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


class Contender(ProcessPoolExecutor):
    def ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.submit(function, *arguments).result()


@contextmanager
def warmed_up(starts: dict[str, Callable[[], Loop]], threads: int, duration: float) -> Iterator[dict[str, Contender]]:
    with ExitStack() as stack:
        contenders = {}
        for name, start in starts.items():
            contenders[name] = contender = stack.enter_context(Contender(1, multiprocessing.get_context("spawn")))
            contender.ask(begin, start, threads, 5 if "compiled" in name else 1)  # CUDA graphs come on the third call
            stack.callback(contender.ask, end)
            contender.ask(seconds_each, duration)
        yield contenders


def alternate(contenders: dict[str, Contender], rounds: int, duration: float) -> dict[str, list[float]]:
    """Each round times every contender, in the opposite order to the last, so that a drifting machine favours none."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: (-1) ** number]:
            times[name].append(contenders[name].ask(seconds_each, duration))
    return times


def ratios(above: list[float], below: list[float]) -> list[float]:
    """Round by round."""
    return [first / second for first, second in zip(above, below, strict=True)]


def spread(values: list[float], style: str = ".2f") -> str:
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"
