"""Breast classification and TriAug steps beside plain PyTorch loops over three networks."""

import copy
import shutil
from dataclasses import replace
from itertools import cycle

import torch
from PIL import ImageOps
from timing import BREAST, SCRIPT, Bench, Rows, beside, command, describe_step, seconds, step_seconds
from torch import Tensor, nn

from monai_apps import classify
from monai_apps.breast.model.classifier import BATCH_SIZE, LesionClassifier
from monai_apps.breast.model.encoders import EncodedBatch, resize_to_tensor
from monai_apps.breast.model.networks import TriAugNetwork
from monai_apps.breast.ood.scorers import FeatureBank
from monai_apps.breast.preprocessing.images import PreprocessedImage
from monai_apps.breast.readers.images import read_image

IMAGES, COHORT, BANK, PAPER_BATCH = 64, 2000, 100_000, 8


def classification(bench: Bench) -> Rows:
    """Files to `predictions.csv`."""

    def each(count: int, **options: object) -> str:
        total = seconds(lambda: classify(bench.images[:count], bench.out, **bench.options | options))
        return f"{1000 * total / count:.0f} ms"

    yield f"`classify`, each of {IMAGES} images", each(IMAGES)
    yield f"`classify` with `report`, each of {BATCH_SIZE}", each(BATCH_SIZE, report=True)
    classifier = LesionClassifier.load()
    for region, bank in classifier.banks.items():
        rows = torch.arange(BANK) % len(bank.labels)
        features = bank.features[rows] + 0.1 * torch.randn(BANK, bank.features.shape[1]).half()
        classifier.banks[region] = FeatureBank(features, bank.labels[rows])
    replace(classifier, cases=[str(row) for row in range(BANK)]).save(large := bench.out / "large.pt")
    yield f"`classify` with {BANK:,} images in the bank, each of {IMAGES}", each(IMAGES, model=large)
    yield "`monai-apps classify`, one image", command(SCRIPT, "classify", bench.images[0], *bench.flags)
    yield "The breast bundle's `inference` run, one image", bench.inference(BREAST, bench.images[0])
    others = sorted(bench.data.glob("us/BUS-UCLM/images/*"))
    spent = command(SCRIPT, "classify", *others, *bench.flags, repeats=1)
    yield f"`monai-apps classify`, BUS-UCLM's {len(others)} images", spent
    yield f"The `inference` run, {len(others)} images", bench.inference(BREAST, others[0].parent, repeats=1)


def recalibration(bench: Bench) -> Rows:
    """On mirrored images, as those that the model has seen would not count."""
    (folder := bench.out / "mirrored").mkdir()
    for path in bench.images[:IMAGES]:
        ImageOps.mirror(read_image(path)).save(folder / path.name)
    yield f"`monai-apps recalibrate`, {IMAGES} images", command(SCRIPT, "recalibrate", folder, *bench.flags)


def breast_cohort(bench: Bench) -> Rows:
    """BrEaST's images, over and over."""
    (folder := bench.out / "images").mkdir()
    for number, image in zip(range(COHORT), cycle(bench.images)):
        shutil.copy(image, folder / f"{number}.png")
    spent = command(SCRIPT, "classify", folder, "--report", "--masks", *bench.flags, repeats=1)
    yield f"`monai-apps classify --report --masks`, {COHORT:,} images", f"{spent}; {bench.largest_page()}"


def default_networks(bench: Bench) -> Rows:
    """Each of the three networks is the frozen backbone and a branch. A plain loop runs all of each."""
    classifier, device = LesionClassifier.load(compute=bench.compute), bench.compute.device
    preprocessed_images = [PreprocessedImage(read_image(path)) for path in bench.images[:BATCH_SIZE]]
    encoder, network = classifier.encoder, classifier.network
    plain = copy.deepcopy(encoder).to(device)

    def run_plain_branch(index: int) -> Tensor:
        with torch.no_grad(), _peer_precision(device):
            images = resize_to_tensor(
                [preprocessed.image for preprocessed in preprocessed_images], encoder.image_size
            )
            inputs = plain(images.to(device)).inputs["whole"]
        return network.run_branch(index, inputs.float())

    ours = seconds(lambda: classifier.run_branches(classifier.encode(preprocessed_images), "whole"))
    peer = seconds(lambda: [run_plain_branch(index) for index in range(3)])
    yield f"The three networks on {BATCH_SIZE} images", f"{ours:.3g} s; a plain loop, {beside(ours, peer)}"
    step, waiting = step_seconds(
        bench.trainer(BREAST, batch_size=BATCH_SIZE, steps_per_epoch=100, train_backbone=False)
    )
    yield f"A TriAug step of {BATCH_SIZE} images, whose features are cached", describe_step(step, waiting)


def paper_networks(bench: Bench) -> Rows:
    """Three ResNet-50s, which share nothing."""
    device = bench.compute.device
    trainer = bench.trainer(BREAST, "paper.yaml", batch_size=PAPER_BATCH, steps_per_epoch=4, pretrained=None)
    ours, waiting = step_seconds(trainer)
    plain = TriAugNetwork(5, 3, 20, backbone="resnet50.a1_in1k").to(device)
    optimizer = torch.optim.SGD(plain.parameters(), 1e-3, momentum=0.9)
    images, labels = (
        torch.randn(PAPER_BATCH, 1, 224, 224),
        torch.zeros(PAPER_BATCH, dtype=torch.long, device=device),
    )

    def plain_step() -> None:
        optimizer.zero_grad()
        for index in range(3):
            with _peer_precision(device):
                loss = nn.functional.cross_entropy(plain.run_branch(index, images.to(device)), labels)
            loss.backward()
        optimizer.step()

    yield f"A `paper.yaml` step of {PAPER_BATCH} images", describe_step(ours, waiting)
    yield "A plain step of those networks, on ready images", beside(ours, seconds(plain_step))
    classifier = replace(LesionClassifier.load(compute=bench.compute), network=trainer.network.network)
    ours = seconds(lambda: classifier.run_branches(EncodedBatch({"whole": images}), "whole"))
    with torch.no_grad(), _peer_precision(device):
        peer = seconds(lambda: plain.eval()(images.to(device)))
    yield f"Its three networks on {PAPER_BATCH} images", f"{ours:.3g} s; a plain loop, {beside(ours, peer)}"


def _peer_precision(device: torch.device) -> torch.autocast:
    """AMP on a GPU, and float32 on a CPU."""
    return torch.autocast(device.type, enabled=device.type == "cuda")
