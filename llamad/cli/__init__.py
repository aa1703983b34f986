"""The `llamad` command. Each verb's module is imported only when it runs."""

import importlib
import os
import sys

from llamad.cli.parser import build_parser
from llamad.control.client import CallError, Unreachable
from llamad.control.text import printable


def main() -> int:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    parser = build_parser()
    arguments, unknown = parser.parse_known_args()
    if unknown:
        hint = "; put llama-server's flags after --" if arguments.verb == "add" else ""
        parser.error(f"unrecognized arguments: {printable(' '.join(unknown))}{hint}")
    try:
        status: int = importlib.import_module(f"llamad.cli.{arguments.module}").run(arguments)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        from llamad.problems import Invalid

        if not isinstance(error, CallError | Unreachable | Invalid):
            raise
        return complain(in_words(error) if isinstance(error, CallError) else str(error))


def complain(message: str) -> int:
    print(f"llamad: {printable(message)}", file=sys.stderr)
    return 1


def no_such_model(name: str, known: list[str]) -> str:
    from llamad.problems import did_you_mean

    others = f"the models are {', '.join(known[:20])}" if known else "there are no model files yet"
    return f"there is no model {name}; {did_you_mean(name, known) or others}"


def in_words(error: CallError) -> str:
    kind, details = error.name.rpartition(".")[2], error.parameters
    if kind == "PermissionDenied":
        return "this needs root or the group llamad; use sudo, or `sudo usermod -aG llamad $USER` and log in again"
    if kind == "NoSuchModel":
        return no_such_model(details["name"], details["known"])
    if kind == "InvalidParameter":
        return f"the value of {details['parameter']} is out of range"
    return f"{details['name']} failed: {details['reason']}" if kind == "Failed" else str(error)
