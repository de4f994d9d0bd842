import sys

from . import bundle

bundle.use()
if sys.argv[1:] == ["keeper"]:
    from .services.keeper import main
else:
    from .daemon import main
bundle.drop()

main()
