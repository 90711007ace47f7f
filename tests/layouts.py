"""Writes episodes as other tools do."""

import numpy as np
import torch

from solorl_tasks.episodes import Rows, write_episode

TIME = "20240101T120000"


def trajectory(rows, pixels=True, terminal=False):
    obs = torch.randint(256, (rows, 3, 16, 16), dtype=torch.uint8) if pixels else torch.randn(rows, 5)
    row = torch.arange(rows)
    action, reward = torch.rand(rows, 2) * (row > 0)[:, None], torch.rand(rows) * (row > 0)
    return Rows({"image" if pixels else "vector": obs}, action, reward, row == 0, (row == rows - 1) & terminal)


def joined(parts):
    obs, *columns = zip(*parts, strict=True)
    return Rows({key: torch.cat([each[key] for each in obs]) for key in obs[0]}, *map(torch.cat, columns))


def save(path, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(path, **arrays)


def by_sensor(obs):
    if "image" in obs:
        return dict(image=obs["image"].permute(0, 2, 3, 1), height=torch.arange(len(obs["image"])) / 10)
    return dict(velocity=obs["vector"][:, 1:], height=obs["vector"][:, 0].double())


def flags(rows):
    return dict(is_first=rows.is_first, is_last=rows.is_first.roll(-1), is_terminal=rows.is_terminal)


def ours(folder, episodes):
    for number, rows in enumerate(episodes):
        write_episode(folder / f"{number}.npz", rows, {})


def genrl(folder, episodes):
    for number, rows in enumerate(episodes, start=9):
        arrays = dict(observation=rows.obs["image"], action=rows.action, reward=rows.reward[:, None], **flags(rows))
        save(folder / f"{number}-{TIME}-{'a' * 32}-{len(rows.action)}.npz", clip_video=rows.action * 2, **arrays)


def dreamer_v2(folder, episodes, with_flags=True):
    for number, rows in enumerate(episodes):
        arrays = dict(action=rows.action, reward=rows.reward, discount=1.0 - rows.is_terminal.float())
        arrays |= by_sensor(rows.obs) | (flags(rows) if with_flags else {})
        save(folder / f"{TIME[:-1]}{number}-{'b' * 32}-{len(rows.action) - 1}.npz", **arrays)


def dreamer_v3(folder, episodes):
    """One stream in chunks of five rows, whose names sort against their order."""
    rows = joined(episodes)
    stream = dict(action=rows.action.roll(-1, 0), reward=rows.reward, **by_sensor(rows.obs), **flags(rows))
    stream |= {"stepid": torch.zeros(len(rows.action), 20).byte(), "dyn/deter": torch.ones(len(rows.action), 8)}
    for number, start in enumerate(range(0, len(rows.action), 5)):
        chunk = {key: values[start : start + 5] for key, values in stream.items()}
        save(folder / f"{TIME}F{99 - number}-id{number}-id{number + 1}-{len(chunk['action'])}.npz", **chunk)


def drq_v2(folder, episodes):
    """Frames in stacks of three. With states, this is ExORL's layout."""
    for number, rows in enumerate(episodes):
        arrays = dict(action=rows.action, reward=rows.reward[:, None], discount=1.0 - rows.is_terminal[:, None].float())
        if "image" in rows.obs:
            row = torch.arange(len(rows.action))
            arrays["observation"] = torch.cat([rows.obs["image"][(row - back).clamp(min=0)] for back in (2, 1, 0)], 1)
        else:
            arrays |= dict(observation=rows.obs["vector"], physics=rows.obs["vector"][:, :4].double())
        save(folder / f"{TIME}_{number}_{len(rows.action) - 1}.npz", **arrays)


# The writer, and whether that tool stores pixels, states or both.
LAYOUTS = {
    "ours": (ours, [True, False]),
    "GenRL": (genrl, [True]),
    "DreamerV2": (dreamer_v2, [True, False]),
    "DreamerV3": (dreamer_v3, [True, False]),
    "DrQ-v2": (drq_v2, [True]),
    "ExORL": (drq_v2, [False]),
    "V-D4RL": (lambda folder, episodes: dreamer_v2(folder, episodes, with_flags=False), [True]),
}
