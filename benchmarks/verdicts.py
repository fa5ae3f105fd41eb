"""Reports checks that run in other processes."""

import concurrent.futures
import traceback


def count_wrong(labels):
    """Prints each future's verdict after its label, as it comes. A check that raises is wrong."""
    wrong = 0
    for future in concurrent.futures.as_completed(labels):
        failure = future.exception()
        is_right, words = (False, "".join(traceback.format_exception(failure))) if failure else future.result()
        print(f"{labels[future]}{'right' if is_right else 'WRONG'}: {words}", flush=True)
        wrong += not is_right
    return wrong
