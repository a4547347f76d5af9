"""torchvision, timm, MONAI, segmentation-models-pytorch and lightly."""

from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.libraries.base import Learner, Workload

_CHANNELS = (16, 32, 64, 128)  # a quarter of ResNet-18's; the stem keeps its 64
_CLASSES = 10


class Supervised(Learner):
    def training_step(self, batch: Any) -> Tensor:
        images, targets = batch
        loss = self.criterion(self.model(images), targets)
        self.log("loss", loss)
        return loss


class Detector(Learner):
    def training_step(self, batch: Any) -> Tensor:
        images, targets = batch
        losses = self.model(list(images), list(targets))
        self.log_dict(losses, batch_size=len(images))
        return sum(losses.values())


class Mixed(Supervised):
    def __init__(self, model: nn.Module, criterion: nn.Module, mixup: Any) -> None:
        super().__init__(model, criterion)
        self.mixup = mixup

    def training_step(self, batch: Any) -> Tensor:
        return super().training_step(self.mixup(*batch))


class Volumes(Learner):
    def training_step(self, batch: Any) -> dict[str, Tensor]:
        loss = self.criterion(self.model(batch["image"]), batch["label"])
        return {"loss": loss}


class SimCLR(Learner):
    def training_step(self, batch: Any) -> Tensor:
        (first, second), _, _ = batch
        loss = self.criterion(self.model(first), self.model(second))
        self.log("loss", loss)
        return loss


def faster_rcnn(count: int) -> Workload:
    from torchvision.models.detection.faster_rcnn import FasterRCNN, FastRCNNPredictor, TwoMLPHead

    backbone = _pyramid()
    model = FasterRCNN(
        backbone,
        min_size=128,
        max_size=160,
        box_head=TwoMLPHead(backbone.out_channels * 7 * 7, 128),
        box_predictor=FastRCNNPredictor(128, _CLASSES),
        rpn_pre_nms_top_n_train=200,
        rpn_post_nms_top_n_train=100,
        box_batch_size_per_image=32,
    )
    return Detector(model), _scenes(count)


def retinanet(count: int) -> Workload:
    from torchvision.models.detection import RetinaNet

    return Detector(RetinaNet(_pyramid(), _CLASSES, min_size=128, max_size=160)), _scenes(count)


def _pyramid() -> nn.Module:
    """A feature pyramid over a narrow MobileNetV2. Batch norm is frozen, as in torchvision's pretrained detectors."""
    from torchvision.models import mobilenet_v2
    from torchvision.models.detection.backbone_utils import BackboneWithFPN
    from torchvision.ops import FrozenBatchNorm2d

    layers = mobilenet_v2(width_mult=0.5, norm_layer=FrozenBatchNorm2d).features
    levels = {"3": "0", "6": "1", "13": "2", "17": "3"}
    return BackboneWithFPN(layers, levels, [layers[int(index)].out_channels for index in levels], 32)


def _scenes(count: int) -> Any:
    samples = []
    for index in range(count):
        boxes = 1 + index % 4
        corners = torch.rand(boxes, 2) * 64
        target = {
            "boxes": torch.cat([corners, corners + 24 + torch.rand(boxes, 2) * 32], dim=1),
            "labels": torch.randint(1, _CLASSES, (boxes,)),
        }
        samples.append((torch.rand(3, 128, 128 + 16 * (index % 3)), target))
    return tuple(zip(*samples, strict=True))


def resnet(count: int) -> Workload:
    import timm

    model = timm.create_model("resnet18", num_classes=_CLASSES, channels=_CHANNELS, zero_init_last=False)
    return Supervised(model, nn.CrossEntropyLoss()), _images(count, 64)


def vit_with_mixup(count: int) -> Workload:
    import timm
    from timm.data import Mixup
    from timm.loss import SoftTargetCrossEntropy

    model = timm.create_model("vit_tiny_patch16_224", num_classes=_CLASSES, img_size=96, embed_dim=96, depth=6)
    mixup = Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=_CLASSES)
    return Mixed(model, SoftTargetCrossEntropy(), mixup), _images(count, 96)


def _images(count: int, side: int) -> list[Tensor]:
    return [torch.randn(count, 3, side, side), torch.randint(_CLASSES, (count,))]


def unet_3d(count: int) -> Workload:
    from monai.data import MetaTensor, list_data_collate
    from monai.losses import DiceLoss
    from monai.networks.nets import UNet

    model = UNet(3, in_channels=1, out_channels=2, channels=(8, 16, 32, 64), strides=(2, 2, 2), num_res_units=2)
    shape = (1, 32, 32, 32)
    samples = [
        {"image": MetaTensor(torch.randn(shape)), "label": MetaTensor((torch.rand(shape) < 0.3).float())}
        for _ in range(count)
    ]
    return Volumes(model, DiceLoss(to_onehot_y=True, softmax=True)), list_data_collate(samples)


def unet_2d(count: int) -> Workload:
    import segmentation_models_pytorch as smp

    model = smp.Unet("mobilenet_v2", encoder_weights=None, decoder_channels=(64, 32, 32, 16, 16))
    batch = [torch.randn(count, 3, 64, 64), (torch.rand(count, 1, 64, 64) < 0.3).float()]
    return Supervised(model, smp.losses.DiceLoss("binary", from_logits=True)), batch


def simclr(count: int) -> Workload:
    from lightly.loss import NTXentLoss
    from lightly.models import ResNetGenerator
    from lightly.models.modules import SimCLRProjectionHead

    layers = list(ResNetGenerator("resnet-18", width=0.25).children())[:-1]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), SimCLRProjectionHead(128, 128, 64))
    (first, labels), (second, _) = _images(count, 32), _images(count, 32)
    return SimCLR(model, NTXentLoss()), [[first, second], labels, [f"{index}.png" for index in range(count)]]
