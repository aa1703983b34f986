"""The command line. The man page and the shell completions are generated from it."""

import argparse
import contextlib

from llamad import __version__


def model_name(text: str) -> str:
    """Return a model's name. It may be written as a unit or a file, since people have just typed those elsewhere."""
    return text.removeprefix("llamad@").removesuffix(".service").removesuffix(".toml")


def _count(text: str) -> int:
    if text == "all":
        return 999
    if not (text.isascii() and text.isdecimal() and len(text) <= 9):
        raise argparse.ArgumentTypeError(f"{text[:20]!r} is not a whole number of up to nine digits")
    return int(text)


def _seconds(text: str) -> float:
    from llamad.config.kinds import DURATION

    with contextlib.suppress(ValueError):
        if 1 <= (seconds := DURATION.parse(text)) <= 86_400:
            return float(seconds)
    raise argparse.ArgumentTypeError(f"{text[:20]!r} is not a time from 1s to 24h")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="llamad",
        description="Run llama.cpp models as systemd units, from one TOML file each in /etc/llamad.",
        epilog="Exit status: 0 fine, 1 a problem was found, 2 wrong usage.",
    )
    parser.add_argument("--version", action="version", version=f"llamad {__version__}")
    verbs = parser.add_subparsers(title="commands", dest="verb", metavar="COMMAND", required=True)

    def verb(name: str, summary: str, module: str = "", models: str | int | None = None) -> argparse.ArgumentParser:
        command = verbs.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        command.set_defaults(module=module or name)
        if models:
            command.add_argument("names", metavar="NAME", nargs=models, type=model_name, help="a model")
        return command

    add = verb("add", "write the file for a model, and say what fits and what to run next")
    add.add_argument("name", metavar="NEW-NAME", help="what clients will call it")
    add.add_argument("model", metavar="FILE", help="a GGUF file, or a Hugging Face repository as org/repo:QUANT")
    add.add_argument("flags", metavar="FLAG", nargs="*", help="after --, any options of llama-server")
    add.add_argument("--binary", metavar="FILE", help="the llama-server to run (default: the one on your PATH)")
    setup = verb("import", "convert a script, unit, router preset, llama-swap config or compose file", "import_setup")
    setup.add_argument("file", metavar="FILE", help="or - for what is pasted or piped")
    setup.add_argument("--out", metavar="DIR", help="write the files there, overwriting none (default: print them)")
    pull = verb("pull", "download models from Hugging Face, or bring them up to date")
    pull.add_argument("names", metavar="NAME", nargs="*", help="org/repo:QUANT, or a model that has `hf`")
    instead = pull.add_mutually_exclusive_group()
    instead.add_argument("--list", action="store_true", help="list what has been downloaded")
    instead.add_argument("--remove", action="store_true", help="delete these; with no QUANT, the whole repository")
    doctor = verb("doctor", "check this machine as the units see it, and give a fix for each finding")
    check = verb("check", "report every problem in the model files, and say what saving a draft would do")
    check.add_argument("files", metavar="FILE", nargs="*", help="a file, or a model's name (default: all)")
    show = verb("show", "print the config.ini and the drop-in that a model's file gives", models=1)
    edit = verb("edit", "edit a model's file, or `llamad` for the host's, and check it before it is saved", models=1)
    gpus = verb("gpus", "list the cards, their memory, load, power and temperature, and the models on them")
    fit = verb("fit", "say what memory a model needs, and what to change if it does not fit")
    fit.add_argument("model", metavar="NAME|FILE", help="a model, or any GGUF file")
    for flags, meaning in [
        (("-c", "--ctx-size"), "the context of all slots together; 0 is the trained length"),
        (("-np", "--parallel"), "slots, each with a cache of its own"),
        (("-ub", "--ubatch-size"), "the micro-batch size"),
        (("-ngl", "--n-gpu-layers"), "layers on the GPU"),
        (("-ncmoe", "--n-cpu-moe"), "layers whose experts stay on the CPU"),
    ]:
        fit.add_argument(*flags, metavar="N", type=_count, help=meaning)
    fit.add_argument("--cache-type", choices=["f16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"], help="of K and V")
    for command in (add, doctor, check, show, edit, fit):
        command.add_argument("--config-dir", metavar="DIR", help="the folder of TOML files (default: the daemon's)")
    status = verb("status", "show the state, speed and address of each model", models="*")
    tune = verb("tune", "find faster settings for a model, by measuring them on this machine", models=1)
    tune.add_argument("--apply", action="store_true", help="write them into its file")
    tune.add_argument("--cache-types", action="store_true", help="also try quantized caches, which change the output")
    bench = verb("bench", "measure a model's speed with the settings that it has", "tune", models=1)
    for command in (tune, bench):
        command.add_argument("--budget", metavar="TIME", type=_seconds, default=600, help="as in 90s (default: 10m)")
        command.add_argument("--depth", metavar="N", type=_count, help="tokens of prompt (default: 2048, if they fit)")
        command.add_argument("-y", "--yes", action="store_true", help="stop the model meanwhile without asking")
    for command in (status, gpus, fit, tune, bench):
        command.add_argument("--json", action="store_true", help="print JSON")
    verb("start", "start models, and return when they answer", "lifecycle", "+")
    verb("stop", "stop models once their requests have finished", "lifecycle", "+")
    verb("restart", "stop models and start them again", "lifecycle", "+")
    pause = verb("pause", "stop every model once its requests have finished, and start none until `resume`")
    resume = verb("resume", "end a pause, and start the pinned models again", "pause")
    for command in (pause, resume):
        command.add_argument("--for-sleep", action="store_true", help="as llamad-sleep.service does")
    verb("reload", "check every file again, and return when the changes are written")
    logs = verb("logs", "print a model's log", models=1)
    logs.add_argument("-f", "--follow", action="store_true", help="keep printing new lines")
    logs.add_argument("-n", "--lines", metavar="N", type=int, default=100, help="how many lines (default: 100)")
    run = verb("run", "run the daemon in the foreground, with no systemd or root, and start these models", models="*")
    run.add_argument("--config-dir", metavar="DIR", help="the folder of TOML files (default: ~/.config/llamad)")
    verb("metrics", "print the status in the text format of Prometheus")
    verb("bridge", "join standard input and output to the daemon's socket; `llamad-top --host` runs this over ssh")
    verb("daemon", "run the system's daemon; llamad.service does this")
    return parser
