"""Checks a script's settings, and makes calling it from Python as safe as typing its flags."""

import os
import threading
from collections.abc import Callable
from difflib import get_close_matches
from functools import wraps
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np

from common import UserError
from solorl_tasks.naming import as_env_kwargs

Callback = Callable[[int, dict[str, float]], bool | None]  # takes the step and the scores; true stops the run
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

REPLACEABLE = {"seed", "run_dir", "work_dir", "exp_name"}  # no other setting follows from these
CHOSEN: dict[str, list[str]] = {}  # for all settings that a make_args has returned, the flags that it was given
TRAINING = threading.Lock()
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
    value = value.item() if isinstance(value, np.generic) else value
    if kind is Annotated:
        return converted(value, parts[0])
    if kind in (Union, UnionType) and len(parts) == 2 and NoneType in parts:
        return None if value is None else converted(value, next(part for part in parts if part is not NoneType))
    if kind is Literal and value not in parts:
        raise ValueError(f"one of {', '.join(map(repr, parts))}")
    if kind is tuple and isinstance(value, list):
        return tuple(value)
    if hint is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if (hint is float and type(value) is int) or (hint is int and type(value) is float and value.is_integer()):
        return hint(value)
    if hint in (bool, int, float, str) and type(value) is not hint:
        raise ValueError({bool: "True or False", int: "a whole number", float: "a number", str: "text"}[hint])
    return value


def fingerprint(args: Any) -> str:
    return repr({name: value for name, value in vars(args).items() if name not in REPLACEABLE})


def chosen_flags(args: Any) -> list[str]:
    """The names of those that were given, as opposed to the settings that follow from them."""
    return CHOSEN.get(fingerprint(args), [])


def taking(flags_class: type) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """For a script's `make_args`: checks its keywords against the fields of a class, and remembers what it made."""

    def decorate(make_args: Callable[..., Result]) -> Callable[..., Result]:
        @wraps(make_args)
        def checked(**flags: Any) -> Result:
            hints = get_type_hints(flags_class)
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
            args = make_args(**flags)
            CHOSEN[fingerprint(args)] = sorted(flags)
            return args

        return checked

    return decorate


def one_run_at_a_time(train: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a script's `train`. Runs would share torch's random numbers, so those of other threads wait their turn.

    It also refuses settings that `make_args` did not make, since `Args` itself applies no preset or task's defaults.
    """

    @wraps(train)
    def guarded(*values: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        args: Any = values[0] if values else keywords["args"]
        if fingerprint(args) not in CHOSEN:
            cause = "Args and dataclasses.replace apply no preset, and none of the task's defaults"
            raise UserError(f"{cause}: make the settings with make_args(...), in the process that trains")
        if args.eval_only:
            raise UserError("these settings are for an evaluation: give them to evaluate_saved")
        if getattr(THIS_THREAD, "is_training", False):
            raise UserError("a callback cannot start another run: start it once this one has returned")
        with TRAINING:
            THIS_THREAD.is_training = True
            try:
                return train(*values, **keywords)
            finally:
                THIS_THREAD.is_training = False

    return guarded
