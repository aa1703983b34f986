"""llamad run"""

import argparse
import os
from pathlib import Path

from llamad.cli import complain, no_such_model
from llamad.cli.setup import model_files, user_config
from llamad.daemon import main
from llamad.layout import Layout


def run(arguments: argparse.Namespace) -> int:
    folder = Path(os.path.abspath(arguments.config_dir or user_config()))
    known, _ = model_files(folder)
    for name in set(arguments.names) - known.keys():
        return complain(no_such_model(name, list(known)))
    main.run(Layout.foreground(folder), arguments.names)
    return 0
