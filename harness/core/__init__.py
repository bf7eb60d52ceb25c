"""Results and findings, their storage, dtypes, and the one rule for verdict and exit status.

`crosscheck --help` imports this package, and so does a program that has its own `reference` module. So it
imports NumPy, cattrs and `reference` only inside functions.
"""

from harness.core.codes import CHECK_FAILURES, CODE_OF_SYMPTOM, Code, Reason
from harness.core.dtypes import BF16, FORMATS, FP16, FP32, Format
from harness.core.environment import chip, command_output, describe_environment, own_version
from harness.core.failures import EngineFailure
from harness.core.folders import (
    CALL_LOGS,
    SavedResults,
    cannot_write,
    copy_evidence,
    copy_results,
    expanded,
    file_inside,
    find_results,
    locked,
    output_folder,
    save_or_rescue,
    writing_results,
)
from harness.core.garbage import rare_collections
from harness.core.imports import ROOT, our_packages, our_reference
from harness.core.measures import NOT_FINITE, has_non_finite, is_virtual, machine_name, peak, unconfirmed_fix
from harness.core.module_rows import merged_modules
from harness.core.options import (
    DEFAULT_DTYPES,
    DEFAULT_MODELS,
    DEFAULT_REPRO_SECONDS,
    MODES,
    MOST_TOKENS,
    RunOptions,
    check_range,
    flag_of,
    given_options,
    run_arguments,
)
from harness.core.results import (
    ANOTHER_RUN,
    FAILING,
    SCHEMA_VERSION,
    Device,
    Diff,
    Distances,
    Environment,
    Finding,
    Generation,
    Kind,
    Layer,
    LayerReport,
    ModelInfo,
    Module,
    OpResult,
    OpStatus,
    Quantisation,
    Results,
    Run,
    Sampling,
    Series,
    Setting,
    Severity,
    Site,
    Speed,
    Status,
    Verdict,
)
from harness.core.storage import (
    DAMAGE,
    RESULTS_FILE,
    from_json,
    load_results,
    save_json,
    save_results,
    save_text,
    to_json,
)
from harness.core.text import (
    code_of,
    counted,
    describe_wrong_values,
    first_few,
    first_sentence,
    fix_lines,
    last_line,
    printable,
)
from harness.core.validation import validated
from harness.core.verdict import ExitStatus, errors_first, exit_status, status_of, with_verdict
