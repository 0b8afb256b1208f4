"""The example in docs/embeddings.md, as it is written there."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

NOTES = {
    "garden.md": "The tomatoes need water every morning.\n\nThe shed's key is under the blue pot.",
    "car.md": "The car is due for new tyres in March.\n\nThe spare car key is with Maria.",
    "health.md": "The dentist is on Thursday at nine.\n\nThe pharmacy closes early on Saturday.",
}


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_question_over_a_folder_of_notes(tmp_path):
    page = (Path(__file__).parents[2] / "docs/embeddings.md").read_text()
    (tmp_path / "ask.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    for name, text in NOTES.items():
        (tmp_path / name).write_text(text)
    command = [sys.executable, "ask.py", ".", "When is the dentist?"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "Thursday" in run.stdout
