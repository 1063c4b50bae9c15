from pathlib import Path

from llama_index_crag import CorrectivePostprocessor, Verdict
from llama_index_crag.tuning import load_calibration
from tests.support.nodes import nodes


def test_a_released_calibration_of_the_default_grader_still_loads():
    """If the shipped weights or rules change, this needs a migration, not a new sample."""
    grader = load_calibration(Path(__file__).parents[1] / "samples" / "calibration-local-1.json").grader
    given = nodes("The kettle has a warranty of three years.")
    assert (
        CorrectivePostprocessor(grader).correct("How long is the kettle's warranty?", given).verdict is Verdict.CORRECT
    )
