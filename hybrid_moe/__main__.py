import sys

from hybrid_moe.cli import main

sys.exit(main())
