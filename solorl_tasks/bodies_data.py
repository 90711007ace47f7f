"""Turns --env-id or --data-dir into pairs, each with its episodes divided into tests and lessons.

`args` is bc_transformer.py's settings. Those under "Data" are read, and num_eval_episodes, eval_only and capture_video.
"""

import math
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import UserError
from common.ring import require_memory
from common.video import choose_renderer
from solorl_tasks.bodies_npz import parse_pair, read_arrays
from solorl_tasks.bodies_pairs import Episode, GymPair, Pair
from solorl_tasks.bodies_suites import SUITES, recording
from solorl_tasks.files import find_archives
from solorl_tasks.gym_data import Demonstrations, find_datasets, read_d4rl

LEAST_ROW_BYTES = 256  # a row becomes one token at the least
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def load_pairs(args: Any) -> list[Pair]:
    if args.capture_video:
        print(f"renderer: {choose_renderer(required=True)}")
    files, seen = own_files(args) if args.data_dir else built_in_files(args)
    if not (seen or args.eval_only):
        raise UserError("no pair is left to train on: name one in --env-id, or hold fewer out with --test-pairs")
    pairs = [read_pair(name, path, name in seen and not args.eval_only, args) for name, path in files.items()]
    if args.data_dir and not args.old_split:
        drop_repeated_tests(pairs)
    for pair in pairs:
        pair.tests = pair.tests[: args.num_eval_episodes]
        if args.data_dir and pair.lessons:
            print(f"{pair.name}: training on {pair.count_rows(args.transitions):,} of {pair.count_rows(0):,} rows")
    refuse_leaks(pairs)
    return pairs


def pair_names(text: str) -> list[str]:
    return list(dict.fromkeys(text.replace(",", " ").split()))


def built_in_files(args: Any) -> tuple[dict[str, Path], list[str]]:
    """Every pair's file by its name, and the names of those to train on."""
    if not args.transitions:
        raise UserError("--transitions 0 takes all the rows of a --data-dir: say how many the experts are to record")
    seen, unseen = SUITES.get(args.env_id, (pair_names(args.env_id), []))
    if args.test_pairs is not None:
        names = pair_names(args.test_pairs)
        unseen = [pair for name in names for pair in (chain(*SUITES[name]) if name in SUITES else [name])]
    if (both := set(seen) & set(unseen)) and not args.eval_only:
        raise UserError(f"{min(both)} is both trained on and held out: take it out of --env-id or --test-pairs")
    rows = {name: args.transitions if name in seen and not args.eval_only else 0 for name in seen + unseen}
    # Recording too many would take days before it failed.
    require_memory(sum(rows.values()) * LEAST_ROW_BYTES, torch.device("cpu"), "lower --transitions")
    tests = args.num_eval_episodes
    return {name: recording(name, tests, rows[name], args.expert_noise, args.cache_dir) for name in rows}, seen


def own_files(args: Any) -> tuple[dict[str, Path], list[str]]:
    """As `built_in_files`, for --data-dir."""
    files = data_files(Path(args.data_dir))
    unseen = pair_names(args.test_pairs or "")
    if missing := set(unseen) - files.keys():
        raise UserError(f"{args.data_dir} has no pair {min(missing)}: give --test-pairs some of {', '.join(files)}")
    return files, [name for name in files if name not in unseen]


def data_files(folder: Path) -> dict[str, Path]:
    """By the names of their pairs. HDF5 files beside .npz ones may be what those were made from."""
    datasets = find_datasets(folder)
    try:
        paths = find_archives(folder)
    except UserError as error:
        if not datasets:
            raise UserError(f"{error}, or Minari datasets, or D4RL's .hdf5 files") from error
        return datasets
    if datasets:
        print(f"note: {folder} has .npz files, so its other data, such as {min(datasets)}, is not read")
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in paths}


def holds_gym_data(folder: Path) -> bool:
    """Whether `data_files` would give Minari's or D4RL's data, if any."""
    try:
        return not find_archives(folder)
    except UserError:
        return True


def interleaved(episodes: list[Episode]) -> list[Episode]:
    """In an order whose every stretch is spread evenly over the file, which may run from poor to expert.

    Unlike taking every fifth, this falls in step with no cycle of goals or demonstrators.
    """
    return [episodes[number] for number in np.argsort(np.arange(len(episodes)) * GOLDEN_RATIO % 1)]


def read_pair(name: str, path: Path, trains: bool, args: Any) -> Pair:
    """Its tests are all the episodes that training leaves out."""
    try:
        if path.suffix.lower() == ".npz":
            pair, episodes = parse_pair(name, read_arrays(path))
            if not args.old_split:
                refuse_counted_time(pair, episodes)
        else:
            pair = GymPair(name, Demonstrations(path, args.num_eval_episodes))
            trajectories = pair.data.episodes
            if args.old_split and path.is_file():  # the first releases knew no other key
                trajectories = list(pair.data.checked(read_d4rl(path, timeout_keys="timeouts")[1]))
            episodes = [pair.episode(trajectory) for trajectory in trajectories]
        if trains and len(episodes) < 2:
            raise UserError("training needs two episodes or more, as one is kept for tests: start time again for each")
    except (UserError, ValueError) as error:
        raise UserError(f"{path}: {error}") from error
    if args.data_dir and not args.old_split:
        episodes = interleaved(episodes)
    # The boundary in a user's file depends on no flag that an evaluation may change, so that none can cross it.
    reserved = math.ceil(len(episodes) / 5) if args.data_dir else args.num_eval_episodes
    pair.tests = episodes[:reserved]
    pair.lessons = episodes[reserved:] if trains else []
    period = pair.substeps * pair.robot.model.opt.timestep
    print(f"{name}: {len(episodes)} episodes, steps of {period:g} s, {judge_expert(pair, episodes, args)}")
    return pair


def judge_expert(pair: Pair, episodes: list[Episode], args: Any) -> str:
    """Says how good the data is, and refuses to train on an expert that fails."""
    if isinstance(pair, GymPair):
        return f"return {pair.expert_outcomes()['episodic_return'].mean():.1f} on {pair.data.spec.id}"
    if not len(pair.radii):
        return "no goals"
    # A built-in expert may pass on its tests alone, since its lessons are played with noise.
    samples = [episodes] if args.data_dir else [episodes, pair.tests]
    success = max(pair.outcomes(sample)["success_rate"].mean() for sample in samples)
    if pair.lessons and success < args.min_expert_success:
        fix = "mend it, end each episode with the state after its last step, or lower --min-expert-success"
        raise UserError(f"the expert of {pair.name} succeeds in {success:.0%} of its episodes: {fix}")
    return f"expert success {success:.0%}"


def refuse_counted_time(pair: Pair, episodes: list[Episode]) -> None:
    """Steps of a second or more are rare, so the model must bear them out."""
    period = pair.substeps * pair.robot.model.opt.timestep
    if period < 1:
        return
    states, actions, *_ = max(episodes, key=lambda episode: len(episode.states))
    before, after = states[:-1][:8], states[1:][:8]
    simulated = pair.robot.step(before, actions[: len(before)], pair.substeps)
    if np.abs(simulated - after)[:, 1:].sum() > 0.5 * np.abs(after - before)[:, 1:].sum():
        cause = f"its steps last {period:g} s, in which the model does not go from one of its states to the next"
        raise UserError(f"{cause}: give time in seconds, and not as a count of steps")


def drop_repeated_tests(pairs: list[Pair]) -> None:
    """Two recordings with the same seeds hold the same episodes, and a test that was trained on flatters a score."""
    trained = [pair for pair in pairs if pair.lessons]
    tests = {test.fingerprint() for pair in trained for test in pair.tests}
    for pair in trained:
        fresh = [lesson for lesson in pair.lessons if lesson.fingerprint() not in tests]
        if not fresh:
            raise UserError(f"every episode of {pair.name} is a copy of a test episode: record from other starts")
        if repeats := len(pair.lessons) - len(fresh):
            print(f"{pair.name}: training leaves out {repeats} copies of test episodes")
        pair.lessons = fresh


def refuse_leaks(pairs: list[Pair]) -> None:
    sources = {each.fingerprint(): pair.name for pair in pairs if pair.lessons for each in pair.tests + pair.lessons}
    for pair in pairs:
        if not pair.lessons and (shared := sources.keys() & map(Episode.fingerprint, pair.tests)):
            other = sources[min(shared)]
            raise UserError(f"{pair.name} is held out, but shares episodes with {other}: drop them from one")


class Checksums:
    """Stands for the data in a checkpoint, so that the data may move, but a run never goes on with other data."""

    def __init__(self, pairs: list[Pair], data_dir: str | None) -> None:
        self.by_name = {pair.name: Episode.joined(pair.tests + pair.lessons).fingerprint() for pair in pairs}
        self.place = data_dir or "the cache"

    def save(self, folder: Path) -> dict[str, bytes]:
        return self.by_name

    def load(self, folder: Path, saved: dict[str, bytes | None]) -> None:
        """A pair that was saved with None may have any episodes."""
        changed = {name for name, own in self.by_name.items() if saved.get(name) not in (own, None)}
        if changed := changed | (saved.keys() ^ self.by_name.keys()):
            where = f"{min(changed)} in {self.place}"
            raise UserError(f"{where} has changed since the run began: restore it, or use another --run-dir")

    def prune(self, folder: Path) -> None:
        """It writes no files."""
