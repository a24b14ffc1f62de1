"""Writes a sparch model folder from a checkpoint and a model.pbtxt that names its tensors."""

import argparse
import sys

from sparch.errors import ExportError


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="sparch-export",
        description=__doc__,
        epilog="Example: sparch-export step-9000 model.pbtxt ranker --quantize int8",
    )
    parser.add_argument(
        "checkpoint", help="a distributed checkpoint, safetensors, or a torch.save file"
    )
    parser.add_argument("config", help="the model.pbtxt")
    parser.add_argument("folder", help="the folder to create")
    parser.add_argument(
        "--quantize", metavar="FORMAT", help="int8, int4, int2, fp8, fp16, bf16 or fp32"
    )
    parser.add_argument("--prefix", help="what precedes the tensors' names, unless it is obvious")
    parser.add_argument(
        "--keep-optimizer-state", action="store_true", help="store it after each row's weights"
    )
    parser.add_argument(
        "--keep-optimizer-state-of",
        metavar="TABLE",
        action="append",
        default=[],
        help="the same for one table; may be repeated",
    )
    parser.add_argument(
        "--optimizer-checkpoint", metavar="PATH", help="where that is, if not in the checkpoint"
    )
    given = parser.parse_args()
    try:
        from sparch._export.api import export_checkpoint

        print(
            export_checkpoint(
                given.checkpoint,
                given.config,
                given.folder,
                quantize=given.quantize,
                checkpoint_prefix=given.prefix,
                keep_optimizer_state=given.keep_optimizer_state or given.keep_optimizer_state_of,
                optimizer_checkpoint=given.optimizer_checkpoint,
            )
        )
    except ModuleNotFoundError as error:
        sys.exit(f'sparch-export: {error}; install sparch with its "export" extra')
    except (ExportError, OSError) as error:
        sys.exit(f"sparch-export: {error}")


if __name__ == "__main__":
    main()
