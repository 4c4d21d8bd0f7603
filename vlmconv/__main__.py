from vlmconv.cli import run

run()
