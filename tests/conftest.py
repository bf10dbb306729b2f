import subprocess
import sys

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture
def commtune(tmp_path):
    """Run the real command in a scratch folder. No outcome may be a traceback."""

    def run(*args, **options):
        done = subprocess.run(
            [sys.executable, "-m", "commtune", *map(str, args)],
            **{"cwd": tmp_path, "capture_output": True, "text": True, "timeout": 240, **options},
        )
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run
