"""The mask of a photo's subject.

SAM outlines whatever it is pointed at, and cannot tell which thing matters. DINOv2 can, but only in coarse patches. So
SAM is pointed at DINOv2's subject in several ways, and the outline on which the two agree best is taken.
"""

import torch
import transformers
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d

from nbkit.data.embedder import GRID, Embedder
from nbkit.data.vision_models import SEGMENTATION_MODEL
from nbkit.loading.components import NO_REMOTE_CODE
from nbkit.loading.vision import loading, square_pixels

POINTS = 6
# A mask is doubtful below either of these. The first is its intersection over union with DINOv2's patches.
LEAST_AGREEMENT, LEAST_CONFIDENCE = 0.4, 0.4
# Or if it covers less of the image than this, or more of its top and sides than that.
LEAST_AREA, MOST_OF_EDGES = 0.01, 0.25


class DoubtfulMaskError(ValueError):
    """Its text says why, of the image."""


class Segmenter:
    """Both models stay on the CPU. Raises an Error if either cannot be had."""

    def __init__(self) -> None:
        with loading(SEGMENTATION_MODEL) as folder:
            self._model = transformers.Sam2Model.from_pretrained(folder, use_safetensors=True, **NO_REMOTE_CODE)
        self._embedder = Embedder()
        self.side: int = self._model.config.prompt_encoder_config.image_size

    @torch.no_grad()
    def mask(self, image: Image.Image) -> Image.Image:
        """A square that stands for the whole image, white on the subject. Raises a DoubtfulMaskError."""
        patches = self._embedder.subject(image).patches.float()
        # Without lone patches, which would stretch the box.
        inner = avg_pool2d(patches[None], 3, stride=1, padding=1)[0] > 0.5
        if not inner.any():
            raise DoubtfulMaskError("no subject stands out")
        logits, quality = self._outlines(image, inner)
        covered = adaptive_avg_pool2d((logits > 0).float(), GRID)
        agreement = torch.minimum(covered, patches).sum((1, 2)) / torch.maximum(covered, patches).sum((1, 2))
        # SAM's own estimate, lowered if the outline moves with the threshold.
        confidence = quality * (logits > 1).sum((1, 2)) / (logits > -1).sum((1, 2)).clamp(min=1)
        # Agreement counts twice, because SAM is surer of a part, such as a shirt, than of the whole.
        best, support = (agreement**2 * confidence).argmax(), agreement * confidence
        mask = logits[best] > 0
        if agreement[best] < LEAST_AGREEMENT or mask.float().mean() < LEAST_AREA:
            raise DoubtfulMaskError("no subject stands out")
        # A box cuts a background or a close-up short of the edges, so the surer outlines are asked too.
        rivals = logits[support >= support[best]] > 0
        if torch.cat([rivals[:, 0], rivals[..., 0], rivals[..., -1]], dim=1).float().mean(dim=1).max() > MOST_OF_EDGES:
            raise DoubtfulMaskError("it may be a background or a close-up")
        if confidence[best] < LEAST_CONFIDENCE:
            raise DoubtfulMaskError("the subject's outline is unclear")
        # A pixel wider, so that the subject's own edge is learned.
        return _without_holes(Image.fromarray(mask.numpy()).convert("L").filter(ImageFilter.MaxFilter(3)))

    def _outlines(self, image: Image.Image, patches: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits and the estimated quality of SAM's masks, for a box around the patches and for points on them."""
        centres = (patches.nonzero().flip(1) + 0.5) * (step := self.side / GRID)
        box = torch.cat([centres.amin(dim=0) - step / 2, centres.amax(dim=0) + step / 2])
        points = centres[((torch.arange(POINTS) + 0.5) / POINTS * len(centres)).long()]
        embeddings = self._model.get_image_embeddings(square_pixels([image], self.side))
        outputs = [
            self._model(image_embeddings=embeddings, multimask_output=True, **prompt)
            for prompt in ({"input_boxes": box.view(1, 1, 4)}, {"input_points": points.view(1, POINTS, 1, 2)})
        ]
        logits = torch.cat([output.pred_masks.flatten(0, 2) for output in outputs])
        return logits, torch.cat([output.iou_scores.flatten() for output in outputs])


def _without_holes(mask: Image.Image) -> Image.Image:
    """SAM often leaves out eyes and markings. Learning a little background costs less than losing those."""
    framed, outside = ImageOps.expand(mask, 1), 128
    ImageDraw.floodfill(framed, (0, 0), outside)
    return ImageOps.crop(framed, 1).point(lambda value: 0 if value == outside else 255)
