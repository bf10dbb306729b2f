"""As awkward as `docker exec`: a daemon runs the command, with its own variables and its own /tmp.

The client passes on no variable, no input and no signal, and the command outlives it.

    container.py serve SOCKET_FD FOLDER...   in a mount namespace; only FOLDERs stay in /tmp
    container.py exec SOCKET COMMAND...
"""

import contextlib
import ctypes
import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

MS_BIND = 4096


def hide_tmp(kept):
    mount = ctypes.CDLL(None).mount
    handles = {folder: os.open(folder, os.O_PATH) for folder in kept if folder.startswith("/tmp/")}
    assert mount(b"none", b"/tmp", b"tmpfs", 0, None) == 0
    for folder, handle in handles.items():
        Path(folder).mkdir(parents=True, exist_ok=True)
        assert mount(f"/proc/self/fd/{handle}".encode(), folder.encode(), None, MS_BIND, None) == 0


def answer(connection):
    with connection:
        argv = json.loads(connection.makefile().readline())
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "cwd": "/"}
        child = subprocess.Popen(argv, stderr=subprocess.STDOUT, start_new_session=True, **options)
        while chunk := child.stdout.read1():
            with contextlib.suppress(OSError):
                connection.sendall(chunk)
        child.wait()


def serve(descriptor, *kept):
    hide_tmp(kept)
    listener = socket.socket(fileno=int(descriptor))
    while True:
        threading.Thread(target=answer, args=(listener.accept()[0],)).start()


def execute(name, *argv):
    print("Welcome to the image.", flush=True)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(f"\0{name}")
        connection.sendall(json.dumps(argv).encode() + b"\n")
        while chunk := connection.recv(1 << 16):
            sys.stdout.buffer.write(chunk)


if __name__ == "__main__":
    {"serve": serve, "exec": execute}[sys.argv[1]](*sys.argv[2:])
