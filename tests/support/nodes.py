from llama_index.core.schema import NodeWithScore, TextNode


def node(text, id_=None, score=None, **metadata):
    return NodeWithScore(node=TextNode(text=text, metadata=metadata, **({"id_": id_} if id_ else {})), score=score)


def nodes(*texts):
    """Nodes with the ids n0, n1, ..."""
    return [node(text, f"n{i}") for i, text in enumerate(texts)]
