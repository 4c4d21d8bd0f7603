import os
import subprocess

import pytest

from testkit.support import Outcome


@pytest.fixture(scope="session")
def run():
    """Runs a program as a user would, without this checkout or a surrounding git command in its environment."""
    clean = {key: value for key, value in os.environ.items() if key != "PYTHONPATH" and not key.startswith("GIT_")}
    clean |= {f"GIT_{role}_{part}": "test" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}

    def run(*command, cwd, status=0, **environment):
        done = subprocess.run(list(map(str, command)), cwd=cwd, env=clean | environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return Outcome(done.returncode, done.stdout, done.stderr)

    return run
