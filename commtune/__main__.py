from commtune.cli.main import main

main()
