import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.stand_in import build

with tempfile.TemporaryDirectory() as folder:
    sys.exit(subprocess.call(sys.argv[1:], env=os.environ | build(Path(folder))))
