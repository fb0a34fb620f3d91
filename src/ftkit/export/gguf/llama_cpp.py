"""llama.cpp's converters and programs: finding them, fetching the converters, and running them."""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path, PurePosixPath

from ftkit.data.cache import cache_folder
from ftkit.errors import UserError, nearest
from ftkit.runtime import log

FOLDER_VARIABLE = "FTKIT_LLAMA_CPP"
INSTALL = "Install llama.cpp with `conda install -c conda-forge llama.cpp` or `brew install llama.cpp`"

# The converters are in llama.cpp's source tree alone, and in none of its packages. The checksum is of the files that
# are kept, since GitHub does not promise that an archive's own bytes stay the same.
PINNED_COMMIT = "f5e6915c28f10330885fcb9243a93ae98d3115ab"
PINNED_URL = f"https://github.com/ggml-org/llama.cpp/archive/{PINNED_COMMIT}.tar.gz"
PINNED_SHA256 = "1d30ba0ec90caa6dd533299b5133a7b960b95e598349254aaca17465005f185b"
_MODEL_CONVERTER, _ADAPTER_CONVERTER = "convert_hf_to_gguf.py", "convert_lora_to_gguf.py"
_KEPT = (_MODEL_CONVERTER, _ADAPTER_CONVERTER, "LICENSE", "conversion/", "gguf-py/gguf/", "models/templates/")
_LARGEST_DOWNLOAD = 2**30  # of the unpacked archive, which has about 190 MiB

CONVERTER_TYPES = ("F32", "F16", "BF16", "Q8_0")  # the converters write these themselves
# llama-quantize's others, without those that need an importance matrix.
_QUANTISER_TYPES = (
    *("Q6_K", "Q5_K_M", "Q5_K_S", "Q5_K", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_K", "Q4_1", "Q4_0", "IQ4_NL"),
    *("IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q3_K", "IQ3_M", "IQ3_S", "Q2_K", "MXFP4_MOE"),
)


def check_type(name: str) -> str:
    """Return the type of `--quantize` as llama.cpp spells it, or refuse it."""
    known = (*CONVERTER_TYPES, *_QUANTISER_TYPES)
    if name.upper() not in known:
        raise UserError(f"--quantize {name} is not a type that ftkit writes. {nearest(name, map(str.lower, known))}")
    return name.upper()


@dataclass(frozen=True)
class LlamaCpp:
    """The user's checkout of llama.cpp, or with None the pinned converters and the programs on the PATH."""

    checkout: Path | None

    @classmethod
    def named(cls, path: str | None) -> "LlamaCpp":
        """Take the folder from `--llama-cpp`, or else from the environment."""
        origin = "--llama-cpp" if path else FOLDER_VARIABLE
        if not (path := path or os.environ.get(FOLDER_VARIABLE)):
            return cls(None)
        if not ((folder := Path(path).expanduser().absolute()) / _MODEL_CONVERTER).is_file():
            raise UserError(f"{origin} must name a checkout of llama.cpp, and {path} has no {_MODEL_CONVERTER}.")
        return cls(folder)

    def program(self, name: str) -> str | None:
        """Return the path of a program such as llama-server: the checkout's own build, or else the one on the PATH."""
        builds = [self.checkout / each for each in ("build/bin", "bin", ".")] if self.checkout else []
        found = shutil.which(name, path=os.pathsep.join([*map(str, builds), *os.get_exec_path()]))
        return found and os.path.abspath(found)

    def source(self) -> Path:
        """Return the folder with the converters. The pinned ones are fetched on first use."""
        if self.checkout is not None:
            return self.checkout
        if not (folder := cache_folder().absolute() / "llama.cpp" / PINNED_COMMIT).is_dir():
            _fetch(folder)
        return folder

    def convert_model(self, model: Path, target: Path, kind: str, name: str) -> None:
        """Convert a transformers checkpoint. `kind` is one of `CONVERTER_TYPES`."""
        words: list[str | Path] = [model, "--outfile", target, "--outtype", kind.lower(), f"--model-name={name}"]
        _run(_MODEL_CONVERTER, [sys.executable, self.source() / _MODEL_CONVERTER, *words])

    def convert_adapter(self, adapter: Path, base: Path, target: Path, kind: str) -> None:
        """Convert a PEFT adapter. The converter reads only the config in `base`."""
        words: list[str | Path] = [adapter, "--base", base, "--outfile", target, "--outtype", kind.lower()]
        _run(_ADAPTER_CONVERTER, [sys.executable, self.source() / _ADAPTER_CONVERTER, *words])

    def switch_off(self, file: Path, key: str) -> None:
        """Set a boolean of a GGUF file's metadata to false, in place."""
        script = self.source() / "gguf-py/gguf/scripts/gguf_set_metadata.py"
        _run(script.name, [sys.executable, script, "--force", file, key, ""])  # it takes any other text for true

    def quantiser(self, kind: str) -> str:
        """Return the path of llama-quantize, which is needed for this type, or refuse."""
        if (program := self.program("llama-quantize")) is None:
            raise UserError(
                f"--quantize {kind} needs llama-quantize, which is not on the PATH. {INSTALL}, name a built checkout "
                "with --llama-cpp, or choose Q8_0, which needs no program."
            )
        return program

    def quantise(self, source: Path, target: Path, kind: str) -> None:
        _run("llama-quantize", [self.quantiser(kind), source, target, kind])


def _run(name: str, command: Sequence[str | Path]) -> None:
    """Run one of llama.cpp's tools quietly. If it fails, the error has the end of its output."""
    environment = {key: value for key, value in os.environ.items() if key != "NO_LOCAL_GGUF"} | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    if done.returncode:
        ending = "\n".join(done.stdout.decode(errors="replace").strip().splitlines()[-3:])
        raise UserError(f"llama.cpp's {name} failed with status {done.returncode}:\n{ending[-1500:]}")


def _fetch(folder: Path) -> None:
    """Download the pinned source, and unpack the converters as `folder` if they have the pinned checksum."""
    log.info(f"Fetching llama.cpp's converters from {PINNED_URL}")
    advice = f"Name a checkout of llama.cpp with --llama-cpp or {FOLDER_VARIABLE}."
    try:
        files = _download()
    except (OSError, HTTPException, tarfile.TarError, EOFError) as error:
        raise UserError(f"Cannot fetch llama.cpp's converters: {error}. {advice}") from error
    if checksum(files) != PINNED_SHA256:
        raise UserError(f"The files from {PINNED_URL} are not those that ftkit pins, so they are not run. {advice}")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            for name, content in files.items():
                (file := Path(scratch, "whole", name)).parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)
            Path(scratch, "whole").rename(folder)
    except OSError as error:
        if not folder.is_dir():  # else another export has fetched it meanwhile
            raise UserError(f"Cannot write {folder}: {error}. FTKIT_CACHE chooses another folder.") from error


def _download() -> dict[str, bytes]:
    """Return the archive's files that the converters need, by their paths below its top folder."""
    files = {}
    with urllib.request.urlopen(PINNED_URL, timeout=60) as response, tarfile.open(None, "r|gz", response) as archive:
        for member in archive:
            if member.offset + member.size > _LARGEST_DOWNLOAD:
                raise tarfile.TarError("the archive is too large")
            name = "/".join(PurePosixPath(member.name).parts[1:])
            if member.isfile() and name.startswith(_KEPT) and (content := archive.extractfile(member)):
                files[name] = content.read()
    return files


def checksum(files: dict[str, bytes]) -> str:
    """Return the SHA-256 of a listing of the files, each with its own SHA-256."""
    listing = "".join(f"{hashlib.sha256(files[name]).hexdigest()}  {name}\n" for name in sorted(files))
    return hashlib.sha256(listing.encode(errors="backslashreplace")).hexdigest()
