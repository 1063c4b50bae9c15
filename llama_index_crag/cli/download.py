"""Fetch and convert the local models now, so that later runs need no network."""

from argparse import ArgumentParser, Namespace

from llama_index_crag.cli import terminal


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--grader-only", action="store_true", help="leave out the embedder, which only folders need")


def run(args: Namespace) -> None:
    from llama_index_crag.encoder.embedding import LocalEmbedding
    from llama_index_crag.folders import cache_dir
    from llama_index_crag.graders import LocalGrader

    terminal.note("Preparing the grader's cross-encoder and reader.")
    LocalGrader().warmup()
    if not args.grader_only:
        terminal.note("Preparing the embedder.")
        LocalEmbedding().warmup()
    terminal.show(f"The models are ready in {cache_dir()}")
