"""Where outputs go. Whatever could not be written, or would destroy something, is refused before any work."""

import os
import re
import sys
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from stat import S_ISREG
from typing import IO, Any

from gpu_iforest import extras
from gpu_iforest.errors import InputError
from gpu_iforest.forest.record import starts_like_model
from gpu_iforest.options import ScoreOptions
from gpu_iforest.pipeline.inputs import Inputs
from gpu_iforest.tables import STANDARD_STREAM, result_name
from gpu_iforest.tables.formats import FileKind, check_result_name, file_kind, is_table_name, unpacked_name
from gpu_iforest.tables.names import fold


def is_folder(output: str) -> bool:
    return output != STANDARD_STREAM and (output.endswith(("/", os.sep)) or Path(output).is_dir())


def is_device(output: str) -> bool:
    """Whether an output is standard output, a pipe or the like, and so has no folder of its own."""
    path = Path(output)
    return output == STANDARD_STREAM or (path.exists() and not path.is_file() and not path.is_dir())


def checked_outputs(inputs: Inputs, options: ScoreOptions, model: str | None, unused: bool) -> dict[str, str]:
    """Each input's output. One that is `unused`, as the caller keeps the rows, needs no check."""
    output, report, state, apart = options.output, options.report, options.state, is_folder(options.output)
    if apart:
        places = _in_folder(inputs, output, bool(state))
        own = [places[name] for name in (*inputs.names, *inputs.faults)]
    else:
        places, own = dict.fromkeys(inputs.given, output), [] if unused else [output]
    tables = [*own, *filter(None, (options.events, options.sensors, options.incidents))]
    refuse_overwriting(filter(None, [*tables, report]), filter(None, [*inputs.paths, state]), model)
    if report is not None:
        extras.require_report()
        if not report.lower().endswith((".html", ".htm")):
            raise InputError(f"--report names the page to write, such as report.html; got {report}")
    if options.resume and (output == STANDARD_STREAM or inputs.frames):
        raise InputError("--resume needs files as inputs, and a file or a folder as the output; give -o")
    if apart:
        for folder in {Path(output), *(Path(place).parent for place in own)}:
            folder.mkdir(parents=True, exist_ok=True)
    for table in tables:
        check_result_name(table)
    for path in (*tables, *filter(None, (report, state))):
        require_place(path)
    return places


def _in_folder(inputs: Inputs, folder: str, keeps: bool) -> dict[str, str]:
    """Inputs of one name, such as DATE/data.csv, keep the folders that tell them apart.

    If the `folder` `keeps` every run's scores, a name that is taken gives way to NAME.2.csv and so on.
    """
    frames = enumerate(inputs.frames, 1)
    names = {name: Path(f"frame-{at}.csv" if len(inputs.frames) > 1 else "frame.csv") for at, name in frames}
    names |= {path: Path(result_name(path)) for path in inputs.paths}
    namesakes, places = dict[str, list[str]](), dict[str, str]()
    for path in inputs.paths:  # Names of another case are one file on some disks.
        namesakes.setdefault(fold(str(names[path])), []).append(path)
    for paths in (paths for paths in namesakes.values() if paths[1:]):
        shared = os.path.commonpath([Path(path).absolute().parent for path in paths])
        for path in paths:
            names[path] = Path(os.path.relpath(Path(path).absolute().parent, shared), names[path].name)
    for path, name in names.items():
        numbers = count(2)
        while keeps and (fold(str(names[path])) in places or os.path.lexists(Path(folder, names[path]))):
            names[path] = marked(name, next(numbers))
        if (other := places.setdefault(fold(str(names[path])), path)) != path or ".." in name.parts:
            raise InputError(
                f"{other} and {path} would both be written to {Path(folder, name)}; "
                "rename one, or score them into different folders"
            )
    return {path: str(Path(folder, name)) for path, name in names.items()}


def marked(path: Path, mark: object) -> Path:
    """NAME.MARK.csv.gz, for NAME.csv.gz."""
    stem = unpacked_name(path).stem
    return path.with_name(f"{stem}.{mark}{path.name.removeprefix(stem)}")


def receipt_path(output: Path) -> Path:
    return output.parent / ".gpu-iforest" / output.name


def _identity(path: str, stream: IO[Any]) -> Hashable:
    """What is equal for all names of one file. None for a device or a pipe, which holds nothing to lose."""
    with suppress(OSError, ValueError, AttributeError):
        status = os.fstat(stream.fileno()) if path == STANDARD_STREAM else Path(path).stat()
        return (status.st_dev, status.st_ino) if S_ISREG(status.st_mode) else None
    return None if path == STANDARD_STREAM else os.path.realpath(path)


def refuse_overwriting(
    outputs: Iterable[str], inputs: Iterable[str], model: str | None = None, of_model: bool = False
) -> None:
    """The guard for every kind of output. Only one `of_model` may replace a model.

    None may be an input, the `model` or another output, under any of its names. Nor may it replace
    readings that are no input, as `-o *.csv` or `score model.npz feb/ -o jan/` would.
    """
    taken = {_identity(path, sys.stdin): f"the input {path}" for path in inputs}
    if model is not None:
        taken[_identity(model, sys.stdin)] = f"the model {model}"
    for path in outputs:
        identity = _identity(path, sys.stdout)
        if identity is not None and identity in taken:
            raise InputError(f"writing {path} would replace {taken[identity]}; choose another name")
        taken[identity] = f"the output {path}"
        if path != STANDARD_STREAM and Path(path).is_file() and (loss := _loss(Path(path), of_model)):
            raise InputError(f"writing {path} would replace {loss}; choose another name, or delete it first")


def _loss(file: Path, of_model: bool) -> str | None:
    """What would be lost with a file, unless it is an earlier output or holds no number."""
    if starts_like_model(file):
        return None if of_model else "a model"
    with file.open("rb") as opened:
        is_page = re.match(rb"(?i)\s*<(!doctype )?html", opened.read(99))
    if is_page or file.suffix.lower() == ".onnx":
        return None
    held = file_kind(file)
    if held is FileKind.DAMAGED and not receipt_path(file).exists():
        return "a damaged file, which may hold readings"
    return "readings or other data, and not an earlier result" if held is FileKind.READINGS else None


def require_place(path: str) -> None:
    """Refuse now a file that could not be written after the work."""
    if is_folder(path):
        raise InputError(f"{path} is a folder; give the name of a file")
    if path != STANDARD_STREAM and not Path(path).parent.is_dir():
        raise InputError(f"can't write {path}: there is no folder {Path(path).parent}")


def check_model_path(path: str, inputs: Sequence[str], flag: str = "-o") -> None:
    """Refuse a name under which a model would mislead, or would replace some other kind of file."""
    require_place(path)
    file, refusal = Path(path), f"{flag} names the model file, such as model.npz"
    if path == STANDARD_STREAM or is_table_name(file):
        raise InputError(f"{refusal}, and {path} is a name for a table")
    if file.suffix.lower() == ".onnx":
        raise InputError(f"{refusal}; the command export makes ONNX of that")
    # As in `fit -o *.log`, where the first table would be taken for the model's name.
    if file.suffix != ".npz" and file.is_file() and file.stat().st_size and not starts_like_model(file):
        raise InputError(f"{refusal}, and {path} holds something else")
    refuse_overwriting([path], inputs, of_model=True)
