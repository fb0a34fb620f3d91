"""`ftkit cache`: list the token cache, or clear it."""

import time

from ftkit.cli.arguments import Parser
from ftkit.runtime import log

_MIB = 2**20


def main(argv: list[str]) -> None:
    """List or clear the token cache."""
    parser = Parser("ftkit cache", description="List the token cache, which holds copies of your data, or clear it.")
    actions = "list (the default) shows each entry; clear deletes all that no run is using"
    parser.add_argument("action", nargs="?", choices=["list", "clear"], default="list", help=actions)
    action = parser.parse_args(argv).action
    from ftkit.data.cache import cache_folder, entries, size_limit

    limit, found = size_limit(), entries()
    if action == "clear":
        deleted = [entry for entry in found if entry.delete()]
        print(f"Deleted {len(deleted)} of {len(found)} entries, {sum(each.size for each in deleted) / _MIB:,.1f} MiB.")
        if found := entries():
            print("These are in use, or cannot be deleted:")
    for entry in reversed(found):
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
        first, *others = entry.sources or [entry.path.name]
        more = f" and {len(others):,} more" if others else ""
        print(f"{used}  {entry.size / _MIB:>10,.1f} MiB  {log.printable(first)}{more}")
    print(
        f"{cache_folder()} holds {sum(each.size for each in found) / _MIB:,.1f} MiB, of {limit / 2**30:g} GiB at most."
    )
