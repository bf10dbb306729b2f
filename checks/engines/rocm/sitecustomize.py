"""Python imports this at start-up, so every process of a check gets the stand-in GPUs."""

import sys

import fake_gpu
import fake_packages


def loopback_only(event, args):
    """The engines look for their own address by aiming a socket at a public one."""
    if event == "socket.connect" and isinstance(args[1], tuple) and args[1][0] != "127.0.0.1":
        raise OSError("this check uses loopback only")


sys.addaudithook(loopback_only)
fake_gpu.install()
fake_packages.install()
