"""Which suite of discrete-action tasks an id belongs to, and the seeds that follow from the id.

`args` is a script's settings.
"""

import re
import zlib
from typing import Any

import numpy as np

from solorl_tasks.seeded import EVAL_STREAM

PATTERNS = dict(
    minatar="(^|:)MinAtar/",
    minigrid="(^|:)(MiniGrid|BabyAI)-",
    atari="(^|:)ALE/|NoFrameskip",
    gymnasium=r"-v\d+$|:",
)
# As --obs-keys, this takes an environment literally: the module is part of its id, text is seen, a grid has its
# channels last, and any bytes run to 255. `solorl-migrate` gives it to runs that were trained so.
LITERAL = "rgb-or-render"


def suite(env_id: str) -> str:
    return next((name for name, pattern in PATTERNS.items() if re.search(pattern, env_id)), "bsuite")


def suite_of(args: Any) -> str:
    return "gymnasium" if args.obs_keys == LITERAL and ":ALE/" in args.env_id else suite(args.env_id)


def seed_of(args: Any, env_id: str, *stream: int) -> int:
    """It depends on the id, and not on the other ids of a run or on the module that registers it."""
    name = env_id if args.obs_keys == LITERAL else env_id.rpartition(":")[2]
    return int(np.random.SeedSequence([args.seed, zlib.crc32(name.encode()), *stream]).generate_state(1)[0])


def episode_seed(args: Any, stream: int, number: int) -> int:
    """Of a Gymnasium episode."""
    return (seed_of(args, args.env_id, stream) + number) % 2**31


def evaluation_seed(args: Any, number: int) -> int:
    return episode_seed(args, EVAL_STREAM, number)
