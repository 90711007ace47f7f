"""Copies each block of shared text from rad_sac.py to the scripts that have a block of that name.

python .ci/share.py              # the other six scripts
python .ci/share.py my_idea.py   # or these files
"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
SCRIPTS = ("dreamer", "c51_bsuite", "pearl", "bc_transformer", "genrl", "skewfit")
BLOCK = re.compile(r"^# ---- Shared text: ([^.\n]+?)(?:\.| ----).*?^# ---- End of shared text ----$", re.M | re.S)


def blocks(text: str) -> dict[str, str]:
    return {match[1]: match[0] for match in BLOCK.finditer(text)}


def share(path: Path, originals: dict[str, str]) -> None:
    text = path.read_text("utf-8")
    if unknown := blocks(text).keys() - originals.keys():
        sys.exit(f"error: {path} has the block {min(unknown)!r}, which rad_sac.py lacks: rename or unmark it")
    if (updated := BLOCK.sub(lambda match: originals[match[1]], text)) != text:
        path.write_text(updated, "utf-8")
        print(f"updated {path}")


if __name__ == "__main__":
    for target in [*map(Path, sys.argv[1:])] or [ROOT / f"{name}.py" for name in SCRIPTS]:
        share(target, blocks((ROOT / "rad_sac.py").read_text("utf-8")))
