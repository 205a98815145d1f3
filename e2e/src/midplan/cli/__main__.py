from midplan.cli.main import main

main()
