import pathlib
import sys

# The demo's files import each other as scripts do.
sys.path.append(str(pathlib.Path(__file__).parent.parent / "examples"))
