"""Checks an installed wheel, using only its own dependencies. Run by check-install and by cibuildwheel."""

import importlib.metadata
import importlib.util
import json
import subprocess
import sysconfig
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND = Path(sysconfig.get_path("scripts")) / "foredraft"
TOKENS = 24


def check_contents():
    files = {str(file) for file in importlib.metadata.files("foredraft")}
    assert "foredraft/py.typed" in files, "py.typed is missing"
    assert "foredraft/backends/cpu/_kernels.pyi" in files, "the kernels' stub is missing"
    assert any(file.startswith("foredraft/bench/templates/") for file in files), "the report's template is missing"
    assert not [file for file in files if file.endswith((".cpp", ".h"))], "the wheel holds C++ sources"
    assert importlib.util.find_spec("torch") is None, "the base install brought PyTorch"


def generate(draft):
    flags = f"--json --temperature 0 --lookahead 4 --ignore-eos --max-tokens {TOKENS}".split()
    command = [COMMAND, "generate", "Hello", "--model", MODEL, "--draft", draft, *flags]
    return json.loads(subprocess.check_output(command))


def check_generation():
    plain, drafted = generate("none"), generate("self")
    assert len(plain["token_ids"]) == TOKENS, plain
    assert drafted["token_ids"] == plain["token_ids"], (drafted, plain)
    assert drafted["stats"]["accepted"] > 0, drafted


if __name__ == "__main__":
    check_contents()
    check_generation()
    print("The installed wheel works")
