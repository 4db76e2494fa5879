"""Keeps `.venv` in step with pyproject.toml, for scripts/kcert and scripts/test.

It uses the standard library alone and old syntax, so that an old Python can say what is needed.
"""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = BIN / ("python.exe" if os.name == "nt" else "python")
OLDEST = (3, 11)
CAPABILITY = (75, 76)  # the driver's attributes for a card's major and minor version
FIRST_IN_CUDA_13 = (7, 5)
SELDOM_IMPORTED = r"site-packages.*\b(tests|transformers.models)\b"


def give_up(reason):
    print("kcert: " + reason, file=sys.stderr)
    sys.exit(2)


def new_enough_python():
    if sys.version_info >= OLDEST:
        return sys.executable
    for minor in range(OLDEST[1], 20):
        found = shutil.which("python3." + str(minor))
        if found and subprocess.run([found, "-c", ""], capture_output=True).returncode == 0:
            return found
    return give_up("Python 3.11 or newer is needed, and none is on PATH")


def gpu_extras():
    """CuPy for the newest CUDA that the installed driver and every card support, if there is one."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        version = answer(driver.cuDriverGetVersion)
        driver.cuInit(0)
        cards = range(answer(driver.cuDeviceGetCount))
        capabilities = [
            tuple(answer(driver.cuDeviceGetAttribute, n, card) for n in CAPABILITY) for card in cards
        ]
    except (OSError, AttributeError):
        return []
    if version >= 13000 and all(capability >= FIRST_IN_CUDA_13 for capability in capabilities):
        return ["cuda13"]
    return ["cuda12"] if version >= 12000 else []


def answer(function, *args):
    number = ctypes.c_int()
    function(ctypes.byref(number), *args)
    return number.value


def ready(extras=()):
    """Install what is missing, with all output on standard error, and return the environment's Python."""
    extras = ",".join([*extras, *gpu_extras()])
    stamp = VENV / ("installed-" + extras)
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()

    def installed():
        return PYTHON.exists() and stamp.exists() and stamp.read_text() == wanted

    if installed():
        return str(PYTHON)
    try:
        VENV.mkdir(exist_ok=True)
        with (VENV / "lock").open("w") as lock:
            if os.name != "nt":  # Two first runs must not install over each other.
                import fcntl

                fcntl.flock(lock, fcntl.LOCK_EX)
            if not installed():
                install(extras)
                stamp.write_text(wanted)
    except OSError as error:
        give_up("cannot set up " + str(VENV) + ": " + str(error))
    return str(PYTHON)


def install(extras):
    print("kcert: setting up " + str(VENV) + "; this happens once", file=sys.stderr)
    usable = (
        PYTHON.exists() and subprocess.run([PYTHON, "-m", "pip", "-V"], capture_output=True).returncode == 0
    )
    if not usable and subprocess.call([new_enough_python(), "-m", "venv", VENV], stdout=sys.stderr):
        give_up("could not make a virtual environment; on Debian and Ubuntu, install python3-venv")
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]
    # The newest pip resolves and unpacks in half the time of the one that Python ships.
    subprocess.call([*pip, "--upgrade", "pip"], stdout=sys.stderr)
    target = str(ROOT) + ("[" + extras + "]" if extras else "")
    if subprocess.call([*pip, "--editable", target], stdout=sys.stderr):
        give_up("pip could not install the dependencies; its reason is above")
    # Workers write no bytecode, so each would compile what it imports. Unlike pip, this uses every core.
    compile_all = [PYTHON, "-m", "compileall", "-qq", "-j0", "-x", SELDOM_IMPORTED]
    subprocess.call(
        [*compile_all, ROOT / "basalt_cert", VENV / ("Lib" if os.name == "nt" else "lib")], stdout=sys.stderr
    )
