"""Unpack the wheels that this interpreter lacks into a folder for PYTHONPATH. It needs neither pip nor a network.

python -m benchmarks.unpack_wheels WHEELS TARGET
"""

import sys
import zipfile
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from packaging.requirements import Requirement  # transformers needs it too
from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename

LIST = Path(__file__).with_name("wheels.txt")


def is_installed(requirement: Requirement) -> bool:
    try:
        return requirement.specifier.contains(version(requirement.name), prereleases=True)
    except PackageNotFoundError:
        return False


def main(wheels: Path, target: Path) -> None:
    lines = [line for line in LIST.read_text().splitlines() if not line.startswith("#")]
    usable = {}
    for path in sorted(wheels.glob("*.whl")):
        name, _, _, tags = parse_wheel_filename(path.name)
        if not tags.isdisjoint(sys_tags()):
            usable[str(name)] = path

    missing = []
    for requirement in map(Requirement, [*lines, "docopt"]):  # the Makefile builds that one, which has no wheel
        if is_installed(requirement):
            continue
        if requirement.name not in usable:
            missing.append(str(requirement))
            continue
        with zipfile.ZipFile(usable[requirement.name]) as wheel:
            wheel.extractall(target)
    if missing:
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        print(
            f"warning: {sys.executable} lacks {', '.join(missing)}, and {wheels} has no wheel that fits. "
            f"Where there is a network, run `make wheels NODE_VERSION={python}`, and copy that folder here.",
            file=sys.stderr,
        )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
