"""What a certificate records of the machine that made it."""

import os
import platform
from collections.abc import Sequence
from fnmatch import fnmatchcase
from importlib.metadata import version

from basalt_cert.certificate.model import Environment, Run
from basalt_cert.devices.profiles import FALLBACK, Profile, profiles_for, shipped_profiles
from basalt_cert.runner.privacy import scrub


def profile_digests(runs: Sequence[Run]) -> dict[str, str]:
    used: list[Profile] = [p for run in runs for p in profiles_for(run.device, run.stack.name)]
    return {profile.file: profile.digest for profile in [*used, shipped_profiles()[FALLBACK]]}


def environment() -> Environment:
    # Those of every profile: a stack file may call any library.
    patterns = [pattern for profile in shipped_profiles().values() for pattern in profile.says.environment]
    names = sorted(name for name in os.environ if any(fnmatchcase(name, pattern) for pattern in patterns))
    return Environment(
        system=f"{platform.system()} {platform.release()} {platform.machine()}",
        versions={
            "python": platform.python_version(),
            **{name: version(name) for name in ("numpy", "ml_dtypes")},
        },
        variables={name: scrub(os.environ[name]) for name in names},
    )
