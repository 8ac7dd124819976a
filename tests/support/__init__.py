"""Data generators, assertions and reference implementations that test modules share."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
REFERENCE_DIRECTORY = REPOSITORY_ROOT / "tests" / "reference"
STORED_DIRECTORY = REPOSITORY_ROOT / "tests" / "stored"
