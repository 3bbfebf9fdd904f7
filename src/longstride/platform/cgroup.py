"""Finds the Linux cgroups that limit this process."""

from pathlib import Path

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


def find_cgroup_folders(controller: str) -> list[Path]:
    """Returns the folders of this process's cgroup and of its ancestors, for cgroup v1 or v2.

    Inside a container, some of them may not exist.
    """
    try:
        lines = MEMBERSHIP.read_text().splitlines()
    except OSError:
        return []

    folders = []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        is_v2 = not controllers
        if is_v2 or controller in controllers.split(","):
            cgroup = Path(path.lstrip("/"))
            folders += [MOUNT / controllers / level for level in (cgroup, *cgroup.parents)]
    return folders
