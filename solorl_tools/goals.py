"""Film a run of skewfit.py as it tries to reach each picture in a folder.

python -m solorl_tools.goals runs/maze pictures --out tries
"""

import dataclasses
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
import tyro
from PIL import Image, ImageOps

import skewfit
from common import UserError
from common.video import write_video
from solorl_tasks.goal_camera import resized
from solorl_tasks.goal_episodes import Episodes
from solorl_tasks.goal_pictures import FPS, beside_goal
from solorl_tasks.goal_world import VIDEO_SIZE


@dataclasses.dataclass
class Options:
    run: tyro.conf.Positional[Path]  # a run directory, or a file of weights in one, trained from pixels
    pictures: tyro.conf.Positional[Path]  # a folder of goals, each the whole scene as the agent's camera sees it
    out: Path = Path("tries")  # the folder for the videos: left.png gives left.png.mp4
    seed: int = 0  # chooses where the episodes start


def read_pictures(folder: Path) -> dict[str, np.ndarray]:
    """By name. Hidden files, and those whose suffix is no picture's, are passed over."""
    formats = Image.registered_extensions()
    pictures = {}
    for path in sorted(folder.glob("[!.]*")):
        if formats.get(path.suffix.lower()) in Image.OPEN:
            try:
                with Image.open(path) as image:
                    if image.mode.startswith(("I", "F")):  # converting would clip it to white
                        raise OSError("it has more than 8 bits a channel")
                    pictures[path.name] = np.array(ImageOps.exif_transpose(image).convert("RGB"))
            except OSError as error:
                raise UserError(f"cannot read {path} ({error}): save it as an 8-bit PNG") from error
    if not pictures:
        raise UserError(f"{folder} holds no pictures: give a folder of PNG files")
    return pictures


def try_pictures(options: Options) -> None:
    if options.seed < 0:
        raise UserError("--seed must be 0 or more")
    pictures = read_pictures(options.pictures)
    agent = skewfit.load_policy(options.run).network
    if not agent.pixels:
        raise UserError(f"{options.run} sees states: give a run that was trained with --encoder-type pixel")
    options.out.mkdir(parents=True, exist_ok=True)
    with closing(skewfit.make_env(agent.args)) as world:
        for name, picture in pictures.items():
            goal = torch.from_numpy(resized(picture, agent.args.image_size)).permute(2, 0, 1)[None]
            episodes = Episodes(world, world.start(1, np.random.default_rng(options.seed)))
            skewfit.play(agent, episodes, goal, None)
            states = episodes.states[0]
            video = options.out / f"{name}.mp4"
            write_video(video, beside_goal(world, states, resized(picture, VIDEO_SIZE)), FPS)
            print(f"{video}: ends at {world.position(states[-1]).round(3).tolist()}")


def main(argv: list[str] | None = None) -> None:
    try:
        try_pictures(tyro.cli(Options, args=argv, description=__doc__))
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
