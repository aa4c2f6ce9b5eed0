from tschorus.cli import main

main()
