from midplan.controller.main import main

main()
