"""Fits the analytical model's rates to measured plans, and prints them. It needs no GPU.

    python training/fit_rates.py

It also reports how much slower than the fastest measured plan the model's favourite is, for each chain.
"""

import dataclasses

import measurements
import numpy as np
import scipy.optimize

from tvm_dsm.dense.cost import Rates, predict_us

PULL_TO_CURRENT = 0.1  # keeps a rate that the data says little about where it is


def read():
    """For each chain: its size, its plans, and their times."""
    for name, table in measurements.read().items():
        if (name.device, name.op) == ("gpu", "chain"):
            plans = list(map(table.space.plan, table.times_us))
            yield name.case, table.space.size, plans, np.array(list(table.times_us.values()))


def main():
    chains, current = list(read()), np.log(dataclasses.astuple(Rates()))

    def errors(logs):
        rates = Rates(*map(float, np.exp(logs)))
        return [np.log([predict_us(size, plan, rates) for plan in plans] / times) for _, size, plans, times in chains]

    def residuals(logs):
        # The order within a chain matters more than its level, and each chain counts alike.
        parts = [(error - 0.7 * error.mean()) * (100 / len(error)) ** 0.5 for error in errors(logs)]
        return np.concatenate([*parts, PULL_TO_CURRENT * (logs - current)])

    fitted = scipy.optimize.least_squares(residuals, current, loss="soft_l1", f_scale=0.05, max_nfev=25).x
    for field, value in zip(dataclasses.fields(Rates), np.exp(fitted), strict=True):
        print(f"    {field.name}: float = {value:.3g}")
    for (name, _, _, times), error in zip(chains, errors(fitted), strict=True):
        favourite = times[np.argmin(error + np.log(times))] / times.min()
        print(f"{name:20} {len(times)} plans  bias {error.mean():+.2f}  spread {error.std():.2f}  pick {favourite:.2f}")


if __name__ == "__main__":
    main()
