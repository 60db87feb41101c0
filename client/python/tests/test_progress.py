"""`rackem.progress`, inside a job and outside."""

import sys
from pathlib import Path

import pytest

import rackem


def test_a_jobs_steps_reach_its_goodput(client: rackem.Client) -> None:
    script = "import rackem; assert rackem.progress(1, checkpoint=True) and rackem.progress(2)"
    env = {"PYTHONPATH": str(Path(rackem.__file__).parent.parent)}
    job = client.wait(client.submit([sys.executable, "-B", "-c", script], env=env))
    assert job.state == "completed" and job.goodput
    assert (job.goodput.step, job.goodput.checkpoint_step, job.goodput.losses) == (2, 1, ())


def test_only_a_bad_step_raises(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    monkeypatch.delenv("RACKEM_PROGRESS_FILE", raising=False)
    assert not rackem.progress(1)
    monkeypatch.setenv("RACKEM_PROGRESS_FILE", str(tmp_path / "gone"))
    assert not rackem.progress(1)
    with pytest.raises(ValueError, match="step"):
        rackem.progress(-1)
