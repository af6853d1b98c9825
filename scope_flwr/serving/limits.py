"""How much a server takes on. Importing this is cheap, so that the command's help is quick."""

from dataclasses import asdict, dataclass

from scope_flwr.errors import ScopeError


@dataclass(frozen=True)
class Limits:
    """The sizes beyond which a request is refused.

    Attributes:
        megabytes: The most that one request may send, in millions of bytes.
        images: The most images in one request.
        megapixels: The most pixels of one image, in millions.
        requests: The most requests with images that may be in progress. Together they may hold
            eight times `megabytes`. Further ones are told to try again.
        batch: The most images of different requests that share one pass of the model.
        stall_seconds: How long an upload may send nothing.
    """

    megabytes: float = 64
    images: int = 64
    megapixels: float = 64
    requests: int = 128
    batch: int = 32
    stall_seconds: float = 30

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not 0 < value < float("inf"):
                raise ScopeError(f"The limit on {name} must be a positive number, not {value}.")

    @property
    def request_bytes(self) -> int:
        """The most bytes of one request."""
        return round(self.megabytes * 1e6)

    @property
    def held_bytes(self) -> int:
        """The most bytes of all requests in progress."""
        return 8 * self.request_bytes
