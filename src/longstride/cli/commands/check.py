"""`longstride check` tests the engine on a model's own weights."""

from longstride.cli.flags.engine import ENGINE_FLAGS, Model
from longstride.cli.flags.groups import with_flag_groups
from longstride.config.options import EngineOptions
from longstride.errors import LongstrideError


@with_flag_groups(options=ENGINE_FLAGS)
def check(model: Model, *, options: EngineOptions) -> None:
    """Compare the engine with transformers, and with itself bit for bit, on a model's own weights."""
    from longstride.bench.check.findings import run_checks

    failed_names = []
    for finding in run_checks(model, options):
        print(f"{finding.status:9}{finding.name:21}{finding.detail}", flush=True)
        if finding.status == "FAILED":
            failed_names.append(finding.name)

    if failed_names:
        raise LongstrideError(f"the check failed ({'; '.join(failed_names)}); please report it with this output")
