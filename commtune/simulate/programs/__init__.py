"""A module for each stand-in, with `main(arguments, node: SimulatedNode) -> int`.

Each is installed as a program of its own name. `python3 .../NAME.py` runs the module NAME too.
"""
