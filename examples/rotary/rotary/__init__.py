"""The `rotary` op library. `opweld gen` wrote this file once; it is yours to edit."""

from .generated import infer_meta as infer_meta
from .generated import raw as raw
from .generated.api import *  # noqa: F403
