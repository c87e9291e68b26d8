from tfckpt_hooks.cli.main import main

main()
