from basalt_cert.cli import main

main()
