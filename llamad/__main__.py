import sys

from llamad.cli import main

sys.exit(main())
