"""`ftkit push`: upload an adapter or an export to the Hugging Face hub."""

from pathlib import Path

from ftkit.cli.arguments import Parser


def main(argv: list[str]) -> None:
    parser = Parser("ftkit push", description="Upload an adapter or an export to the hub, with a model card.")
    parser.add_argument(
        "folder", metavar="FOLDER", help="an adapter, a checkpoint, a run, or what merge or export wrote"
    )
    parser.add_argument("repository", metavar="REPO_ID", help="such as my-team/my-model; it is created if need be")
    parser.add_argument("--public", action="store_true", help="let anyone see it; it is private otherwise")
    parser.add_argument("--scores", metavar="FILE", type=Path, help="the output of `ftkit eval --json`, for the card")
    arguments = parser.parse_args(argv)
    from ftkit.export.hub import push

    print(push(arguments.folder, arguments.repository, arguments.public, arguments.scores))
