"""The free-energy problem itself. Its public names are exported by `fejax`."""
