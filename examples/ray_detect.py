"""Detects objects in many pictures, on every machine of a Ray cluster.

    python examples/ray_detect.py PICTURES OUT [--model M]

It joins a running cluster, each of whose machines has the packages `foveate` and `ray[data]`.
PICTURES and OUT are folders that every machine can reach, or addresses such as s3://bucket/folder. OUT gets
Parquet files with a row for each picture: `path`, `width`, `height`, `boxes`, `scores`, `class_names`, and the
`error` that kept it from being read, if any.
"""

import argparse

import pyarrow as pa
import ray

import foveate

EXTENSIONS = ["jpg", "jpeg", "png", "bmp", "webp", "tif", "tiff"]
# Stated, so that a batch in which nothing is found has the same types as the others.
SCHEMA = pa.schema(
    {
        "path": pa.string(),
        "width": pa.int32(),
        "height": pa.int32(),
        "boxes": pa.list_(pa.list_(pa.float32())),
        "scores": pa.list_(pa.float32()),
        "class_names": pa.list_(pa.string()),
        "error": pa.string(),
    }
)


class Detect:
    """One of Ray's actors. It is sent the detector with its weights, so no other machine needs the model's file."""

    def __init__(self, detector: foveate.Detector) -> None:
        self.detector = detector

    def __call__(self, batch: pa.Table) -> pa.Table:
        results = self.detector.detect(batch["bytes"].to_pylist(), progress=False, return_exceptions=True)
        rows = [
            {"path": path, **columns(found)} for path, found in zip(batch["path"].to_pylist(), results, strict=True)
        ]
        return pa.Table.from_pylist(rows, SCHEMA)


def columns(found: foveate.Detections | foveate.FoveateError) -> dict[str, object]:
    if isinstance(found, foveate.FoveateError):
        return {"error": str(found)}
    boxes = {"boxes": found.boxes.tolist(), "scores": found.scores.tolist(), "class_names": found.class_names}
    return {"width": found.width, "height": found.height, **boxes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pictures")
    parser.add_argument("out")
    parser.add_argument("--model", help="a model file or a run's folder (default: the embedded model)")
    parser.add_argument("--conf", type=float, help="the least score (default: the model's own)")
    parser.add_argument("--address", default="auto", help="the cluster's (default: the one that this machine is in)")
    parser.add_argument("--actors", type=int, help="the most detectors at once (default: as many as fit)")
    parser.add_argument("--threads", type=int, default=1, help="cores for each detector")
    parser.add_argument("--gpus", type=float, default=0, help="GPUs for each detector")
    options = parser.parse_args()

    detector = foveate.Detector(options.model, conf=options.conf, threads=options.threads)
    ray.init(address=options.address)

    pictures = ray.data.read_binary_files(options.pictures, include_paths=True, file_extensions=EXTENSIONS)
    found = pictures.map_batches(
        Detect,
        fn_constructor_args=[detector],
        batch_size=64,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=options.actors),
        num_cpus=options.threads,
        num_gpus=options.gpus,
    )
    # By default Ray would add to an earlier job's files.
    found.write_parquet(options.out, mode=ray.data.SaveMode.ERROR)


if __name__ == "__main__":
    main()
