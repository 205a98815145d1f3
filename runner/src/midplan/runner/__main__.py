from midplan.runner.main import main

main()
