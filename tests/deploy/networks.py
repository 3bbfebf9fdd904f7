"""Network namespaces that stand for hosts. Each is joined to this process's namespace, and to nothing else."""

import socket
import subprocess
from contextlib import contextmanager
from typing import NamedTuple


class Host(NamedTuple):
    address: str
    prefix: list[str]  # a command after this runs on the host


def run(command, prefix=()):
    subprocess.run([*prefix, *command.split()], check=True)


def enter_private_network():
    """Refuses to touch a real network, and starts loopback."""
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], "run these tests under `unshare --map-root-user --net`"
    run("ip link set lo up")


@contextmanager
def new_host(number):
    holder_command = ["unshare", "--net", "sh", "-c", "echo; read line"]
    with subprocess.Popen(holder_command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()  # its namespace exists
        host = Host(f"10.0.{number}.2", ["nsenter", f"--target={holder.pid}", "--net"])

        run(f"ip link add name host{number} type veth peer name eth0 netns {holder.pid}")
        run(f"ip address add 10.0.{number}.1/24 dev host{number}")
        run(f"ip link set host{number} up")
        run(f"ip address add {host.address}/24 dev eth0", host.prefix)
        run("ip link set eth0 up", host.prefix)
        yield host
