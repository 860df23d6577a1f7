from gradstore.cli import main

main()
