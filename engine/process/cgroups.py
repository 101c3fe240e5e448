"""Finding the cgroups that limit this process."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cgroup_folders(root: Path, controller: str) -> Iterator[tuple[int, Path]]:
    """The version and folder of its cgroup and of each ancestor. A container may hide some of them."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, name in (line.split(":", 2) for line in memberships):
        if controllers and controller not in controllers.split(","):
            continue
        version, mount = (1, root / "sys/fs/cgroup" / controller) if controllers else (2, root / "sys/fs/cgroup")
        group = PurePosixPath(name.lstrip("/"))
        for level in (group, *group.parents):
            yield version, mount / level
