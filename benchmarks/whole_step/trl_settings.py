"""TRL's fastest settings. `python -m benchmarks.whole_step.trl_settings` times the others beside them."""

import argparse
import tempfile

from arl_trainer.core.tables import text_table
from benchmarks.whole_step.launch import step
from benchmarks.whole_step.models import save_tenth
from benchmarks.whole_step.work import FIGURES, TASKS, Work

# In bf16 the weights and AdamW's moments are bf16 too, which is faster than autocast, and less exact.
BEST = {
    "per_device_train_batch_size": 2,
    "cache_implementation": "static",
    "compile_layers": True,
    "keep_freed_memory": True,
}


def alternatives(dtype):
    """Each is a change to the best settings."""
    pages = {"page_size": 32, "num_blocks": 1024, "max_batch_tokens": 512}
    changes = {
        "none": {},
        "nothing compiled": {"compile_layers": False},
        "torch_compile": {"compile_layers": False, "torch_compile": True},
        "dynamic cache": {"cache_implementation": None},
        "chunked prefill": {"generation_kwargs": {"prefill_chunk_size": 64}},
        "continuous batching": {
            "cache_implementation": None,
            "use_transformers_continuous_batching": True,
            "transformers_continuous_batching_config": pages,
        },
        "eager attention": {"model_init_kwargs": {"dtype": dtype, "attn_implementation": "eager"}},
        "the allocator's defaults": {"keep_freed_memory": False},
    }
    for rows in (1, 4, 8):
        changes[f"micro-batches of {rows}"] = {"per_device_train_batch_size": rows}
    if dtype == "bfloat16":
        changes["autocast"] = {"model_init_kwargs": {"dtype": "float32"}, "bf16": True}
    return changes


def main():
    parser = argparse.ArgumentParser(description="Time TRL's step on a tenth of the model, under each setting.")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--turns", type=int, default=1)
    parser.add_argument("changes", nargs="*", help="the changes to time; by default all")
    given = parser.parse_args()
    changes = alternatives(given.dtype)
    for name in given.changes:
        if name not in changes:
            parser.error(f"{name!r} is none of: {', '.join(changes)}")

    cells = [["change", *FIGURES]]
    with tempfile.TemporaryDirectory() as folder:
        save_tenth(folder)
        for name in given.changes or changes:
            settings = BEST | changes[name]
            row = step("peer", Work(model=folder, tasks=TASKS, turns=given.turns, dtype=given.dtype, settings=settings))
            cells.append([name, *(f"{row[key]:.1f}" for key in FIGURES)])
    print(text_table(cells, right_aligned=range(1, len(cells[0]))))


if __name__ == "__main__":
    main()
