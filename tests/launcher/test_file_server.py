"""What the file server takes from QEMU, over vhost-user."""

import socket
import struct
import subprocess

from cluster import ROOT

GET_FEATURES, SET_VRING_NUM = 1, 8


def message(request, body=b""):
    return struct.pack("<3I", request, 1, len(body)) + body


def test_qemu_may_choose_a_longer_queue_and_a_request_that_cannot_be_met_ends_the_server(tmp_path):
    path, command = str(tmp_path / "socket"), [ROOT / "build/teesched-launch", "serve-files"]
    with (
        socket.create_server(path, family=socket.AF_UNIX) as listener,
        socket.socket(socket.AF_UNIX) as qemu,
        subprocess.Popen(
            [*command, "--queue-size=64"], stdin=listener, stderr=subprocess.PIPE, text=True
        ) as server,
    ):
        try:
            qemu.connect(path)
            qemu.sendall(message(SET_VRING_NUM, struct.pack("<2I", 0, 1024)))
            qemu.sendall(message(GET_FEATURES))
            assert qemu.recv(20)[:4] == struct.pack("<I", GET_FEATURES)
            qemu.sendall(message(SET_VRING_NUM, struct.pack("<2I", 0, 2048)))
            assert "cannot serve this QEMU" in server.communicate(timeout=60)[1]
            assert server.returncode == 1
        finally:
            server.kill()
