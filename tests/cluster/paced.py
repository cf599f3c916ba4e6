"""`paced.py FILE SCRIPT FLAGS` runs a script whose steps take a second while FILE exists.

For tests that signal a real launcher, and so must find the run still going.
"""

import runpy
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from common.reporting.metrics import Metrics

if __name__ == "__main__":
    brake, log = Path(sys.argv[1]), Metrics.log
    Metrics.log = lambda *arguments: (log(*arguments), time.sleep(1 if brake.exists() else 0))
    sys.argv = sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")
