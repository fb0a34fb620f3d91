"""`ftkit export`: a trained model for llama.cpp, Ollama or vLLM, checked in that engine."""

from pathlib import Path

from ftkit.cli.adapter_arguments import BASE_MODEL_KEYS, AdapterParser
from ftkit.cli.merge import CHECK_KEYS, add_check_flag, tidy_up_on_sigterm
from ftkit.errors import UserError

_FORMATS = """\
gguf: the merged model as one GGUF file, with an Ollama Modelfile
gguf-adapter: the adapter alone as GGUF, with a Modelfile
vllm: the adapter in the layout that vLLM's loader reads"""


def main(argv: list[str]) -> None:
    description = "Write the trained model for a server into the new folder OUT, and print the command that serves it."
    keys = (*(key for key in BASE_MODEL_KEYS if key != "model.dtype"), *CHECK_KEYS)
    parser = AdapterParser("ftkit export", description, keys, ("ADAPTER", "OUT"))
    parser.add_argument("--format", required=True, choices=["gguf", "gguf-adapter", "vllm"], help=_FORMATS)
    parser.add_argument("--quantize", metavar="TYPE", help="a GGUF type, such as Q8_0 or Q4_K_M")
    parser.add_argument("--llama-cpp", metavar="DIR", help="a checkout of llama.cpp, instead of the pinned converters")
    parser.add_argument(
        "--base-gguf", metavar="FILE", help="for gguf-adapter: the base model, instead of converting it"
    )
    add_check_flag(parser)
    arguments, settings = parser.parse_settings(argv)
    if arguments.format == "vllm" and (arguments.quantize is not None or arguments.llama_cpp):
        parser.error("--quantize and --llama-cpp are for the GGUF formats")
    if arguments.format != "gguf-adapter" and arguments.base_gguf:
        parser.error("--base-gguf is for --format gguf-adapter")
    base = _gguf_file(arguments.base_gguf) if arguments.base_gguf else None
    out = Path(arguments.paths[1]).expanduser().resolve()
    # torch comes in only now, so that help and mistakes in the arguments answer at once.
    from ftkit.export.gguf.export import GgufExport
    from ftkit.export.gguf.llama_cpp import LlamaCpp
    from ftkit.export.vllm import export_vllm

    with tidy_up_on_sigterm():
        if arguments.format == "vllm":
            commands = export_vllm(settings, out, arguments.check)
        else:
            export = GgufExport(settings, out, LlamaCpp.named(arguments.llama_cpp), arguments.quantize, arguments.check)
            commands = export.write_model() if arguments.format == "gguf" else export.write_adapter(base)
    print("\n".join(commands))


def _gguf_file(path: str) -> Path:
    file = Path(path).expanduser().absolute()
    try:
        with file.open("rb") as content:
            if content.read(4) != b"GGUF":
                raise UserError(f"--base-gguf {path} is not a GGUF file.")
    except OSError as error:
        raise UserError(f"Cannot read --base-gguf {path}: {error}") from error
    return file
