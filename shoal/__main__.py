from shoal.api.cli import main

main()
