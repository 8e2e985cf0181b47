from batchage.cli import main

main(prog_name="batchage")
