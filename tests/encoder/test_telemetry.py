"""A stand-in for ONNX Runtime notes what it finds at import, so that the real one never runs with telemetry on."""

import os
import subprocess
import sys

import pytest

STAND_IN = """
import os
print("imported with", os.environ.get("ORT_DISABLE_TELEMETRY"))
def get_available_providers(): return ["CPUExecutionProvider"]
def disable_telemetry_events(): print("events disabled")
"""
USE = "from llama_index_crag.encoder.spec import read_providers as use; use(['CPUExecutionProvider']); "


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "setting", "printed", "warnings"),
    [
        (USE, None, ["imported with 1"], 0),
        ("import llama_index_crag, onnxruntime; " + USE, None, ["imported with 1"], 0),
        ("import onnxruntime; " + USE * 2, None, ["imported with None", "events disabled"], 1),
        ("import onnxruntime; " + USE, "1", ["imported with 1"], 0),
        (USE, "0", ["imported with 0"], 0),
    ],
)
def test_telemetry_is_off_before_the_import_or_the_user_is_told(code, setting, printed, warnings, tmp_path):
    (tmp_path / "onnxruntime.py").write_text(STAND_IN)
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    environment |= {"PYTHONPATH": str(tmp_path)} | ({"ORT_DISABLE_TELEMETRY": setting} if setting else {})
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == printed
    assert done.stderr.count("Set ORT_DISABLE_TELEMETRY=1") == warnings
