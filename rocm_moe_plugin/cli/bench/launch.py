"""The command line and the environment of the two servers, which differ in one variable."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...forecast.policy import Policy
from ...models import hub
from ...models.builtin import BUILTIN_MODELS
from ...models.servable import servable_config
from ...runtime.files import MIB, InputError, read_json
from ..machine import OFFLINE
from . import dummy_weights
from .dialects import DIALECTS
from .redaction import Secrets, is_secret, without_secrets

# The server is this command's alone, so a pasted `serve` line loses how others would reach it.
_ACCESS = re.compile(r"--(host|port|uds|(admin[-_])?api[-_]key|ssl[-_][\w-]+)(=.*)?", re.DOTALL)
_RELEVANT = ("ROCM_MOE_", "VLLM_", "SGLANG_", "AITER_", "HIP_", "HSA_", "ROCR_", "TRITON_")
SAFE_VOCABULARY = 30_000  # for a model whose config.json only the engine will fetch


@dataclass(frozen=True)
class Launch:
    arguments: list[str]  # Python's
    environ: dict[str, str]
    vocabulary: int
    has_tokenizer: bool

    def environment(self, *, plugin: bool, report: Path) -> dict[str, str]:
        return self.environ | {"ROCM_MOE_PLUGIN": str(int(plugin)), "ROCM_MOE_REPORT": str(report)}


def prepare(
    engine: Policy, model: str, engine_args: Sequence[str], dummy: bool, scratch: Path
) -> Launch:
    """Return how to serve `model`. Files that the servers need are written under `scratch`."""
    environ = {**os.environ, **OFFLINE}
    environ.pop("VLLM_API_KEY", None)
    vocabulary = SAFE_VOCABULARY
    if folder := _model_folder(model, dummy, engine.package, scratch):
        model, vocabulary = str(folder), _vocabulary(folder / "config.json")
    else:  # the engine downloads it, unless the user has said not to
        environ["HF_HUB_OFFLINE"] = os.environ.get("HF_HUB_OFFLINE", "0")
    arguments = [*DIALECTS[engine.package].serve(model), *engine_args]
    if dummy:
        arguments += ["--load-format=dummy", "--skip-tokenizer-init"]
        environ |= _dummy_weights_plugin(engine, scratch)
    has_tokenizer = not {"--skip-tokenizer-init", "--skip_tokenizer_init"} & {*arguments}
    return Launch(arguments, environ, vocabulary, has_tokenizer)


def without_access_options(engine_args: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the arguments without the address, keys and TLS options, and the names of those."""
    kept, dropped, dropping = [], [], False
    for word in engine_args:
        if match := _ACCESS.fullmatch(word):
            dropped.append(match[1])
        dropping = bool(match) or (dropping and not word.startswith("-"))
        kept += [] if dropping else [word]
    return kept, dropped


def relevant_variables(secrets: Secrets) -> dict[str, str]:
    """Return the user's variables that steer an engine or its kernels, but for secrets."""
    return {
        name: secrets.hide(value)
        for name, value in sorted(os.environ.items())
        if name.startswith(_RELEVANT) and not is_secret(name) and name != "ROCM_MOE_PLUGIN"
    }


def _model_folder(model: str, dummy: bool, engine: str, scratch: Path) -> Path | None:
    """Return the folder to serve, or None if `model` is a name on the Hugging Face Hub."""
    path = Path(os.path.expanduser(model))
    if path.is_dir():
        if not (path / "config.json").exists():
            raise InputError(f"{model!r} is a folder with no config.json")
        return path.absolute()
    if path.name == "config.json" and path.is_file() and not dummy:
        return path.parent.absolute()
    if path.exists() or model.lower() in BUILTIN_MODELS:
        if not dummy:
            raise InputError(f"{model!r} has no weights: add --dummy, or name a checkpoint")
        config = (
            read_json(path, 16 * MIB) if path.exists() else servable_config(model.lower(), engine)
        )
        if path.name == "config.json" and "auto_map" in config:  # its code lies beside it
            return path.parent.absolute()
        (folder := scratch / "model").mkdir()
        (folder / "config.json").write_text(json.dumps(without_secrets(config)))
        return folder
    if not hub.is_id(model):
        raise InputError(
            f"{model!r} is no file or folder, nor a Hugging Face name like owner/model, nor, with "
            f"--dummy, one of {', '.join(BUILTIN_MODELS)}"
        )
    return None


def _vocabulary(config: Path) -> int:
    fields = read_json(config, 16 * MIB)
    for scope in (fields.get("text_config"), fields):
        if isinstance(scope, dict) and type(size := scope.get("vocab_size")) is int and size > 0:
            return min(size, SAFE_VOCABULARY)  # special tokens, such as an image's, lie above
    return SAFE_VOCABULARY


def _dummy_weights_plugin(engine: Policy, scratch: Path) -> dict[str, str]:
    """Return the variables that make `dummy_weights` a plugin of this run's servers only."""
    name, site = dummy_weights.PLUGIN_NAME, scratch / "site"
    (info := site / f"{name}-0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        f"[{engine.entry_points}]\n{name} = {dummy_weights.__name__}:register_{engine.package}\n"
    )
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(site)])),
        dummy_weights.FILLED: str(scratch / "filled"),
    }
    if (allowed := engine.allowed_plugins(os.environ)) is not None:
        variables[engine.plugin_filter] = ",".join([*allowed, name])
    return variables
