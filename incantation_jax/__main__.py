"""Lists the commands."""

import ast
import sys
from pathlib import Path

VERBS = (
    "convert",
    "plan",
    "prepare",
    "prompts",
    "train",
    "generate",
    "play",
    "evaluate",
    "rate",
    "benchmark",
)


def main() -> None:
    print("usage: python -m incantation_jax.VERB [--help]\n")
    for verb in VERBS:
        # Read, not imported, which would take seconds.
        source = Path(__file__).with_name(f"{verb}.py").read_text("utf-8")
        print(f"  {verb:<11}{ast.get_docstring(ast.parse(source))}")
    if set(sys.argv[1:]) - {"-h", "--help"}:
        sys.exit("\nerror: join the verb to the package with a dot, as above.")


if __name__ == "__main__":
    main()
