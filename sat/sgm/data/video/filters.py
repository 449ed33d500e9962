"""Running one of FFmpeg's filters on a single frame."""

from fractions import Fraction

import av


def apply_filter(frame: av.VideoFrame, name: str, arguments: str) -> av.VideoFrame:
    """Return the frame after a filter that needs no other frames."""
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add_buffer(
        width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)
    )
    graph.link_nodes(source, graph.add(name, arguments), graph.add("buffersink"))
    graph.vpush(frame)
    return graph.vpull()
