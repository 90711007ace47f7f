"""Draw the pictures in docs/images from a finished rad_sac.py run.

python benchmarks/pictures.py runs/rad_sac/cartpole-1
"""

from dataclasses import replace
from pathlib import Path

import torch
import tyro
from matplotlib.figure import Figure
from PIL import Image

import rad_sac

AUGMENTATIONS = (
    "no_aug",
    "crop",
    "translate",
    "cutout",
    "cutout_color",
    "grayscale",
    "flip",
    "rotate",
    "rand_conv",
    "color_jitter",
)
DRAWS = 3


def draw_augmentations(path: Path) -> None:
    figure = Figure(figsize=(12, 4), layout="constrained")
    for column, name in zip(figure.subplots(DRAWS, len(AUGMENTATIONS)).T, AUGMENTATIONS, strict=True):
        args = rad_sac.make_args(preset="paper", domain_name="walker", data_augs=name)
        with rad_sac.make_env(args) as env:
            batch = dict(image=env.reset(seed=3)[0]["image"].expand(100, -1, -1, -1, -1))
        augment = rad_sac.Augmenter(args)
        drawn = augment(batch, batch)[0]["image"]
        # Some augmentations mostly do nothing, so the draws that change the frame come first.
        unchanged = (drawn == augment.centre(batch)["image"]).flatten(1).all(1)
        for axes, frame in zip(column, drawn[unchanged.argsort(stable=True)], strict=False):
            axes.imshow(frame[0].permute(1, 2, 0).clamp(0, 255).byte().numpy())
            axes.set_axis_off()
        column[0].set_title(name)
    figure.savefig(path, dpi=80)


def draw_looks(path: Path) -> None:
    looks = [{}, *({key: level} for key in ("colours", "background", "camera") for level in ("easy", "hard"))]
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for column, look in zip(figure.subplots(2, len(looks)).T, looks, strict=True):
        for seed, (axes, domain) in enumerate(zip(column, ("cartpole", "ball_in_cup"), strict=True)):
            args = rad_sac.make_args(domain_name=domain, env_kwargs=look, pre_transform_image_size=128)
            with rad_sac.user_env(args) as env:
                env.reset(seed=seed)
                axes.imshow(env.render())
            axes.set_axis_off()
        column[0].set_title(", ".join(*look.items()) if look else "unchanged", fontsize=10)
    figure.savefig(path, dpi=90)


def film_agent(run_dir: Path, path: Path) -> None:
    policy, frames = rad_sac.load_policy(run_dir), []
    args, seed = policy.args, rad_sac.evaluation_seed(policy.args, 0)
    # The same episode runs twice: as the agent sees it, and with shadows for the viewer.
    with rad_sac.user_env(args) as env, rad_sac.make_env(replace(args, cheap_render=False)) as stage:
        obs, _ = env.reset(seed=seed)
        stage.reset(seed=seed)
        for step in range(60 * args.action_repeat):
            action = policy(obs, env.render())
            obs, *_ = env.step(action)
            stage.unwrapped.step(action)
            if step % args.action_repeat == 0:
                frames.append(Image.fromarray(stage.render()))  # type: ignore[arg-type]
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=80, loop=0)


def main(run_dir: Path, /, out: Path = Path(__file__).parent.parent / "docs" / "images") -> None:
    torch.manual_seed(0)
    out.mkdir(parents=True, exist_ok=True)
    draw_augmentations(out / "augmentations.png")
    draw_looks(out / "looks.png")
    film_agent(run_dir, out / "cartpole.gif")


if __name__ == "__main__":
    tyro.cli(main)
