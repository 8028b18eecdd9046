from fusequant.cli import main

main()
