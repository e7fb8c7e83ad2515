"""A LiteRT file as a header for C and C++, with all that firmware must know of it."""

import re
import string
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from . import micro, tflite_file

# Without the question mark, which can start a trigraph.
_AS_THEY_ARE = frozenset(
    (string.ascii_letters + string.digits + " !#$%&'()+,-.:;<=>@[]^_{|}~").encode()
)


def _text(text: str) -> str:
    """A literal of the text's UTF-8. Octal escapes end after three digits, where hexadecimal ones would run on."""
    encoded = text.encode(errors="replace")
    return (
        '"'
        + "".join(chr(byte) if byte in _AS_THEY_ARE else f"\\{byte:03o}" for byte in encoded)
        + '"'
    )


def _number(value: float) -> str:
    text = f"{value!r}f" if isinstance(value, float) else str(value)
    return f"({text})" if value < 0 else text


def _array(declaration: str, rows: Iterable[str]) -> list[str]:
    return [f"{declaration} = {{", *(f"    {row}," for row in rows), "};"]


def prefix_for(path: Path) -> str:
    """The start of every name in the header, so that firmware can hold several models."""
    name = re.sub(r"[^a-z0-9]+", "_", path.stem.lower()).strip("_")
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")


def header_text(
    path: Path, name: str, labels: Sequence[str], given: Mapping, arena_bytes: int | None
) -> str:
    """`path` is the .tflite file, and `given` the preprocessing that it leaves to its caller."""
    content, file, operators = (
        path.read_bytes(),
        tflite_file.Runtime(path),
        micro.operators_in(path),
    )
    upper, (channels, height, width) = name.upper(), given["input_size"]
    numbers = {
        "BYTES": len(content),
        "ARENA_BYTES": arena_bytes,
        "OPERATORS": len(operators),
        "LABELS": len(labels),
    }
    numbers |= {"HEIGHT": height, "WIDTH": width, "CHANNELS": channels}
    numbers["INPUT_SCALE"], numbers["INPUT_ZERO_POINT"] = file.input["quantization"]
    for index, output in enumerate(file.outputs):
        role = output["name"].upper()
        numbers |= {f"{role}_INDEX": index, f"{role}_SIZE": int(output["shape"].prod())}
        if output["quantization"][0]:
            numbers[f"{role}_SCALE"], numbers[f"{role}_ZERO_POINT"] = output["quantization"]
    mean, std = (", ".join(_number(float(one)) for one in given[key]) for key in ("mean", "std"))
    rows = (",".join(map(str, content[start : start + 24])) for start in range(0, len(content), 24))
    lines = [
        f"/* A model for {micro.NAME}, written by timm-hybrids. Include it in one source file. */",
        f"#ifndef {upper}_MODEL_H_\n#define {upper}_MODEL_H_\n\n#include <stdalign.h>\n#include <stdint.h>\n",
        *(
            f"#define {upper}_{key} {_number(value)}"
            for key, value in numbers.items()
            if value is not None
        ),
        f"\n#define {upper}_ADD_OPERATORS(resolver) do {{ \\",
        *(f"    (resolver).{micro.method_for(operator)}(); \\" for operator in operators),
        "} while (0)\n",
        "/* The input is height x width x channels, of RGB or grey. This makes one of its bytes of a pixel's value. */",
        f"static inline int8_t {name}_input(float pixel, int channel) {{",
        f"    static const float mean[] = {{{mean}}}, std[] = {{{std}}};",
        f"    float x = (pixel / {_number(float(given['divisor']))} - mean[channel]) / std[channel];",
        f"    float level = x / {upper}_INPUT_SCALE + {upper}_INPUT_ZERO_POINT + 128.5f;",
        "    return (int8_t)(level < 0 ? -128 : level > 255 ? 127 : (int)level - 128);",
        "}\n",
        *(
            _array(f"static const char *const {name}_labels[]", map(_text, labels))
            if labels
            else ()
        ),
        *_array(f"\nalignas(16) static const unsigned char {name}_tflite[]", rows),
        "\n#endif\n",
    ]
    return "\n".join(lines)
