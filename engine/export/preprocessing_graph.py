"""The evaluation transform as an ONNX graph, for `export --with-preprocessing`."""

import math
import re
from typing import Any

import numpy as np
from yacs.config import CfgNode

from vitkiln.data.build import build_eval_crop, build_input_format, eval_size
from vitkiln.data.sources.decode import Decoding

OPSET = 20
IR_VERSION = 9  # The lowest for that opset. torch writes 10, which older runtimes refuse.


# Each filter's `@weights` at a distance `@x` of at most 2. The cubic is Pillow's, with a = -0.5.
_LINEAR = "@slope = Sub(_f1, @x) @weights = Relu(@slope)"
_CUBIC = """
    @to_one = Sub(@x, _f1) @to_two = Sub(@x, _f2) @square = Mul(@x, @x)
    @steep = Mul(@x, _f1_5) @factor = Sub(@steep, _f2_5) @cubed = Mul(@factor, @square) @inner = Add(@cubed, _f1)
    @bowl = Mul(@to_two, @to_two) @lobe = Mul(@bowl, @to_one) @outer = Mul(@lobe, _minus_half)
    @is_near = Less(@x, _f1) @weights = Where(@is_near, @inner, @outer)"""
FILTERS = {"bicubic": _CUBIC, "bilinear": _LINEAR, "random": _LINEAR}


def settled_levels(decoding: Decoding) -> tuple[tuple[int, ...] | None, float | None]:
    """The background and the white level, if the run has settled on them."""
    background, white_level = decoding.background, decoding.white_level
    return None if isinstance(background, str) else background, None if isinstance(white_level, str) else white_level


def graph_text(config: CfgNode) -> str:
    """Decoding's levels, `paint_for_evaluation` and the prefetcher's normalisation, as a model in ONNX's text form.

    Sizes are [height, width]. It has no `Resize`, whose antialiasing OpenVINO ignores and TensorRT refuses.
    """
    crop, size, normalisation = build_eval_crop(config), eval_size(config), build_input_format(config).normalisation
    background, white_level = settled_levels(Decoding.from_config(config))
    mean, std = 255 * np.array(normalisation.mean), 255 * np.array(normalisation.std)
    integers = {"zero": 0, "one": 1, "two": 2, "three": 3, "four": 4, "size": size, "border": crop.border}
    integers |= {"scaled": math.floor(size / crop.pct)}
    floats = {"f1": 1, "f2": 2, "f1_5": 1.5, "f2_5": 2.5, "minus_half": -0.5, "half": 0.5, "white": 255}
    floats |= {"gain": 255 / (white_level or 255)}
    colours = {"mean": mean, "std": std, "fill": np.resize(mean.round(), 3) if crop.mode == "border" else np.zeros(3)}
    colours |= {"luma": np.array([0.299, 0.587, 0.114]), "ground": np.array(background or (0, 0, 0), float)}
    constants = [
        *(_constant(name, "int64", value, "1") for name, value in integers.items()),
        *(_constant(name, "float", float(value), "1") for name, value in floats.items()),
        *(_constant(name, "float", value, f"1, {len(value)}, 1, 1") for name, value in colours.items()),
        _constant("first_axes", "int64", [0, 1], "2"),
        _constant("places", "int64", range(size), f"{size}, 1"),
    ]

    to_levels = "_pixels = Identity(_floats)"
    if white_level:
        to_levels = "_gained = Mul(_floats, _gain) _rounded = Round(_gained) _pixels = Min(_rounded, _white)"
    elif background:
        to_levels = """
        _colours = Slice(_floats, _zero, _three, _one) _alpha = Slice(_floats, _three, _four, _one)
        _share = Div(_alpha, _white) _above = Sub(_colours, _ground) _shown = Mul(_above, _share)
        _laid = Add(_shown, _ground) _pixels = Round(_laid)"""
    resized_size = {
        "squash": "_exact = Expand(_scaled, _two)",
        "center": "_side = ReduceMin(_sides) _up = Mul(_sides, _scaled) _exact = Div(_up, _side)",
        "border": """_side = ReduceMax(_sides) _up = Mul(_sides, _scaled) _real_up = Cast <to = 1> (_up)
                     _real_side = Cast <to = 1> (_side) _real = Div(_real_up, _real_side) _nearest = Round(_real)
                     _exact = Cast <to = 7> (_nearest)""",
    }[crop.mode]
    to_grey = "_weighted = Mul(_frame, _luma) _sum = ReduceSum(_weighted, _one) _levels = Round(_sum)"
    kernel = FILTERS[config.DATA.INTERPOLATION]

    nodes = f"""
        _first = Squeeze(_zero) _step = Squeeze(_one)
        # Trim the border, but never all of the image.
        _whole = Shape <end = 2> (image)
        _short = ReduceMin(_whole) _spare = Sub(_short, _one) _most = Div(_spare, _two) _trim = Min(_border, _most)
        _starts = Expand(_trim, _two) _ends = Sub(_whole, _trim) _sides = Sub(_ends, _starts)
        _values = Cast <to = 1> (image) _trimmed = Slice(_values, _starts, _ends, _first_axes)
        _planes = Transpose <perm = [2, 0, 1]> (_trimmed) _floats = Unsqueeze(_planes, _zero)
        {to_levels}

        # Where the crop starts in the resized image. For a side that is too short, that is before its first pixel.
        {resized_size}
        _new = Max(_exact, _one)
        _over = Sub(_new, _size) _margin = Max(_over, _zero) _missing = Sub(_margin, _over)
        _real_margin = Cast <to = 1> (_margin) _centre = Mul(_real_margin, _half)
        _real_corner = {"Floor" if crop.rounds_down else "Round"}(_centre) _cut = Cast <to = 7> (_real_corner)
        _before = Div(_missing, _two) _corner = Sub(_cut, _before)

        # As in Pillow, resize the width and then the height, and keep whole levels after each.
        {_resampling("_rows_", "_zero", kernel)}
        {_resampling("_columns_", "_one", kernel)}
        _across = Transpose(_columns_matrix) _narrow = MatMul(_pixels, _across)
        _narrow_round = Round(_narrow) _narrow_low = Relu(_narrow_round) _narrow_levels = Min(_narrow_low, _white)
        _small = MatMul(_rows_matrix, _narrow_levels)
        _small_round = Round(_small) _small_low = Relu(_small_round) _small_levels = Min(_small_low, _white)
        _inside_across = Transpose(_columns_inside) _inside = And(_rows_inside, _inside_across)
        _frame = Where(_inside, _small_levels, _fill)

        {to_grey if config.DATA.IN_CHANS == 1 else "_levels = Identity(_frame)"}
        _centred = Sub(_levels, _mean) images = Div(_centred, _std)"""
    used = set(re.findall(r"\w+", nodes))  # onnxruntime warns of any other constant.
    return f"""
    <ir_version: {IR_VERSION}, opset_import: ["" : {OPSET}]>
    preprocessing (uint{16 if white_level else 8}[height, width, {4 if background else 3}] image)
        => (float[1, {len(mean)}, {size}, {size}] images) {{
        {" ".join(line for line in constants if line.split()[0] in used)}
        {nodes}
    }}"""


def _constant(name: str, kind: str, values: Any, shape: str) -> str:
    listed = ", ".join(map(str, np.ravel(values).tolist()))
    return f"_{name} = Constant <value = {kind}[{shape}] {{{listed}}}> ()"


def _resampling(prefix: str, axis: str, kernel: str) -> str:
    """The `matrix` that resizes and crops one axis, and which of its rows are `inside` the image.

    Distances between pixels' centres are found in integers, so that a runtime may compute the rest in 16 bits.
    """
    return f"""
        @old = Gather(_sides, {axis}) @new = Gather(_new, {axis}) @start = Gather(_corner, {axis})
        @wanted = Add(_places, @start) @above = Max(@wanted, _zero) @last = Sub(@new, _one) @target = Min(@above, @last)
        @inside = Equal(@wanted, @target)
        @count = Squeeze(@old) @source = Range(_first, @count, _step)
        @twice_source = Mul(@source, _two) @odd_source = Add(@twice_source, _one) @from = Mul(@odd_source, @new)
        @twice_target = Mul(@target, _two) @odd_target = Add(@twice_target, _one) @onto = Mul(@odd_target, @old)
        @gap = Sub(@from, @onto) @distance = Abs(@gap)
        @larger = Max(@old, @new) @unit = Mul(@larger, _two) @reach = Mul(@unit, _two) @near = Min(@distance, @reach)
        @real_near = Cast <to = 1> (@near) @real_unit = Cast <to = 1> (@unit) @x = Div(@real_near, @real_unit)
        {kernel}
        @total = ReduceSum(@weights, _one) @matrix = Div(@weights, @total)""".replace("@", prefix)
