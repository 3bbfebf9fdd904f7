"""The entry point of a TP worker that rank 0 starts on its own host."""

from longstride.platform.processes import slow_imports

if __name__ == "__main__":
    with slow_imports():
        from longstride.startup.tp_worker import run_spawned_worker
    run_spawned_worker()
