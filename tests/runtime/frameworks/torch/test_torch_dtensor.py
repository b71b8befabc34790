"""DTensors, on two Gloo ranks."""

from pathlib import Path

import pytest

from support.libraries import on_two_ranks


@pytest.mark.end_to_end
def test_parallel_blocks_and_an_accelerated_model_equal_one_process(tmp_path):
    pytest.importorskip("transformers")
    on_two_ranks(Path(__file__).with_name("two_ranks.py"), tmp_path)
