"""A virtual machine under QEMU. It reaches nothing but one port on the host's loopback, which is Hindsight's."""

import os
import platform
import shlex
import socket
import subprocess
from contextlib import suppress

from testkit.processes import free_port, wait_for
from tests.install import debian

HINDSIGHT = "http://hindsight_api:8888"
_MACHINE, _CPU, _CONSOLE = {"arm64": ("virt", "cortex-a72", "ttyAMA0"), "amd64": ("q35", "max", "ttyS0")}[
    debian.ARCHITECTURE
]
_FILES = {
    "etc/hosts": "127.0.0.1 localhost\n10.0.2.100 hindsight_api\n",
    "etc/systemd/network/vm.network": "[Match]\nType=ether\n[Network]\nAddress=10.0.2.15/24\nLinkLocalAddressing=no\n",
    "etc/systemd/system/shell.socket": "[Socket]\nListenStream=23\nAccept=yes\n[Install]\nWantedBy=sockets.target\n",
    "etc/systemd/system/shell@.service": "[Service]\nUser=root\nExecStart=-/bin/sh\nStandardInput=socket\n",
}


class Vm:
    def __init__(self, root, folder, hindsight_port):
        for name, text in _FILES.items():
            debian.write(root / name, text)
        debian.run("chroot", root, "systemctl", "enable", "--quiet", "shell.socket", "systemd-networkd")
        debian.run("mke2fs", "-q", "-t", "ext4", "-d", root, folder / "disk", "3G")
        self.console, self._shell_port, gate_port = folder / "console", free_port(), free_port()
        self.gate_url = f"http://127.0.0.1:{gate_port}"
        network = [
            "user,model=virtio-net-pci,restrict=on,ipv6=off",
            f"hostfwd=tcp:127.0.0.1:{self._shell_port}-:23",
            f"hostfwd=tcp:127.0.0.1:{gate_port}-:8889",
            f"guestfwd=tcp:10.0.2.100:8888-cmd:socat - TCP:127.0.0.1:{hindsight_port}",
        ]
        accelerated = os.access("/dev/kvm", os.W_OK)
        self._command = [
            *(f"qemu-system-{platform.machine()}", "-nodefaults", "-display", "none", "-m", "1G", "-smp", "2"),
            *("-machine", _MACHINE, *(("-enable-kvm", "-cpu", "host") if accelerated else ("-cpu", _CPU))),
            *("-kernel", next(root.glob("boot/vmlinuz-*")), "-serial", f"file:{self.console}"),
            *("-append", f"root=/dev/nvme0n1 rootwait rw quiet console={_CONSOLE}"),
            *("-drive", f"file={folder}/disk,format=raw,if=none,id=disk", "-device", "nvme,drive=disk,serial=1"),
            *("-nic", ",".join(network)),
        ]
        self._process = None

    def boot(self):
        self._process = subprocess.Popen(self._command, stdin=subprocess.DEVNULL)

        def is_up():
            assert self._process.poll() is None, "QEMU has ended"
            with suppress(OSError):
                return self._send("echo up; exit", seconds=3) == "up\n"

        wait_for(is_up, 300, "the VM to boot")

    def cut_power(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def run(self, script, status=0, seconds=1500):
        """What the script prints. It ends at its first error."""
        said = self._send(f"sh -ec {shlex.quote(script)} </dev/null 2>&1; printf '\\n%s' $?; exit", seconds)
        output, _, ended = said.rpartition("\n")
        assert ended == str(status), said
        return output.strip()

    def _send(self, line, seconds):
        with socket.create_connection(("127.0.0.1", self._shell_port), seconds) as shell:
            shell.sendall(f"{line}\n".encode())
            return shell.makefile().read()
