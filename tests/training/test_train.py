"""Train for a few steps through the command line, then score with the bundle that results."""

import shutil

import numpy as np
import pytest

from batchage.backends.bundle import load_bundle, shipped_folder
from batchage.backends.select import choose_backend, load_scorer
from batchage.demo.composites import COMPOSITES
from batchage.hand.anatomy import REGIONS
from tests.support import batchage

torch = pytest.importorskip("torch", reason="needs the train extra")
pytest.importorskip("onnxscript", reason="needs the train extra")


@pytest.fixture
def dataset(tmp_path, scorer):
    (tmp_path / "data/images").mkdir(parents=True)
    labels, points = ["id,sex,bone_age_months,split"], ["id,point,x,y"]
    for n, composite in enumerate(COMPOSITES):
        shutil.copy(composite.path, tmp_path / f"data/images/{n}.png")
        labels.append(
            f"{n},{composite.sex},{composite.bone_age_months},{'val' if n > 3 else 'train'}"
        )
        found = scorer.assess([composite.film()], ["F"])[0].hand.points
        if n != 2:
            points += [f"{n},{name},{x},{y}" for name, (x, y) in zip(REGIONS, found, strict=True)]
    (tmp_path / "data/labels.csv").write_text("\n".join(labels))
    (tmp_path / "data/keypoints.csv").write_text("\n".join(points))
    return tmp_path / "data"


def test_train_export_and_score(dataset, tmp_path):
    output = tmp_path / "training"
    batchage(
        "train", "keypoints", dataset, "-o", output, "--teacher", shipped_folder(), "--steps", 1
    )
    assert "val MAE" in batchage("train", "stages", dataset, "-o", output, "--epochs", 2)
    bundle = load_bundle(output / "bundle")
    assert (bundle.manifest["name"], bundle.manifest["training_films"]) == ("local", 4)
    assert str(tmp_path.parent).encode() not in bundle.graph("stages").read_bytes()
    assert b"site-packages" not in bundle.graph("stages").read_bytes()
    scorer = load_scorer(bundle, choose_backend("cpu"))  # checks the graphs against torch's outputs
    assert scorer.assess([COMPOSITES[0].film()], ["F"])[0].hand.quality > 0.3


def test_bad_labels_are_named_before_training(dataset, tmp_path):
    with (dataset / "labels.csv").open("a") as labels:
        labels.write("\n99,F,100,train")
    output = batchage("train", "keypoints", dataset, "-o", tmp_path / "out", code=1)
    assert "row 8: id holds '99', which has no file" in output


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    from batchage.training.loop import fit

    def train(checkpoint, stop_at=None):
        torch.manual_seed(0)
        network = torch.nn.Linear(3, 1)

        def loss_at(step, rng):
            if step == stop_at:
                raise KeyboardInterrupt
            inputs = torch.tensor(rng.normal(size=(8, 3)), dtype=torch.float32)
            return (network(inputs)[:, 0] - inputs.sum(dim=1)).square().mean()

        settings = {"steps": 300, "learning_rate": 0.05, "seed": 0, "report_every": 300}
        fit(network, loss_at, checkpoint=checkpoint, report=str, **settings)
        return network.weight.detach()

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "broken", stop_at=250)
    resumed = train(tmp_path / "broken", stop_at=0)  # would stop, were it to start afresh
    assert torch.equal(resumed, train(tmp_path / "unbroken"))
    np.testing.assert_allclose(resumed, 1, atol=0.05)
