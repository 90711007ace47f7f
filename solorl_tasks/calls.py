"""Checks a script's settings, and makes calling it from Python as safe as typing its flags."""

import os
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from difflib import get_close_matches
from functools import wraps
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np
import torch

from common import UserError
from solorl_tasks.naming import as_env_kwargs

Callback = Callable[[int, dict[str, float]], bool | None]  # takes the step and the scores; true stops the run
Result = TypeVar("Result")

REPLACEABLE = {"seed", "run_dir", "work_dir", "exp_name"}  # no other setting follows from these
CHOSEN: dict[str, dict[str, Any]] = {}  # for all settings that a make_args has returned, the flags that it was given
TURN = threading.RLock()  # a callback may evaluate a snapshot
THIS_THREAD = threading.local()


class Stopped(Exception):
    """A callback has stopped the run, which is saved."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_intervals(args: Any) -> None:
    """Each value must lie in the interval that its type names, as in Annotated[float, "[0, 1)"]."""
    for name, hint in get_type_hints(type(args), include_extras=True).items():
        value = getattr(args, name)
        notes = [note for part in (hint, *get_args(hint)) for note in getattr(part, "__metadata__", ())]
        for interval in (note for note in notes if str(note).startswith(("[", "(")) and value is not None):
            low, high = map(float, interval[1:-1].split(","))
            if not (low < value < high or (value, interval[0]) == (low, "[") or (value, interval[-1]) == (high, "]")):
                raise UserError(f"{flag(name)} must lie in {interval}, not {value}")


def converted(value: Any, hint: Any) -> Any:
    """The value as the command line would give it. Raises ValueError, with what was wanted, if it would refuse it."""
    kind, parts = get_origin(hint), get_args(hint)
    if kind is Annotated:
        return converted(value, parts[0])
    if kind in (Union, UnionType) and len(parts) == 2 and NoneType in parts:
        return None if value is None else converted(value, next(part for part in parts if part is not NoneType))
    if kind is Literal and value not in parts:
        raise ValueError(f"one of {', '.join(map(repr, parts))}")
    if kind is tuple and isinstance(value, list):
        return tuple(value)
    if (hint is float and type(value) is int) or (hint is int and type(value) is float and value.is_integer()):
        return hint(value)
    if hint in (bool, int, float, str) and type(value) is not hint:
        raise ValueError({bool: "True or False", int: "a whole number", float: "a number", str: "text"}[hint])
    return value


def plain(value: Any) -> Any:
    """With text for paths, and Python's numbers for NumPy's."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def fingerprint(args: Any) -> str:
    return repr({name: value for name, value in vars(args).items() if name not in REPLACEABLE})


def with_plain_values(args: Any) -> Any:
    """What `dataclasses.replace` may have put in was not converted or checked."""
    args = replace(args, **plain({name: value for name, value in vars(args).items() if name in REPLACEABLE}))
    check_intervals(args)
    return args


def chosen_flags(args: Any) -> dict[str, Any]:
    """Those that were given, as opposed to the settings that follow from them."""
    return CHOSEN.get(fingerprint(args), {})


def refuse_another_preset(args: Any, make_args: Callable[..., Any], presets: tuple[str, ...]) -> None:
    """For settings that were all given, as by `**vars(Args(preset="paper"))`, so that no preset was applied."""
    shared = {}
    for preset in (args.preset, *presets):
        with suppress(UserError):
            defaults = vars(make_args(env_id=args.env_id, preset=preset))
            shared[preset] = sum(value == defaults[name] for name, value in vars(args).items() if name != "preset")
    if args.preset in shared and (nearest := max(shared, key=lambda preset: shared[preset])) != args.preset:
        cause = f"every setting was given, mostly as in the {nearest} preset, so preset={args.preset!r} has no effect"
        raise UserError(f"{cause}: give make_args only those that you choose")


def taking(flags_class: type) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """For a script's `make_args`: checks its keywords against the fields of a class, and remembers what it made."""

    def decorate(make_args: Callable[..., Result]) -> Callable[..., Result]:
        @wraps(make_args)
        def checked(**flags: Any) -> Result:
            hints = get_type_hints(flags_class)
            flags = plain(flags)
            if isinstance(flags.get("env_kwargs"), dict):
                flags["env_kwargs"] = as_env_kwargs(flags["env_kwargs"])
            for name, value in flags.items():
                if name not in hints:
                    nearest = ", ".join(get_close_matches(name, hints, cutoff=0))
                    raise UserError(f"there is no setting {name}: try {nearest}")
                try:
                    flags[name] = converted(value, hints[name])
                except ValueError as wanted:
                    raise UserError(f"{name} takes {wanted}, and not {value!r}") from None
                if str(value).startswith("~/") and name.endswith(("_dir", "init_from")):
                    flags[name] = str(Path(value).expanduser())  # as a shell would have done
            args = make_args(**flags)
            if vars(args).keys() - REPLACEABLE <= flags.keys():
                refuse_another_preset(args, make_args, get_args(hints["preset"]))
            CHOSEN[fingerprint(args)] = {name: flags[name] for name in sorted(flags.keys() - REPLACEABLE)}
            return args

        return checked

    return decorate


class CallersGenerators:
    """Keeps the caller's random numbers apart from a run's, or every draw after a run would follow from its seed."""

    def keep(self) -> None:
        self.states = random.getstate(), np.random.get_state(), torch.get_rng_state()

    def restore(self) -> None:
        random.setstate(self.states[0])
        np.random.set_state(self.states[1])
        torch.set_rng_state(self.states[2])


@contextmanager
def turn(args: Any, eval_only: bool) -> Iterator[CallersGenerators]:
    """Calls would share the global generators, so those of other threads wait.

    It also refuses settings that `make_args` did not make, since `Args` itself applies no preset or task's defaults.
    """
    if fingerprint(args) not in CHOSEN:
        cause = "Args and dataclasses.replace apply no preset, and none of the task's defaults"
        raise UserError(f"{cause}: make the settings with make_args(...), in the process that uses them")
    if args.eval_only != eval_only:
        raise UserError("settings with eval_only=True go to evaluate_saved, and all others to train")
    with TURN:
        generators = CallersGenerators()
        generators.keep()
        threads = torch.get_num_threads()
        try:
            yield generators
        finally:
            generators.restore()
            torch.set_num_threads(threads)


def between_runs(evaluate: Callable[[Any], Result]) -> Callable[[Any], Result]:
    """For a script's `evaluate_saved`."""

    @wraps(evaluate)
    def guarded(args: Any) -> Result:
        if getattr(THIS_THREAD, "is_training", False) and not args.snapshot:
            fix = "set keep_every, and evaluate the snapshots once train has returned"
            raise UserError(f"a callback comes before its step's checkpoint, and would evaluate older weights: {fix}")
        with turn(args, eval_only=True):
            return evaluate(with_plain_values(args))

    return guarded


def one_run_at_a_time(train: Callable[[Any, Callback | None], Result]) -> Callable[..., Result]:
    """For a script's `train`. A callback's exception stops the run, and is raised once that has saved."""

    @wraps(train)
    def guarded(args: Any, callback: Callback | None = None) -> Result:
        errors: list[Exception] = []

        def should_stop(step: int, scores: dict[str, float]) -> bool:
            generators.restore()  # the script puts its own back afterwards
            try:
                answer = callback(step, scores) if callback else None
                if not isinstance(answer, bool | np.bool_ | None):
                    raise UserError(f"a callback returns True to stop, or False or None to go on, and not {answer!r}")
            except Exception as error:
                errors.append(error)
                answer = True
            generators.keep()
            return bool(answer)

        if getattr(THIS_THREAD, "is_training", False):
            raise UserError("a callback cannot start another run: start it once this one has returned")
        with turn(args, eval_only=False) as generators:
            THIS_THREAD.is_training = True
            try:
                result = train(with_plain_values(args), should_stop)
            finally:
                THIS_THREAD.is_training = False
        if errors:
            raise errors[0]
        return result

    return guarded


def require_fitted(source: dict[str, Any], obs: dict[str, Any]) -> None:
    """rad_sac.py's --init-from keeps the source's background and colours, which that run fits at its first update."""
    settings = source["args"] or {}
    if "image" in obs and not settings.get("init_from") and source["step"] <= settings.get("learning_starts", -1):
        raise UserError(f"{source['path']} was saved before its first update: give --init-from later weights, or none")
