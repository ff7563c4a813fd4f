"""Prints the licence texts of the crates in the programs, each text once."""

import json
import subprocess
from collections import defaultdict
from pathlib import Path


def cargo(*arguments: str) -> str:
    return subprocess.run(["cargo", *arguments, "--locked"], check=True, stdout=subprocess.PIPE, text=True).stdout


tree = cargo("tree", "--package=rlhf-kit", "--features=cuda", "--edges=normal", "--prefix=none")
used = {" ".join(line.split()[:2]) for line in tree.splitlines()}
metadata = cargo("metadata", "--format-version=1", "--features=cuda", "--filter-platform=host-tuple")
crates_by_text: dict[str, list[str]] = defaultdict(list)
for package in json.loads(metadata)["packages"]:
    name, folder = f"{package['name']} v{package['version']}", Path(package["manifest_path"]).parent
    if name in used and package["source"]:
        files = [path for path in folder.iterdir() if path.name.upper().startswith(("LICEN", "COPYING", "NOTICE"))]
        texts = [path.read_text(errors="replace").strip() for path in sorted(files) if path.is_file()]
        for text in texts or [f"Licensed under {package['license']}. The crate carries no text of its own."]:
            crates_by_text[text].append(name)
for text, crates in crates_by_text.items():
    print("=" * 100, ", ".join(crates), "", text, "", sep="\n")
