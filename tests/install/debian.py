"""A minimal Debian in a folder, from which pip and uv install with no network. Making it needs root."""

import os
import platform
import subprocess
import sys
import tomllib

import platformdirs
import uv

from testkit.processes import ROOT

ARCHITECTURE = {"aarch64": "arm64", "x86_64": "amd64"}[platform.machine()]
PYTHON = "3.11"  # Bookworm's.


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def make(root):
    run("cp", "--archive", _bootstrapped(), root)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = [*project["project"]["dependencies"], *project["build-system"]["requires"]]
    options = ["--quiet", "--only-binary=:all:", f"--python-version={PYTHON}", f"--dest={root}/srv/wheels"]
    run(sys.executable, "-m", "pip", "download", *options, *needed)
    write(root / "etc/pip.conf", "[global]\nno-index = true\nfind-links = /srv/wheels\n")
    write(root / "etc/uv/uv.toml", 'no-index = true\nfind-links = ["/srv/wheels"]\n')
    run("cp", uv.find_uv_bin(), root / "usr/local/bin")
    return root


def copy_clone(to):
    """The work tree as it is now, less what git ignores."""
    to.mkdir(parents=True)
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines()
    run("cp", "--parents", *(name for name in names if (ROOT / name).exists()), to, cwd=ROOT)


def _bootstrapped():
    root = platformdirs.user_cache_path("hsgate-tests", ensure_exists=True) / "debian-12"
    if not root.exists():
        assert os.geteuid() == 0, "debootstrap needs root"
        run("rm", "-rf", "--one-file-system", partial := root.with_suffix(".partial"))
        run("debootstrap", "--variant=minbase", "--include=systemd-sysv,udev,kmod,python3-venv", "bookworm", partial)
        # The kernel is only unpacked: installing it would bring an initrd, and procps, which a minimal system lacks.
        inside = ["chroot", partial, "sh", "-ec"]
        run(*inside, "apt-get update -qq")
        run(*inside, "apt-get install -qq --no-install-recommends dbus libpam-systemd")  # For logins.
        depends = run(*inside, f"apt-cache depends linux-image-cloud-{ARCHITECTURE}").split()
        kernel = depends[depends.index("Depends:") + 1]
        unpack = f"cd /tmp; apt-get download -qq {kernel}; dpkg -x *.deb k; mv k/boot/* /boot; mv k/lib/modules /lib"
        run(*inside, f"{unpack}; depmod {kernel.removeprefix('linux-image-')}; rm -r /tmp/*; apt-get clean")
        partial.rename(root)
    return root
