"""Collectives through peer memory, and the reductions that follow any collective."""
