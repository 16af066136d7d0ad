"""These tests require mlagents 1.1.0, and therefore Python 3.10.12. `.ci/run` installs both."""

from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("mlagents") else ["*.py"]
