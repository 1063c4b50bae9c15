"""A model that is already an ONNX file, as Optimum and sentence-transformers export them."""

import shutil
from pathlib import Path, PurePosixPath

import onnx

from llama_index_crag.encoder.files import fetch
from llama_index_crag.encoder.graph import ALIGNMENT, WEIGHTS
from llama_index_crag.encoder.spec import ModelSpec


def adopt(spec: ModelSpec, name: str, folder: Path) -> list[Path]:
    """Copy the graph into a folder, with its external data gathered in one file. Returns the files read."""
    sources = [fetch(spec, name)]
    try:
        model = onnx.load(sources[0], load_external_data=False)
    except Exception as error:  # Protobuf's own.
        raise ValueError(f"{name} is not an ONNX file; it may be a Git LFS pointer") from error
    constants = (attribute.t for node in model.graph.node for attribute in node.attribute)
    starts: dict[str, int] = {}
    with (folder / WEIGHTS).open("wb") as weights:
        for tensor in (*model.graph.initializer, *constants):
            place = {entry.key: entry.value for entry in tensor.external_data}
            if not place:
                continue
            if (location := place["location"]) not in starts:
                if Path(location).anchor or ".." in Path(location).parts:
                    raise ValueError(f"{name} names data outside its folder")
                sources.append(fetch(spec, str(PurePosixPath(name).parent / location)))
                weights.write(bytes(-weights.tell() % ALIGNMENT))
                starts[location] = weights.tell()
                with sources[-1].open("rb") as data:
                    shutil.copyfileobj(data, weights)
            place |= {"location": WEIGHTS, "offset": str(starts[location] + int(place.get("offset", 0)))}
            del tensor.external_data[:]
            for key, value in place.items():
                tensor.external_data.add(key=key, value=value)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return sources
