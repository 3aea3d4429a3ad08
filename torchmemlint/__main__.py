import os
import sys

if __name__ == "__main__":
    # `python -m` puts the working directory first, where a module of the checked project could shadow one of ours.
    if sys.path and sys.path[0] in ("", os.getcwd()):
        del sys.path[0]

    from torchmemlint.cli import run

    run()
