from davsim.cli import main

main()
