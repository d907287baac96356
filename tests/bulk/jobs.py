"""A run of `generate --input` in a folder of its own."""

import json

CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}, {"role": "user", "content": "So"}]
SYSTEM = {"role": "system", "content": "Be brief"}


def user(text):
    return [{"role": "user", "content": text}]


class Job:
    def __init__(self, folder, cli, model):
        self.folder, self.input, self.output = folder, folder / "in.jsonl", folder / "out.jsonl"
        self.journal = folder / "out.jsonl.journal"
        self.command = ["generate", "-m", model, "--threads", 1, "--seed", 1, "--max-tokens", 8]
        self.command += ["--input", self.input, "--output", self.output]
        self._cli = cli

    def write(self, *values):
        self.input.write_bytes(b"\n".join(v if isinstance(v, bytes) else json.dumps(v).encode() for v in values))

    def run(self, *flags, **keywords):
        return self._cli(*self.command, *flags, **keywords)

    def column(self, name):
        return [json.loads(line).get(name) for line in self.output.read_text().splitlines()]

    def files(self):
        return {path.name: path.read_bytes() for path in self.folder.iterdir() if path.is_file()}
