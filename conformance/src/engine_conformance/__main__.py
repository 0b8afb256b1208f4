import sys

from engine_conformance._cli import main

sys.exit(main())
