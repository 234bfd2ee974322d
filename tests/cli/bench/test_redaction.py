"""What `rocm-moe bench` takes for a secret, and the spellings in which it hides one.

The secrets are made up, and nothing connects to the URLs.
"""

import base64
import html
import json
import random
import shlex
from urllib.parse import quote, quote_plus

import pytest

from rocm_moe_plugin.cli.bench.redaction import Secrets, without_secrets

SECRET = "zq7Xv2Lm9w"
URL = f"https://me:{SECRET}@example.invalid/a"


@pytest.mark.parametrize(
    "words",
    [
        ["--hf-token", SECRET],
        [f"--hf_token={SECRET}"],
        ["--hf-tok", SECRET],
        ["--api-key", "another", SECRET],
        ["--watermark-key-b", SECRET],
        ["--ssl-keyfile-password", SECRET],
        ["--kv-transfer-config.extra.auth_token", SECRET],
        [f"-cc.extra.apiKey={SECRET}"],
        ["--x.api_keys+", f"another,{SECRET}"],
        ["--x.token.read", SECRET],
        ["--x", json.dumps({"a": [{"b": {"s3_secret_access_key": SECRET}}]})],
        ["--x", json.dumps({"credentials": {"a": [SECRET]}})],
        ["--x=" + json.dumps({"inner": json.dumps({"deeper": json.dumps({"password": SECRET})})})],
        ["--x", '{"pass\\u0077ord": "\\u007a' + SECRET[1:] + '"}'],
        ["--x", f"{{'token': '{SECRET}'}}"],
        ["--x", f'{{"token": "{SECRET}'],
        ["--x", json.dumps({"headers": {"Authorization": f"Bearer {SECRET}"}})],
        ["--x", f"a=1,password={SECRET},b=2"],
        ["--x", URL],
        ["--x", json.dumps({"url": URL}).replace("/", "\\/")],
        ["--x", f"redis://:{SECRET}@example.invalid"],
        ["--x", f"https://{SECRET}@example.invalid"],
        ["--x", f"https://{SECRET}:x-oauth-basic@example.invalid"],
        ["--x", f"me:{SECRET}@example.invalid:80"],
        ["--x", f"https://example.invalid/a?b=1&code={SECRET}"],
        ["--x", f"https://example.invalid/a?{SECRET}"],
        ["--x", f"https://example.invalid/a#access_token={SECRET}"],
        [URL],
    ],
    ids=" ".join,
)
def test_a_secret_in_a_command_line_is_hidden_there_and_in_its_echo(words):
    secrets = Secrets(words)
    assert SECRET[1:] not in secrets.hide(" ".join(words)) + secrets.hide(repr(words))
    assert SECRET not in secrets.hide(f"cannot log in with {SECRET}!")


@pytest.mark.parametrize("form", ["--hf-token {}", "--x https://me:{}@example.invalid"])
@pytest.mark.parametrize(
    "secret", ["-Qa1Qb", "Qa@Qb", "Qa/Qb#Qc", "Qa?Qb=Qc", "Qa:Qb'Qc", "Qa%2FQb"]
)
def test_punctuation_does_not_end_a_secret(form, secret):
    words = form.format(secret).split()
    assert "Q" not in Secrets(words).hide(f"{words}, which has {secret}")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HF_TOKEN", SECRET),
        ("HF_TOKEN_READ", f"{SECRET}\n"),
        ("AWS_SECRET_ACCESS_KEY", SECRET),
        ("S3_ACCESS_KEY_ID", SECRET),
        ("VLLM_API_KEY_2", SECRET),
        ("PGPASSWORD", SECRET),
        ("https_proxy", URL),
        ("OTEL_EXPORTER_OTLP_HEADERS", f"x-api-key={SECRET},a=b"),
        ("SGLANG_EXTRA", json.dumps({"secret": SECRET})),
        ("TLS_PRIVATE_KEY", f"BEGIN\n{SECRET}\nEND"),
    ],
)
def test_a_secret_in_a_variable_is_hidden(name, value):
    assert Secrets([], {name: value}).hide(f"got {SECRET}.") == "got HIDDEN."


def test_a_secret_that_is_not_utf8_is_hidden_as_a_log_shows_it():
    secrets = Secrets([], {"HF_TOKEN": f"{SECRET}\udce9{SECRET}"})
    assert secrets.hide(f"got {SECRET}\ufffd{SECRET}.") == "got HIDDEN."


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        f"hf-token: {SECRET}  # mine\r\n",
        f"api-key:\n  - another\n  - {SECRET}\n",
        f"extra:\n  password: >\n    {SECRET}\n",
        f"extra: '{json.dumps({'url': URL})}'",
        f"broken: [\n\thf_token: {SECRET}",
        json.dumps({"token": SECRET}, indent="\t"),
        f'[store]\nsecret = "{SECRET}"',
    ],
)
def test_a_secret_in_a_config_file_is_hidden(tmp_path, text, encoding):
    (path := tmp_path / "serve.yaml").write_text(f"{text}\n", encoding)
    for secrets in (
        Secrets(["--config", str(path)]),
        Secrets([f"--hicache-storage-backend-extra-config=@{path}"]),
        Secrets(["--x", json.dumps({"config_file": str(path)})]),
        Secrets([], {"LMCACHE_CONFIG_FILE": str(path)}),
    ):
        assert secrets.hide(f"got {SECRET}.") == "got HIDDEN."


def test_a_config_file_that_is_absent_or_names_itself_is_no_error(tmp_path):
    (path := tmp_path / "a.yaml").write_text(f"config: {path}\ntoken: {SECRET}\nloop: &a [*a]")
    assert (
        Secrets(["--config", str(path), "--config=absent", "--config=/"]).hide(SECRET) == "HIDDEN"
    )


ECHOES = [
    str,
    repr,
    ascii,
    json.dumps,
    shlex.quote,
    html.escape,
    quote,
    quote_plus,
    lambda text: repr(text.encode()),
    lambda text: json.dumps(json.dumps(text)),
    lambda text: repr(json.dumps(text)),
    lambda text: json.dumps(repr(text)),
    lambda text: json.dumps(text).replace("/", "\\/"),
    lambda text: quote(quote(text, safe="")),
    lambda text: base64.b64encode(text.encode()).decode(),
]


@pytest.mark.parametrize("echo", ECHOES)
def test_no_part_of_a_secret_survives_in_any_spelling(echo):
    rng = random.Random(0)
    for _ in range(40):
        odd = ["".join(rng.choices("\\\"'/%+&=@:$ \té漢🔑", k=rng.randint(1, 3))) for _ in range(2)]
        secret = f"Qa{odd[0]}Qb{odd[1]}Qc"
        hidden = Secrets(["--hf-token", secret]).hide(f"got {echo(secret)} here")
        assert "Q" not in hidden and "HIDDEN" in hidden and hidden.endswith(" here"), secret


def test_a_secret_that_a_message_has_shortened_is_hidden():
    hidden = Secrets(["--hf-token", SECRET]).hide(f"input_value='{SECRET[:5]}...{SECRET[-4:]}'")
    assert hidden == "input_value='HIDDEN...HIDDEN'"


def test_a_short_secret_is_hidden_only_as_a_word():
    assert Secrets(["--api-key", "ab"]).hide("ab is about 'ab'") == "HIDDEN is about 'HIDDEN'"


@pytest.mark.parametrize(
    ("line", "hidden"),
    [
        ("args: {'hf_token': 'a\\'b c', 'seed': 7}", "args: {'hf_token': 'HIDDEN', 'seed': 7}"),
        (
            "Args(api_key=['a', 'b'], admin_api_key=None)",
            "Args(api_key=HIDDEN, admin_api_key=None)",
        ),
        ('"{\\"password\\": \\"a b\\"}"', '"{\\"password\\": \\"HIDDEN\\"}"'),
        ("['--hf-token', 'abc', '--seed', '7']", "['--hf-token', 'HIDDEN', '--seed', '7']"),
        ("Authorization: Basic YTpi\n", "Authorization: Basic HIDDEN\n"),
        ("GET s3://a:b@c/d?v=2&x=ef failed", "GET s3://HIDDEN@c/d?v=2&x=HIDDEN failed"),
        (f"logged in with hf_{'a' * 34}", "logged in with HIDDEN"),
    ],
)
def test_a_secret_that_the_user_never_gave_is_known_by_its_place(line, hidden):
    assert Secrets().hide(line) == hidden


def test_ordinary_options_and_variables_stay_visible():
    line = (
        "--max-num-batched-tokens 8192 --tokenizer owner/name --tokenizer-mode=auto "
        "--long-prefill-token-threshold 2048 --speculative-token-map map.pt --masked-token-ids 17 "
        "--bucket-time-to-first-token 0.25 --allow-credentials -tp 16 --hf-token --seed 1234 "
        """-cc '{"pass_config": {"fuse_norm_quant": true}}' --endpoint http://localhost:4317/v1 """
        """--hf-overrides '{"num_experts_per_token": 16, "eos_token_id": 100001}'"""
    )
    environ = {"PWD": "/home/me", "SGLANG_MAX_THINK_TOKENS": "4096", "SOME_KEY": "1"}
    text = f"{line} {environ} KeyError: 'w13_weight'"
    assert Secrets(shlex.split(line), environ).hide(text) == text


def test_a_copy_of_a_models_config_loses_only_its_secrets():
    config = {"vocab_size": 50, "bos_token": "<s>", "a": [{"use_auth_token": SECRET, "from": URL}]}
    hidden = {"use_auth_token": "HIDDEN", "from": "https://HIDDEN@example.invalid/a"}
    assert without_secrets(config) == config | {"a": [hidden]}
