import sys

from tfq_post.cli import main

sys.exit(main())
