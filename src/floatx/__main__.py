import sys

from floatx._cli import main

sys.exit(main())
