import sys

from llamad_top.cli import main

sys.exit(main())
