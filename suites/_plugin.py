"""Gives pytest Crosscheck's options, and one `run` for each model, device and dtype."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from harness._matrix import Plan, make_plan, open_pool
from harness._options import OPTIONS
from harness._probes import PROBES
from harness._request import OPS, Request, build_request
from harness._results import Run
from harness._run import Case, run_case
from harness._safe_text import printable
from harness._worker.pool import Pool
from reference import InputError

_RENAMED = {"--timeout": "--worker-timeout", "--strict": "--strict-known-bugs"}
"""pytest-timeout has taken `--timeout`, and pytest itself `--strict`, which counts as ours too."""

_PLAN = pytest.StashKey[tuple[Request, Plan, Pool]]()
_RUNS = pytest.StashKey[dict[int, Run]]()
_SUITES = Path(__file__).parent


def _name(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("crosscheck")
    for flag, settings in OPTIONS.items():
        group.addoption(_RENAMED.get(flag, flag), dest=f"crosscheck_{_name(flag)}", **settings)


def _plan(config: pytest.Config) -> tuple[Request, Plan, Pool]:
    if _PLAN not in config.stash:
        options = Namespace(
            **{_name(flag): config.getoption(f"crosscheck_{_name(flag)}") for flag in OPTIONS}
        )
        options.strict |= bool(config.getoption("strict", False))
        try:
            request = build_request(options, ops_by_default=True)
            pool = open_pool(request)
            config.add_cleanup(pool.close)
            config.stash[_PLAN] = (request, make_plan(request, pool), pool)
        except InputError as error:
            raise pytest.UsageError(printable(str(error))) from None
    return config.stash[_PLAN]


def pytest_sessionstart(session: pytest.Session) -> None:
    """Refuses bad input now, as a usage error. During collection it would come with a traceback."""
    start = session.config.invocation_params.dir
    paths = [(start / argument.split("::")[0]).resolve() for argument in session.config.args]
    if any(path.is_relative_to(_SUITES) or _SUITES.is_relative_to(path) for path in paths):
        _plan(session.config)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "device_case" not in metafunc.fixturenames:
        return
    request, plan, _ = _plan(metafunc.config)
    if "check" in metafunc.fixturenames:
        cases = [case for case in plan.cases if case.subject]
        metafunc.parametrize(
            "device_case", cases, ids=["-".join(case.label) for case in cases], scope="session"
        )
        metafunc.parametrize("check", request.model_checks)
        return
    rows = {
        f"{case.candidate.device}-{dtype}-{probe.op.replace(' ', '_')}": (case, (probe.op, dtype))
        for case in plan.cases
        if not case.subject
        for dtype in request.probed_dtypes(case.candidate.dtype)
        for probe in PROBES
        if dtype in probe.dtypes
    }
    metafunc.parametrize(("device_case", "row"), list(rows.values()), ids=list(rows))


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Drops the placeholder that pytest makes for a suite that was not asked for."""
    specs = [(item, _parameters(item)) for item in items]
    items[:] = [
        item for item, spec in specs if "device_case" not in spec or isinstance(spec["device_case"], Case)
    ]


def _parameters(item: pytest.Item) -> dict[str, Any]:
    return item.callspec.params if hasattr(item, "callspec") else {}


@pytest.fixture
def run(device_case: Case, request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Run:
    """One worker serves all the selected tests of a case, so that they share a root cause."""
    runs = request.config.stash.setdefault(_RUNS, {})
    if id(device_case) not in runs:
        runs[id(device_case)] = _run(device_case, request, tmp_path_factory.mktemp("crosscheck"))
    return runs[id(device_case)]


def _run(case: Case, request: pytest.FixtureRequest, folder: Path) -> Run:
    wanted, _, pool = _plan(request.config)
    specs = [spec for item in request.session.items if (spec := _parameters(item)).get("device_case") is case]
    selected = {spec.get("check", OPS) for spec in specs}
    rows = frozenset(spec["row"] for spec in specs if "row" in spec)
    wanted = replace(
        wanted,
        checks=tuple(name for name in wanted.checks if name in selected),
        probing=replace(wanted.probing, rows=rows),
    )
    result = run_case(wanted, case, pool, folder, "worker.log", lambda phase, share: None)
    findings = tuple(
        replace(finding, files=tuple(str(folder / name) for name in finding.files))
        for finding in result.findings
    )
    return replace(result, findings=findings, log=result.log and str(folder / result.log))


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if simulated := {run.device for run in config.stash.get(_RUNS, {}).values() if run.simulated}:
        terminalreporter.write_line(
            f"Simulated, so no verdict on real hardware: {', '.join(sorted(simulated))}"
        )
