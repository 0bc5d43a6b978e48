import sys

from rawcuda.cli import main

sys.exit(main())
