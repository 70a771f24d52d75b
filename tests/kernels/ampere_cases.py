"""Made-up work for the sm_80 kernels, in numbers that leave nothing to rounding."""

import random

import torch

from sparsify.errors import Refusal
from sparsify.ir.activations import Activation
from sparsify.ir.epilogues import Epilogue, Step
from sparsify.ir.hardware import held_to
from sparsify.ir.layer import Geometry, Layer, Target
from sparsify.ir.quantisation import Formats, Quantisation, dtype_of
from sparsify.ir.regions import Constants, ConvChain, ConvEpilogue, LoneLayer, TensorType
from sparsify.kernels.cuda import sm80
from sparsify.kernels.layouts import NHWC, poisoned_allocations
from tests.kernels import int8_cases
from tests.kernels.ampere_emulator import on_gpu_or_emulated
from tests.kernels.harness import GPU_OR_INTERPRETER as DEVICE
from tests.kernels.harness import HAS_GPU
from tests.kernels.hopper_cases import max_pool

FORMS = ("alone", "residual", "shortcut", "adds", "pools", "both")
MASKS = ("2:4", "conflicts", "gaps", "crowded")


def target_for(capability):
    """This GPU held to that card, if there is one."""
    if not HAS_GPU:
        return Target.example(capability)
    with held_to(capability):
        return Target.of(DEVICE)


def make_mask(kind, shape):
    filters, channels, *taps = shape
    if kind == "dense":
        return torch.ones(shape, dtype=torch.bool)
    if kind == "crowded":
        return torch.rand(shape) < 0.3
    ranks = torch.rand(filters, -(-channels // 4), 4, *taps).argsort(2)
    mask = (ranks < 2).flatten(1, 2)[:, :channels]
    if kind != "2:4":
        mask |= torch.rand(shape) < 0.002
    if kind == "gaps":
        kept = torch.rand(-(-filters // 64), -(-channels // 64), *taps) < 0.5
        mask &= kept.repeat_interleave(64, 0).repeat_interleave(64, 1)[:filters, :channels]
    return mask


def make_layer(geometry, size, target, mask, forms, **fields):
    """`forms` is a floating dtype, or an 8-bit layer's `Formats`."""
    if isinstance(forms, Formats):
        return int8_cases.int8_layer(geometry, size, target, DEVICE, forms, mask, **fields)
    weight = ((torch.randint(0, 2, mask.shape) * 2 - 1) * mask).to(DEVICE, forms)
    bias = torch.randint(-3, 4, mask.shape[:1]).to(DEVICE, torch.float32)
    layer = Layer(geometry, size, forms, target, has_bias=True, **fields)
    return layer, Constants([(weight.contiguous(memory_format=torch.channels_last), bias)])


class Case:
    """`forms` are those of the input, the output, and the addend. The first says if it is INT8."""

    def __init__(self, geometry, size, mask, form="alone", forms=(torch.float16,) * 3, **options):
        self.family = sm80.PATCH if mask == "dense" else sm80.TWO_FOUR
        target = options.get("target") or target_for(80)
        (first, output, addend), is_int8 = forms, isinstance(forms[0], Quantisation)
        adds, has_residual = form == "adds", form in ("residual", "shortcut", "both")
        summed = {"shortcut": torch.float32}.get(form, addend) if has_residual else None
        floating = next((own for own in forms if isinstance(own, torch.dtype)), torch.float16)
        layer, self.constants = make_layer(
            geometry,
            size,
            target,
            make_mask(mask, geometry.weight_shape),
            Formats(first, floating if adds else output, summed) if is_int8 else first,
            activation=options.get("activation", Activation("relu")),
            has_residual=has_residual,
        )
        self.kernel, self.region = self.family.kernel(), LoneLayer.of(layer)
        x, *others = self.region.inputs
        if form == "shortcut":
            (batch, filters, *image), stride = layer.output_shape, options.get("stride", (1, 1))
            geometry = Geometry(options.get("channels", 72), filters, stride=stride)
            size = batch, *(n * step - step // 2 for n, step in zip(image, stride, strict=True))
            own = Formats(addend, torch.float32) if is_int8 else first
            mask = make_mask(mask, geometry.weight_shape)
            shortcut, more = make_layer(geometry, size, target, mask, own)
            inputs = x, TensorType(shortcut.input_shape, shortcut.in_dtype)
            self.region = ConvChain(inputs, target, None, layer, shortcut, None)
            weights, scales = (
                (self.constants.weights + more.weights),
                [*self.constants.scales, *more.scales],
            )
            self.kernel, self.constants = self.family.stacked(), Constants(weights, scales=scales)
        elif adds:
            bytes_in, bytes_out = (
                own if isinstance(own, Quantisation) else None for own in (addend, output)
            )
            epilogue = Epilogue(dtype_of(output), (Step("add"),), addend=bytes_in, output=bytes_out)
            inputs = x, TensorType(layer.output_shape, dtype_of(addend))
            self.kernel = self.family.finished()
            self.region = ConvEpilogue(inputs, target, layer, epilogue)
            factors = torch.randint(-2, 3, (1, geometry.out_channels)).to(DEVICE, torch.float32)
            self.constants = self.constants._replace(vectors=factors)
        elif form in ("pools", "both"):
            epilogue = Epilogue(layer.out_dtype, (), max_pool(2), form == "both")
            self.kernel = self.family.finished()
            self.region = ConvEpilogue((x, *others), target, layer, epilogue)

    def configs(self):
        return self.kernel.configs(self.region, [own != 0 for own, _ in self.constants.weights])

    def tile(self, *numbers):
        return self.kernel.validate(self.region, self.family.tile_type(*numbers).to_dict())

    def inputs(self):
        return [
            NHWC.convert(
                torch.randint(-2, 3, x.shape).to(DEVICE, x.dtype)
                if x.dtype.is_floating_point
                else int8_cases.draw(x.shape, x.dtype, DEVICE)
            )
            for x in self.region.inputs
        ]

    def run(self, tile, inputs, out=None):
        with on_gpu_or_emulated(), poisoned_allocations():
            return self.kernel.run(self.kernel.pack(self.region, tile, self.constants), inputs, out)

    def assert_exact(self, tile):
        """Where it may, the result goes into a range of a wider tensor, whose rest must stay."""
        inputs = self.inputs()
        batch, filters, *image = self.region.output_shapes(*[x.shape for x in inputs])[0]
        whole = NHWC.empty((batch, filters + 48, *image), inputs[0], self.region.out_dtype).fill_(7)
        results = self.run(tile, inputs, None if filters % 16 else whole[:, 16:-32])
        int8_cases.assert_exact(self.region, self.constants, inputs, results)
        assert (whole[:, :16] == 7).all() and (whole[:, -32:] == 7).all()


def random_case(seed):
    """Any geometry, form and formats, with any tile that fits."""
    torch.manual_seed(seed)
    pick = random.Random(seed).choice

    def pair(*options):
        return pick(options), pick(options)

    while True:
        widths = pair(16, 19, 64, 72, 131, 272)
        window = pair(1, 2, 3, 3, 5), pair(1, 1, 2, 3), pair(0, 1, 2) + pair(0, 1), pair(1, 1, 2, 9)
        geometry = pick([Geometry(*widths), *[Geometry(*widths, *window)] * 2])
        size, form = (pick([1, 2, 5]), *pair(1, 3, 7, 12, 21)), pick(FORMS)
        if min(geometry.output_size(*size[1:])) < (2 if form in ("pools", "both") else 1):
            continue
        element = pick([torch.float16, torch.bfloat16])
        forms = [pick([*int8_cases.QUANTISATIONS, element]) for _ in range(3)]
        if pick([True, False]) or forms[0] == element:
            forms = [element, *(forms[1:] if form == "adds" else [element] * 2)]
        elif form == "shortcut":
            forms[2] = pick(int8_cases.QUANTISATIONS)
        options = {
            "stride": pair(1, 2),
            "channels": pick([19, 200]),
            "target": target_for(pick([80, 86])),
        }
        case = Case(geometry, size, pick(["dense", "dense", *MASKS]), form, forms, **options)
        for _ in range(30):
            warps = pick([1, 2, 4]), pick([1, 2, 4]), pick([1, 1, 2, 4])
            rest = pick([1, 2, 4]), pick([1, 2]), pick([1, 3, 7, 16]), pick([True, False])
            try:
                return case, case.tile(pick([2, 4]), pick([1, 2, 4, 7, 8]), *warps, *rest)
            except Refusal:
                continue
