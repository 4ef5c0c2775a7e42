import sys

from draftline.cli.main import main

sys.exit(main())
