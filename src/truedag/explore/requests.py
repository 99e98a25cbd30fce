"""The request schema and the server's resource limits."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

MAX_REQUEST_BYTES = 500_000
TIMEOUT_SECONDS = 20.0
MAX_NODES = 100
MAX_EDGES = 500
MAX_CANDIDATES = 20
MAX_ROWS = 100_000
MAX_REPLICATES = 2_000
MAX_CELLS = 100_000_000  # rows times nodes times replicates
MIN_REPLICATES = 50  # MAX_CELLS never reduces a study below this


PRACTICE_SIZES = (4, 5, 6, 7, 8, 10, 12)  # node counts

type PageEffect = Literal["total", "direct", "natural_direct", "natural_indirect"]
_Coordinate = Annotated[float, Field(ge=-1e6, le=1e6)]


class Edit(BaseModel):
    """One operation of the graph editor.

    Attributes
    ----------
    action : str
        The operation.
    node : str
        The node to change, the head of the edge, or the outcome.
    parent : str
        The tail of the edge, or the exposure.
    text : str
        The new name, type or equation.
    value : float
        The new coefficient, or 1 to set a mark and 0 to clear it.
    positions : dict of str to list of float
        Node positions to write, as [x, y] in points.
    """

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    action: Literal[
        "add_node", "rename_node", "move_nodes", "delete_node", "add_edge", "delete_edge",
        "set_coefficient", "set_type", "set_equation", "set_latent", "set_selected", "set_question",
    ]  # fmt: skip
    node: str = ""
    parent: str = ""
    text: str = ""
    value: float = 0
    positions: dict[str, Annotated[list[_Coordinate], Field(min_length=2, max_length=2)]] = {}


class Request(BaseModel):
    """The whole state of the page. The spec is sent as text, never as a path."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    text: str
    n: int | None = None
    params: dict[str, float | list[float]] = {}
    exposure: str | None = None
    outcome: str | None = None
    effect: PageEffect | None = None
    adjust: list[str] = []
    seed: Annotated[int, Field(ge=0)] = 1  # used if the spec has no seed
    replicates: Annotated[int, Field(ge=2)] | None = None  # a lower count, for a preview
    edit: Edit | None = None
    size: Annotated[int, Field(ge=PRACTICE_SIZES[0], le=PRACTICE_SIZES[-1])] = PRACTICE_SIZES[1]
