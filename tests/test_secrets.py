from pathlib import Path

import pytest

import trtflow
from conftest import run
from trtflow.system.secrets import hide, reveal

STAGE = """
from trtflow.artifacts import Context
def send(context: Context, *, password: int = 0, accessToken: str = "", options: dict | None = None) -> None:
    context.log_metric("right", password == 73519046 and accessToken == "camel-secret"
                       and options == {"aws_secret_key": "nested-secret", "pwd": 86420975, "n": 3})
"""
SECRETS = ("73519046", "camel-secret", "nested-secret", "86420975")


@pytest.mark.parametrize(
    "key",
    [
        *("accessToken", "aws_secret_key", "AWS_SECRET_ACCESS_KEY", "clientSecret", "apiKey"),
        *("db_pass", "PGPASSWORD", "password2", "private-key", "passphrase", "hf_token"),
        *("headers.Authorization", "credentials.value", "webhook_url"),
    ],
)
@pytest.mark.parametrize("value", ["hunter", 123456, 1.5])
def test_a_secret_is_hidden_and_comes_back_as_it_was(key, value):
    hidden = hide(value, f"stages.send.{key}")
    assert str(hidden).startswith("***") and reveal(hidden) == value


@pytest.mark.parametrize(
    "key",
    [
        *("dims.token", "profiles.dims.pass", "encryption.key_file", "stages.auth.level"),
        *("stages.a.max_tokens", "stages.a.pad_token", "stages.a.tokenizer", "stages.a.sort_key"),
        *("stages.a.password_file", "stages.a.bypass", "stages.secrets._target_"),
    ],
)
def test_other_settings_stay_readable(key):
    assert hide("logits", key) == "logits" and hide(8, key) == 8


def test_a_key_that_looks_like_a_credential_is_hidden():
    assert hide("sk-4f9a81c07be2d3650a", "stages.a.wandb_key").startswith("***")


@pytest.mark.parametrize("way", ["file", "words", "sweep"])
def test_nothing_that_a_run_saves_holds_a_secret(way):
    Path("mine.py").write_text(STAGE)
    options = "{aws_secret_key: nested-secret, pwd: 86420975, n: 3}"
    given = {"password": 73519046, "accessToken": "camel-secret", "options": options}
    words = ["pipeline=build", "backend=onnxruntime", "+stages.send._target_=mine.send"]
    if way == "file":
        lines = "".join(f"\n    {key}: {value}" for key, value in given.items())
        Path("c.yaml").write_text(f"stages:\n  send:{lines}")
        words.append("config=c.yaml")
    else:
        words += [f"send.{key}={value}" for key, value in given.items()]
    if way == "sweep":
        result, _ = trtflow.sweep([*words, "tracking.enabled=false", "seed=0,1"], quiet=True)
    else:
        result = run(*words)
    saved = b"".join(file.read_bytes() for file in Path("outputs").rglob("*") if file.is_file())
    assert result.metrics["right"] and not [each for each in SECRETS if each.encode() in saved]


@pytest.mark.parametrize("text", ["host=db password=hunter2 port=1", "Pwd=hunter2;Server=db"])
def test_a_password_in_a_connection_string_is_hidden(text):
    hidden = hide(text, "stages.a.dsn")
    assert "hunter2" not in hidden and "db" in hidden and reveal(hidden) == text
