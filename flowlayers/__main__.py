from flowlayers.cli import main

main(prog_name="flowlayers")
