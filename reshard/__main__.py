from reshard.cli.main import run

run()
