"""The client file, and values as people write them."""

import pickle
from datetime import timedelta

import pytest

from rackem import Client, Config, ConfigError, OutcomeUnknown, Refused, _forms, _values
from rackem._config import present_token

CLEAN = 'endpoints = ["127.0.0.1:1"]\n\nca = "ca.pem"\ntoken = "hidden"\n'


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace(" ", "\xa0").replace("token", "Token").encode(),
    ],
)
def test_a_file_reads_as_people_save_it(tmp_path, saved):
    (tmp_path / "c.toml").write_bytes(saved)
    assert Config.load(tmp_path / "c.toml") == Config(("127.0.0.1:1",), tmp_path / "ca.pem", "hidden")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace('"hidden"', "hidden"), "line 4"),
        (CLEAN.replace("token", "tokn"), "unknown key 'tokn'"),
        (CLEAN + 'TOKEN = "hidden"', "given twice"),
        (CLEAN.replace("ca =", "#"), "`ca` is missing"),
        (CLEAN.replace('["127.0.0.1:1"]', '"127.0.0.1:1"'), "must be a list"),
        (CLEAN.replace('"127.0.0.1:1"', ""), "at least one"),
        (CLEAN.replace(":1", ""), "write host:port"),
        (CLEAN.replace("ca.pem", "absent.pem"), "cannot read .*absent.pem"),
        (CLEAN.replace("hidden", "hidden é"), "characters that no token has"),
        (CLEAN, "not a certificate"),
        pytest.param("ca = " + "[" * 100_000, "nested", id="deep"),
        pytest.param("#" * (2 << 20), "1 MiB", id="large"),
    ],
)
def test_a_bad_file_names_its_fault_and_not_its_token(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text, encoding="utf-8")
    (tmp_path / "ca.pem").write_text("text")
    with pytest.raises(ConfigError, match=message) as error:
        Client(tmp_path / "c.toml")
    assert "hidden" not in str(error.value)


def test_files_are_found_in_order(tmp_path, monkeypatch):
    for name in "RACKEM_CONFIG", "RACKEM_ATTEMPT_CONFIG", "XDG_CONFIG_HOME":
        monkeypatch.setenv(name, "")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("rackem._config.SYSTEM", tmp_path / "etc")
    with pytest.raises(ConfigError, match="there is no client file"):
        Config.find()
    monkeypatch.setenv("RACKEM_ATTEMPT_CONFIG", str(tmp_path / "own"))
    assert Config.find() == tmp_path / "own"
    for folder, variable in ("etc", None), (".config", None), ("xdg", "XDG_CONFIG_HOME"), ("named", "RACKEM_CONFIG"):
        file = tmp_path / folder / "rackem/client.toml"
        file.parent.mkdir(parents=True)
        file.touch()
        if variable:
            monkeypatch.setenv(variable, str(file if folder == "named" else tmp_path / folder))
        assert Config.find() == file
    file.unlink()
    assert Config.find() == tmp_path / "own"


def test_values(monkeypatch):
    limits = {"90": 5400, "1:30": 90, "1:00:01": 3601, "1-2": 93600, "1.5H 30 min": 7200, "500ms": 0.5, "infinite": 0}
    for text, seconds in limits.items():
        assert _forms.time_limit("time", text) == timedelta(seconds=seconds)
    for bad in "", "5", "5x", "-1s", "11000d", -1, float("nan"):
        with pytest.raises(ValueError, match="`grace`"):
            _values.duration("grace", bad)
    assert [_forms.size("mem", text) for text in ("512", "1.5GiB", "2k")] == [512 << 20, 3 << 29, 2048]
    assert _forms.warning("signal", "sigterm@2m") == {"signal": 15, "lead": timedelta(minutes=2)}
    for name, value in {"JOB_ID": "12", "ARRAY_JOB_ID": "12", "ARRAY_TASK_ID": "3"}.items():
        monkeypatch.setenv(f"RACKEM_{name}", value)
    assert [_values.job_ref(_values.own_task(job)) for job in (12, "12_*", 13)] == [(12, 3), (12, None), (13, None)]


def test_errors_cross_between_processes():
    for error in Refused("NOT_FOUND", "no job"), OutcomeUnknown("key", "no leader"):
        assert vars(pickle.loads(pickle.dumps(error))) == vars(error)


def test_only_the_same_attempts_token_is_replaced(tmp_path, monkeypatch):
    (tmp_path / "c.toml").write_text(CLEAN.replace("hidden", "rackem_attempt_7.1.new"))
    monkeypatch.setenv("RACKEM_ATTEMPT_CONFIG", str(tmp_path / "c.toml"))
    assert present_token("rackem_attempt_7.1.old") == "rackem_attempt_7.1.new"
    for other in ("rackem_attempt_7.2.old", "rackem_secret"):
        assert present_token(other) == other
