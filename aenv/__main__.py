from aenv.cli import main

main()
