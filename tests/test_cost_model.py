"""The learned cost model: what ships, what it learns, and its file."""

import json
import pathlib
import sys
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
from programs import HOPPER
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule import _ffi_api

import tvm_dsm
from tvm_dsm.cost import MultimodalModel, storage
from tvm_dsm.cost.modalities import of_choice, of_pixels, of_task
from tvm_dsm.cost.model import PRETRAINED, first_surrogate, pretrained_prior
from tvm_dsm.cost.prior import Guesser, Prior
from tvm_dsm.cost.surrogate import Surrogate
from tvm_dsm.errors import FormatError, OptionError
from tvm_dsm.meta_schedule_rules import FuseChain
from tvm_dsm.runtime.target import parse_target
from tvm_dsm.search.family import Options
from tvm_dsm.space.choice import apply
from tvm_dsm.space.task import Task, announce

sys.path.append(str(pathlib.Path(__file__).parents[1] / "training"))
import measurements
import pretrain


def chain_space(hidden=512):
    return FuseChain().family(tvm_dsm.workloads.ffn(128, 256, hidden), parse_target(HOPPER), Options()).space


@pytest.fixture(scope="module")
def tables():
    return list(measurements.read().values())


def test_the_shipped_model_is_not_stale(tables):
    current = pretrain.fingerprint(pretrain.training_set(tables))
    assert storage.read(PRETRAINED)[1]["fingerprint"] == current, "Run training/pretrain.py: see docs/search.md."


def test_a_changed_knob_or_estimate_makes_it_stale(tables, monkeypatch):
    table = next(each for each in tables if each.name.op == "SpMM" and each.name.device == "gpu")
    prints = [pretrain.fingerprint([table])]
    monkeypatch.setattr("tvm_dsm.sparse.gpu.cost._LOAD_US", 0.6)
    prints.append(pretrain.fingerprint([table]))
    monkeypatch.setitem(table.space.sketches["csr"], "threads", (32, 64))
    assert len({*prints, pretrain.fingerprint([table])}) == 3


def test_the_model_and_its_measurements_stay_under_2_mb():
    assert max(PRETRAINED.stat().st_size, measurements.FILE.stat().st_size) < 2e6


def test_it_ranks_matrices_that_it_was_not_trained_on_better_than_the_estimates(tables):
    unseen = [each for each in tables if str(each.name).startswith("gpu SpMM") and "~" not in each.name.case]

    def agreement(prior):
        pairs = ((Guesser(prior, t.space)(list(t.times_us)), list(t.times_us.values())) for t in unseen)
        return np.mean([scipy.stats.spearmanr(*pair).statistic for pair in pairs])

    assert agreement(pretrained_prior()) > agreement(Prior()) + 0.1


def test_the_encoder_ranks_unseen_matrices_on_its_own_and_heeds_their_images(tables):
    encoder, gains = pretrained_prior().stages[0].encoder, []
    for table in (each for each in tables if str(each.name).startswith("gpu SpMM") and "~" not in each.name.case):
        around, times = table.space.surroundings(), list(table.times_us.values())
        rows = [of_choice(choice, table.space.estimate(choice)) for choice in table.times_us]
        common, logs = of_task(around, pretrained_prior().embedding), np.log([row["program.us"] for row in rows])
        correction = encoder.predict(rows, common | of_pixels(around))
        assert not np.allclose(correction, encoder.predict(rows, common))
        gains.append(np.subtract(*(scipy.stats.spearmanr(x, times).statistic for x in (logs + correction, logs))))
    assert np.mean(gains) > 0.1


def test_a_saved_model_keeps_its_encoder_and_its_policies(tables, tmp_path):
    MultimodalModel().save(tmp_path / "model")
    table = next(each for each in tables if each.name.op == "SpMM")
    saved, shipped = (Surrogate(table.space, x) for x in (storage.read(tmp_path / "model")[0], pretrained_prior()))
    assert saved.guess(list(table.times_us)) == pytest.approx(shipped.guess(list(table.times_us)))
    np.testing.assert_equal(saved.policy.weights, shipped.policy.weights)


def test_for_a_newer_space_it_falls_back_to_the_estimates():
    space = chain_space()
    choices = space.starts()[::40]
    estimates = np.log([space.estimate(choice).time_us for choice in choices])
    assert not np.allclose(first_surrogate(None, space).guess(choices), estimates)
    space.version = "later"
    assert first_surrogate(None, space).guess(choices) == pytest.approx(estimates)


def test_a_knob_that_it_has_not_seen_changes_nothing():
    space = chain_space()
    choice = space.starts()[0]
    known, extended = first_surrogate(None, space).guess([choice, choice.but({"colour": 3})])
    assert known == extended


def test_it_learns_online_and_its_file_keeps_that(tmp_path):
    space, mod = chain_space(), tvm_dsm.workloads.ffn(128, 256, 512)
    schedules = [
        apply(space, choice, Schedule(tvm_dsm.workloads.ffn(128, 256, 512))) for choice in space.starts()[::150]
    ]
    candidates, task = [ms.MeasureCandidate(sch, []) for sch in schedules], Task(space)
    context = _ffi_api.TuneContext(mod, parse_target(HOPPER), None, None, "main", 1, 1, print)
    announce(context.__chandle__(), task)
    model, loaded, times = (
        MultimodalModel(),
        MultimodalModel(pretrained=False),
        np.linspace(6e-6, 5e-6, len(candidates)),
    )
    model.update(context, candidates, [ms.runner.RunnerResult([float(each)], None) for each in times])
    model.save(tmp_path / "model")
    loaded.load(tmp_path / "model")
    assert 1e-6 / model.predict(context, candidates) == pytest.approx(times, rel=0.05)
    assert loaded.predict(context, candidates) == pytest.approx(model.predict(context, candidates))


def test_fine_tuning_carries_over_to_another_task():
    def dislike_of_clusters(model, space):
        guesses = first_surrogate(model, space).guess(space.starts())
        return np.polyfit(np.log([space.plan(choice).cluster for choice in space.starts()]), guesses, 1)[0]

    space, other, model = chain_space(), chain_space(768), MultimodalModel()
    times = {choice: space.estimate(choice).time_us * space.plan(choice).cluster ** 0.5 for choice in space.starts()}
    model.fine_tune([SimpleNamespace(tasks=[SimpleNamespace(_measured=(space, times))])])
    assert dislike_of_clusters(model, other) > dislike_of_clusters(None, other) + 0.25


@pytest.mark.parametrize("results", [[], [3], None, "folder"])
def test_fine_tuning_on_no_records_is_refused(results):
    with pytest.raises(OptionError, match="fine_tune"):
        MultimodalModel().fine_tune(results)


def rewritten(path, **changes):
    with zipfile.ZipFile(PRETRAINED) as source, zipfile.ZipFile(path, "w") as copy:
        copy.writestr("manifest.json", json.dumps(json.loads(source.read("manifest.json")) | changes))
        for name in (each for each in source.namelist() if each.endswith(".ubj")):
            copy.writestr(name, changes.get("trees", source.read(name)))


DAMAGE = {
    "missing": (lambda path: None, "Cannot read"),
    "empty": (lambda path: path.write_bytes(b""), "not a whole"),
    "cut short": (lambda path: path.write_bytes(PRETRAINED.read_bytes()[:50_000]), "not a whole"),
    "later": (lambda path: rewritten(path, format=99), "Upgrade"),
    "no trees": (lambda path: rewritten(path, trees="{broken"), "not a whole"),
    "other features": (lambda path: rewritten(path, stages=[{"features": ["a"], "spaces": []}]), "not a whole"),
    "bad encoder": (lambda path: rewritten(path, stages=[{"encoder": [["a"], {"mean": [0]}]}]), "not a whole"),
    "bad policy": (lambda path: rewritten(path, policies={"chain1 gpu": [[], [["x"]]]}), "not a whole"),
    "bad trials": (lambda path: rewritten(path, choices={"task": [1]}), "damaged trials"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_file_is_refused(kind, tmp_path):
    spoil, message = DAMAGE[kind]
    spoil(tmp_path / "model")
    with pytest.raises(FormatError, match=message):
        MultimodalModel().load(tmp_path / "model")
