import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

from fmc_utils.utils.process_state import suppress_stdout, suppress_warnings


def test_overlapping_threads_restore_stdout_and_warning_filters():
    def run_suppressed(index):
        with suppress_stdout(), suppress_warnings(UserWarning):
            time.sleep(0.01 * (index + 1))  # the first thread to enter is the first to exit

    stdout = sys.stdout
    filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(run_suppressed, range(4)))
    assert sys.stdout is stdout
    assert warnings.filters == filters
