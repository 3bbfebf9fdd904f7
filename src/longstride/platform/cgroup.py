"""Finds the Linux control groups that limit this process."""

from pathlib import Path

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


def cgroup_folders(controller: str) -> list[Path]:
    """The folders of this process's group and its ancestors, in version 1 or 2. Some may not exist in a container."""
    try:
        lines = MEMBERSHIP.read_text().splitlines()
    except OSError:
        return []
    folders = []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            folders += [MOUNT / controllers / part for part in (group, *group.parents)]
    return folders
