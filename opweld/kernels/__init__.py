"""The kit that any library writes its plans, references and kernels with."""

from pathlib import Path

INCLUDE = Path(__file__).with_name("include")
