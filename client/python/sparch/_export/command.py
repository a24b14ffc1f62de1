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
    add = parser.add_argument
    add("checkpoint", help="a distributed checkpoint, safetensors, or a torch.save file")
    add("config", help="the model.pbtxt")
    add("folder", help="the folder to create")
    add("--quantize", metavar="FORMAT", help="int8, int4, int2, fp8, fp16, bf16 or fp32")
    add("--prefix", help="the prefix of the tensors' names, if it cannot be inferred")
    add("--keep-optimizer-state", action="store_true", help="store it after each row's weights")
    one_table = "keep the optimizer state of this table; may be repeated"
    add("--keep-optimizer-state-of", metavar="TABLE", action="append", default=[], help=one_table)
    add("--optimizer-checkpoint", metavar="PATH", help="read the optimizer state from here instead")
    given = parser.parse_args()
    try:
        from sparch._export.api import export_checkpoint

        report = export_checkpoint(
            given.checkpoint,
            given.config,
            given.folder,
            quantize=given.quantize,
            checkpoint_prefix=given.prefix,
            keep_optimizer_state=given.keep_optimizer_state or given.keep_optimizer_state_of,
            optimizer_checkpoint=given.optimizer_checkpoint,
        )
        print(report)
    except ModuleNotFoundError as error:
        sys.exit(f'sparch-export: {error}; install sparch with its "export" extra')
    except (ExportError, OSError) as error:
        sys.exit(f"sparch-export: {error}")


if __name__ == "__main__":
    main()
