"""Gives pytest Crosscheck's options, and one `run` for each model, device and dtype."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import pytest

from harness._matrix import Plan, make_plan, open_pool
from harness._options import OPTIONS
from harness._request import Request, build_request
from harness._results import Run
from harness._run import Case, run_case
from harness._safe_text import printable
from harness._worker.pool import Pool
from reference import InputError

_RENAMED = {"--timeout": "--worker-timeout"}
"""pytest-timeout has taken `--timeout`."""

_PLAN = pytest.StashKey[tuple[Request, Plan, Pool]]()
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
        try:
            request = build_request(options)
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
    if "device_case" in metafunc.fixturenames:
        request, plan, _ = _plan(metafunc.config)
        ids = [
            f"{case.subject.info.name}-{case.candidate.device}-{case.candidate.dtype}" for case in plan.cases
        ]
        metafunc.parametrize("device_case", plan.cases, ids=ids, scope="session")
        metafunc.parametrize("check", request.checks)


@pytest.fixture(scope="session")
def run(device_case: Case, request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Run:
    """One worker serves all the selected checks of a case, so that they share a root cause."""
    wanted, _, pool = _plan(request.config)
    specs = [item.callspec.params for item in request.session.items if hasattr(item, "callspec")]
    selected = {spec["check"] for spec in specs if spec.get("device_case") is device_case}
    wanted = replace(wanted, checks=tuple(name for name in wanted.checks if name in selected))
    folder = tmp_path_factory.mktemp("crosscheck")
    result = run_case(wanted, device_case, pool, folder, "worker.log", lambda phase, share: None)
    findings = tuple(
        replace(finding, files=tuple(str(folder / name) for name in finding.files))
        for finding in result.findings
    )
    return replace(result, findings=findings, log=result.log and str(folder / result.log))
