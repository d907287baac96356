"""Running llama.cpp's converter and quantiser, from the source tree that LLAMA_CPP names."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

SOURCE = Path(os.environ["LLAMA_CPP"]) if os.environ.get("LLAMA_CPP") else None

# It needs its own version of the `gguf` package, so it gets a process. It knows tokenizers by their hashes, and expects
# some families to have SentencePiece, so it is told to take ours as GPT-2's.
_DRIVER = """
import json, sys
import convert_hf_to_gguf as converter
from conversion.base import TextModel

def with_our_tokenizer(*arguments, find=converter.get_model_class, **options):
    model = find(*arguments, **options)
    model.set_vocab = TextModel._set_vocab_gpt2
    return model

TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
converter.get_model_class = with_our_tokenizer
for arguments in json.load(sys.stdin):
    sys.argv[1:] = arguments
    converter.main()
"""


def convert(jobs):
    """Each job is a checkpoint's folder, the file to write, and options."""
    lines = json.dumps([[str(folder), "--outfile", str(path), *options] for folder, path, options in jobs])
    paths = os.pathsep.join([str(SOURCE / "gguf-py"), str(SOURCE)])
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONDONTWRITEBYTECODE": "1"}
    run = subprocess.run([sys.executable, "-c", _DRIVER], input=lines, env=environment, text=True, capture_output=True)
    assert run.returncode == 0, run.stderr[-2000:]


def quantiser():
    """llama-quantize, from the source tree's own build or from PATH."""
    return shutil.which("llama-quantize", path=SOURCE / "build" / "bin") or shutil.which("llama-quantize")
