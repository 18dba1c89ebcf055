"""Creates or updates .venv. The arguments name the extras that it must have."""

import fcntl
import hashlib
import json
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
# The path contains the running interpreter's minor version.
SITE_PACKAGES = Path(sysconfig.get_path("purelib", "venv", {"base": str(VENV)}))
CONSTRAINTS = ROOT / "constraints.txt"
INSTALL_STATE_FILE = VENV / "kvbaton-installed.json"
UNFINISHED_MARKER = VENV / "kvbaton-unfinished"


def hash_dependencies() -> str:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return hashlib.sha256(json.dumps([project, CONSTRAINTS.read_text()]).encode()).hexdigest()


def prepare_venv(extras: set[str]) -> None:
    if "ray" in extras and sys.version_info >= (3, 15):
        sys.exit(
            "error: --ray needs Python 3.12 to 3.14, because Ray has no build for 3.15; install "
            f"Python 3.14 as python3.14, delete {VENV} if it exists, and run this again"
        )
    is_same_python = PYTHON.exists() and SITE_PACKAGES.is_dir()
    has_state = is_same_python and INSTALL_STATE_FILE.exists()
    installed = json.loads(INSTALL_STATE_FILE.read_text()) if has_state else {}
    # An interrupted pip may leave a partial install, and a moved environment contains its old path.
    is_usable = is_same_python and not UNFINISHED_MARKER.exists()
    is_usable = is_usable and installed.get("root", str(ROOT)) == str(ROOT)
    extras = extras.union(installed.get("extras", []))
    expected = {"root": str(ROOT), "pins": hash_dependencies(), "extras": sorted(extras)}
    if is_usable and installed == expected:
        return
    print(f"Installing into {VENV}. The first time takes a few minutes.", file=sys.stderr)
    if not is_usable:
        venv.create(VENV, clear=True, symlinks=True)
    UNFINISHED_MARKER.touch()
    if not is_usable and subprocess.call([PYTHON, "-m", "ensurepip"], stdout=subprocess.DEVNULL):
        sys.exit("error: this Python lacks ensurepip; on Debian or Ubuntu, install python3-venv")
    package = f".[{','.join(sorted(extras))}]" if extras else "."
    # Without --only-binary, a pin with no wheel for this interpreter would be compiled from source.
    pip = [str(PYTHON), "-m", "pip", "install", "--only-binary=:all:", "-c", CONSTRAINTS.name]
    if subprocess.call([*pip, "-e", package], cwd=ROOT, stdout=sys.stderr):
        sys.exit("error: pip failed, for the reason above; fix that and run this again")
    INSTALL_STATE_FILE.write_text(json.dumps(expected))
    UNFINISHED_MARKER.unlink()


if __name__ == "__main__":
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            prepare_venv(set(sys.argv[1:]))
        except KeyboardInterrupt:
            sys.exit("Interrupted. The next run starts over.")
