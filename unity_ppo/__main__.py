import sys

from unity_ppo.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
