"""Tensor parallelism (TP), decode context parallelism (DCP) and expert parallelism (EP).

Rank 0 is the driver, and the other ranks are TP workers. Activations move through the communicators in `groups`.
Everything else moves through the sockets in `links`: the driver's commands, and the heartbeats of the `watchdog`.
`state` says how a model is sharded, and `ranks` starts and stops the processes.
"""
